"""`credit`."""

from typing import Annotated

from typer import Option

import mapl_flow
from mapl_flow.cli import logged, options
from mapl_flow.cli.printing import clip, cost, interval, number, say, say_json, table
from mapl_flow.core.errors import MaplFlowError


def credit(
    team_file: options.TeamFile,
    job: options.Job,
    choice: logged.RunChoice,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]TEXT",
            help="What an agent that is left out says: empty (the default), resample, or this text. "
            "NAME= gives it to one agent. Can be repeated.",
        ),
    ] = None,
    rule: Annotated[
        str, Option(metavar="NAME", help="leave-one-out, shapley, or file.py:function.")
    ] = "leave-one-out",
    agent: options.Agents = None,
    samples: Annotated[int, Option(metavar="G", min=1, help="Replays to average for each change.")] = 1,
    team_name: options.OfTeam = None,
    origin: Annotated[str, Option(metavar="KIND", help="live, or eval.")] = "live",
    redact: options.Redact = None,
    normalize: options.Normalize = None,
) -> None:
    """Find what each agent adds to the reward. Runs are replayed without it."""
    team = options.base_team(team_file)
    runs = choice.read(job.opened, options.team_name(team_name) or team.name, origin)
    speakers = {call.agent for run in runs for call in run.calls if call.kind == "model"}
    texts = [options.typed(text) for text in baseline or ()]
    own = {
        name: text for name, is_own, text in (t.partition("=") for t in texts) if is_own and name in speakers
    }
    common = next((text for text in reversed(texts) if text.partition("=")[0] not in own), "empty")
    way_on = "No credit was stored. Repeat the command with a higher cap, or with fewer runs by --limit."
    with job.capped(way_on):
        result = mapl_flow.credit(
            team,
            runs,
            reward=job.reward,
            baseline=dict.fromkeys(speakers, common) | own,
            rule=rule,
            agents=agent,
            samples=samples,
            confirm=choice.confirm,
            seed=job.seed,
            concurrency=job.concurrency,
            **options.functions(redact=redact, normalize=normalize),
        )
    if job.json:
        say_json({"rule": rule, "baseline": common, **vars(result)})
    else:
        _show_credit(result, rule, common)
    if not result:
        raise MaplFlowError("No agent's credit could be measured.")


def _show_credit(result: "mapl_flow.Credit", rule: str, baseline: str) -> None:
    named = {"empty": "the empty message", "resample": "a fresh sample"}
    against = named.get(baseline, f'"{clip(baseline, 40)}"')
    say(f"Credit by {rule}, against {against}. Tokens and cost are for one run.\n")
    rows = [("agent", "runs", "credit", "95% interval", "failures", "tokens", "cost", "")]
    for name, own in result.agents.items():
        found = (str(own.n), number(own.mean, "+.3f"), interval(own.ci95, "+"), f"{own.failure_rate:.0%}")
        rows.append((name, *found, number(own.tokens, ",.0f"), cost(own.cost), own.verdict or ""))
    table(rows)

    idle = [name for name, own in result.agents.items() if own.verdict == "adds nothing"]
    remarks = [
        f"{name} does harm: the team scores higher without it."
        for name, own in result.agents.items()
        if own.verdict == "harms"
    ]
    for name in idle:
        # The most often that something could happen and be missed in n runs, at 95%.
        n = result.agents[name].n
        rarely = f"{1 - 0.05 ** (1 / n):.0%}"
        remarks.append(f"{name} adds nothing in these {n} runs. It could matter in up to {rarely} of others.")
    if len(idle) > 1 and rule == "leave-one-out":
        remarks.append(
            f"But {', '.join(idle[:-1])} and {idle[-1]} may back each other up. To tell, use --rule shapley."
        )
    for name, own in result.agents.items():
        if own.missing:
            total = own.n + own.missing
            remarks.append(f"{name} has no credit in {own.missing} of {total} runs: replays got no reward.")
    if baseline == "resample":
        remarks.append(
            "This says how lucky an answer was. Over many runs it is 0 for any agent, good or bad."
        )
    if remarks:
        say("\n" + "\n".join(remarks))
    if harmed := {name: own.worst for name, own in result.agents.items() if own.worst}:
        say("\nThe runs in which each did most harm:")
        table(
            [
                ("", name, ", ".join(f"{run[:8]} ({value:+.3f})" for run, value in worst))
                for name, worst in harmed.items()
            ]
        )
