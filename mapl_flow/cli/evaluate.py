"""`eval`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.printing import interval, number, say, say_json, table
from mapl_flow.core.errors import InputError
from mapl_flow.core.versions import LATEST

if TYPE_CHECKING:
    from mapl_flow.evaluation.evaluate import Evaluation

UNFINISHED = (
    "Part of an evaluation is no score. Its finished runs are stored. "
    "Repeat the command with a higher cap, or with fewer tasks by --limit."
)
METRICS_LEAVE_OUT = "Unlike the reward, the metrics leave out the runs that failed."


def evaluate(
    team_file: options.TeamFile,
    job: options.EvaluationJob,
    *,
    tasks: Annotated[
        Path | None, Option(metavar="FILE", help=f"Tasks that training has not seen: {options.TASK_SOURCES}")
    ] = None,
    choice: options.TaskChoice,
    agent: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Score this agent alone, on up to 200 logged prompts that training has not seen.",
        ),
    ] = None,
    version: Annotated[str, Option(metavar="V", help="The version to score.")] = LATEST,
    against: Annotated[
        str | None, Option(metavar="V", help="Also score this one, such as base or live, and compare.")
    ] = None,
) -> None:
    """Score a version on tasks, with 95% intervals."""
    if not tasks and agent is None:
        raise InputError("Give --tasks FILE, or --agent NAME to score one agent on its logged prompts.")
    team = options.base_team(team_file)
    with job.capped(UNFINISHED):
        result = mapl_flow.evaluate(
            team,
            (replace(choice, limit=None) if agent else choice).read(tasks, team.name, job.opened),
            agent=agent,
            limit=choice.limit,
            reward=job.reward,
            version=version,
            against=against,
            store=job.opened,
            **job.sampling,
        )
    if job.json:
        say_json(as_json(result))
    else:
        show(result)


def as_json(result: "Evaluation") -> dict[str, Any]:
    shown = {k: v for k, v in vars(result).items() if k not in ("runs", "against", "difference")}
    if result.against:
        shown |= {"against": as_json(result.against), "difference": result.difference}
    return shown


def show(result: "Evaluation", metrics: tuple[str, ...] | None = None) -> None:
    from mapl_flow.evaluation.verdicts import in_words

    other, gain = result.against, result.difference
    rows = [("version", "tasks", "failed", "reward", "95% interval")]
    for one in filter(None, (other, result)):
        rows.append((one.version, str(one.n), str(one.failed), number(one.mean), interval(one.ci95)))
    if gain:
        rows.append(("difference", str(gain.n), "", f"{gain.mean:+.3f}", interval(gain.ci95, "+")))
    table(rows)
    if names := [name for name in result.metrics if metrics is None or name in metrics]:
        say()
        if other and gain:
            rows = [("metric", other.version, result.version, "difference", "95% interval")]
            for name in names:
                gap = gain.metrics.get(name)
                change = (f"{gap.mean:+.3f}", interval(gap.ci95, "+")) if gap else ("-", "-")
                rows.append((name, number(other.metrics.get(name)), number(result.metrics[name]), *change))
            table(rows)
        else:
            table([("metric", result.version), *((name, number(result.metrics[name])) for name in names)])
        if result.failed or (other and other.failed):
            say(METRICS_LEAVE_OUT)
    if other and gain and gain.ci95:
        say(f"\nOn these tasks, {result.version} {in_words(gain)} {other.version}.")
