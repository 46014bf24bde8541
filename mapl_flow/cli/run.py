"""`run` and `feedback`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mapl_flow.cli import options
from mapl_flow.cli.printing import (
    clip,
    command,
    labelled,
    note,
    number,
    run_summary,
    say,
    say_json,
    terminal_width,
)
from mapl_flow.errors import InputError, MaplFlowError
from mapl_flow.records import CONCURRENCY, Run, Task


def run(
    team_file: options.TeamFile,
    text: Annotated[str | None, Option("--input", metavar="TEXT", help="One task's text.")] = None,
    field: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A column for --input. Can be repeated.")
    ] = None,
    tasks: options.TaskFile = None,
    input_field: options.InputField = None,
    skip: options.Skip = 0,
    limit: options.Limit = None,
    samples: options.Samples = 1,
    version: Annotated[
        str | None, Option(metavar="V", help="v1, latest, base... By default the live one.")
    ] = None,
    reward: options.RewardName = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes local agents' samples repeatable.")] = None,
    concurrency: options.Concurrency = CONCURRENCY,
    ray: options.Ray = None,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    """Run a team, score its runs and record them."""
    from mapl_flow import Store, load_team
    from mapl_flow.progress import ProgressBar
    from mapl_flow.rollouts import Rollouts
    from mapl_flow.tally import Tally
    from mapl_flow.team import with_reward

    if (text is None) == (tasks is None) or (tasks and field):
        raise InputError("Give either --input TEXT, with any --field, or --tasks FILE.")
    opened = Store(store)
    team = with_reward(load_team(team_file, version=version, store=opened), reward)
    chosen = options.chosen_tasks(tasks, input_field, skip, limit, team.name, opened) or [
        _typed_task(text or "", field or [])
    ]
    # A task typed by hand has no expected answer. Its reward may be missing, and it is still worth running.
    team.check(chosen, reward=tasks is not None)

    tally, total = Tally(), len(chosen) * samples
    with ProgressBar("Running", total, show=total > 1) as bar:
        for one in Rollouts(team, chosen, opened, "live", samples, seed, None, concurrency, bar.add_run):
            tally.add(one)
            if json:
                say_json(run_summary(one))
            else:
                _show(one, whole=tasks is None)
    if tally.failed == total:
        raise MaplFlowError(tally.problems()[0])
    tally.warn()
    if not json:
        show = command("runs", "show", one.id[:8], store=store)
        mean = "" if tally.mean_reward is None else f", with a mean reward of {tally.mean_reward:.3f}"
        note(f"Stored {total} runs{mean}. See one with: {show}" if total > 1 else f"See its calls: {show}")


def _typed_task(text: str, fields: list[str]) -> Task:
    if not text.strip():
        raise InputError("--input is empty. Give it the task's text.")
    return Task(options.typed(text), options.pairs("--field", fields, "NAME=VALUE"))


def _show(run: Run, *, whole: bool) -> None:
    head = f"{run.id[:8]}  {run.status}  reward {number(run.reward)}"
    together = run.output == "\n\n".join(run.outputs.values())
    answer = " | ".join(run.outputs.values()) if together else run.output
    if not whole:
        say(f"{head}  {clip(run.error or answer, terminal_width() - len(head) - 2)}")
        return
    say(head)
    for agent, text in run.outputs.items():
        labelled(agent if together or text != run.output else f"{agent} (the output)", text)
    if not together and run.output not in (*run.outputs.values(), ""):
        labelled("output", run.output)


def feedback(
    run_id: Annotated[str, Argument(metavar="RUN", help="A run's id, or its first characters.")],
    reward: Annotated[
        float | None, Option(metavar="X", help="How good the run was. Higher is better.")
    ] = None,
    better_than: Annotated[str | None, Option(metavar="RUN", help="A worse run of the same task.")] = None,
    correction: Annotated[
        str | None, Option(metavar="TEXT", help="What the agent should have answered.")
    ] = None,
    agent: Annotated[
        str | None, Option(metavar="NAME", help="The one agent that the reward or the correction is for.")
    ] = None,
    by: Annotated[str | None, Option(metavar="NAME", help="Who gives the feedback.")] = None,
    team_file: Annotated[
        Path | None, Option("--team", metavar="FILE", help="A team file whose hooks are to hear of it.")
    ] = None,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    """Attach a person's reward, preference or correction to a run."""
    from mapl_flow.rewards import finite
    from mapl_flow.store import Store

    if reward is None and better_than is None and correction is None:
        raise InputError("Give --reward X, --better-than RUN or --correction TEXT.")
    if better_than is not None and (agent is not None or correction is not None):
        raise InputError("--agent and --correction do not go with --better-than, which is of whole runs.")
    opened = Store(store)
    if team_file:
        from mapl_flow import load_team

        load_team(team_file, store=opened)
    whole_id = opened.run(run_id).id
    if reward is not None:
        finite(reward, "A reward")
    corrected = None
    if correction is not None:
        corrected = opened.add_correction(whole_id, options.typed(correction), agent=agent, name=by)
    if better_than is not None:
        better_than = opened.run(better_than).id
        opened.add_preference(whole_id, better_than, name=by)
    if reward is not None:
        opened.add_reward(whole_id, reward, name=by, agent=agent)

    if json:
        say_json(
            {
                "id": whole_id,
                "reward": reward,
                "agent": agent,
                "better_than": better_than,
                "correction": corrected,
            }
        )
        return
    if corrected:
        say(f"Corrected the answer of {corrected.agent} in run {whole_id[:8]}.")
    if reward is not None:
        say(f"Gave {f'{agent} in ' if agent else ''}run {whole_id[:8]} the reward {reward:g}.")
    if better_than is not None:
        say(f"Marked run {whole_id[:8]} as better than {better_than[:8]}.")
