"""`check ALGO`: with the same settings as `train ALGO`."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import note, number, say, say_json, table
from mapl_flow.cli.trainer_commands import for_each_trainer
from mapl_flow.core.errors import InputError
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.tally import counted

if TYPE_CHECKING:
    from mapl_flow import Store, Team, Trainer
    from mapl_flow.training.check import Check
    from mapl_flow.training.check.memory import Memory


def _check(
    algorithm: str,
    settings: dict[str, Any],
    team_file: options.TeamFile,
    usual: options.Usual,
    eval_tasks: Annotated[
        Path | None,
        Option(metavar="FILE", help="The tasks to look for in the logs. By default those evaluated so far."),
    ] = None,
    input_field: options.InputField = None,
    start: options.Start = None,
    reward: options.RewardName = None,
) -> None:
    from mapl_flow.teams.team import with_reward
    from mapl_flow.training.check import check_logs
    from mapl_flow.training.train import load_trainer, make_trainer, team_to_train

    opened, trainer = usual.opened, make_trainer(algorithm, settings)
    team = with_reward(mapl_flow.load_team(team_file, version=start, store=opened), reward)
    evaluated = options.TaskChoice(input_field).read(eval_tasks, team.name, opened)
    team = team_to_train(trainer, team, None, opened)
    found, memory = check_logs(trainer, team, opened, evaluated, prompts=True), _memory(trainer, team, opened)
    if usual.json:
        say_json({**{k: v for k, v in vars(found).items() if k != "cautions"}, "memory": memory})
    else:
        _show(found, algorithm, trainer.learns_from)
        if memory:
            say(str(memory))
        if found.runs and not any(agent.trainable for agent in team.agents.values()):
            _show_feeds(found)
        if found.fits:
            best = algorithm if found.usable else found.fits[0]
            takes = load_trainer(best).model_fields
            flags = _as_flags(
                {k: v for k, v in settings.items() if k in takes} | {"from": start, "reward": reward}
            )
            say(f"These logs fit: {', '.join(found.fits)}.")
            note(f"Next: {usual.command('train', best, team_file, *flags)}")
    if not found.usable:
        raise typer.Exit(1)


def _show_feeds(found: "Check") -> None:
    say("\nWhat these logs can feed, for a team on API models:")
    table(
        [
            ("  blame", counted(found.feeds["blame"], "bad run")),
            ("  train prompts", f"{counted(found.feeds['prompts'], 'task')} with a rating or a reward"),
            ("  train sft --student", counted(found.feeds["student"], "good answer")),
        ]
    )
    say()


def _memory(trainer: "Trainer", team: "Team", store: "Store") -> "Memory | None":
    if not any(agent.trainable for agent in team.agents.values()):
        return None
    try:
        require_extra("train", "It")
        from mapl_flow.training.check.memory import memory_for

        return memory_for(trainer, team, store)
    except InputError as error:
        note(f"There is no estimate of memory. {error}")
        return None


def _as_flags(settings: dict[str, Any]) -> list[Any]:
    flags: list[Any] = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list) and all(isinstance(one, str) for one in value):
            flags += [word for one in value for word in (f"--{name}", one)]
        elif isinstance(value, list | dict):
            flags += [f"--{name}", dumps(value, ensure_ascii=False)]
        elif value is not None:
            flags += [f"--{name}", value]
    return flags


def _show(found: "Check", algorithm: str, needs: str | None) -> None:
    others = [
        f"{n:,} {what}"
        for what, n in (("of them failed", found.failed), ("more held out", found.held_out))
        if n
    ]
    logged = ", ".join([counted(found.runs, "logged run"), *others])
    say(f"{found.team} has {logged}. Training would start from {found.version}.")
    if found.runs and found.agents:
        head = ("agent", "runs", "good", "bad", "pairs", "ties", "no reward", "cut off", "stale")
        rows: list[tuple[str, ...]] = [(*head, "good is longer", "in eval")]
        for name, own in found.agents.items():
            counts = (own.runs, own.good, own.bad, own.pairs, own.ties)
            weak = (own.missing_rewards, own.cut_off, own.stale)
            longer = number(own.length_bias, ".0%")
            label = name if own.trainable else f"{name} (not trained)"
            rows.append((label, *(f"{n:,}" for n in (*counts, *weak)), longer, f"{own.overlap:,}"))
        say()
        table(rows)
        say(f"\n{found.rule}")
    pairs = f" They give it {counted(found.pairs, 'pair')} of runs." * bool(needs == "pairs" and found.pairs)
    say(f"\n{algorithm} can{'not' * (not found.usable)} learn from these logs.{pairs}")
    for problem in found.problems:
        say(f"  - {problem}")


app = for_each_trainer(
    _check,
    "Say whether a trainer can learn from the logs. It also names the trainers that suit them, and"
    " estimates the memory that training needs.",
)
