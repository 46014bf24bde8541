"""`compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import mapl_flow
from mapl_flow.cli import options
from mapl_flow.cli.evaluate import METRICS_LEAVE_OUT, UNFINISHED
from mapl_flow.cli.printing import cost, interval, number, say, say_json, table
from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.versions import LATEST

if TYPE_CHECKING:
    from mapl_flow import Store, Team
    from mapl_flow.evaluation.compare import Comparison, Entry


def compare(
    teams: Annotated[
        list[str],
        Argument(
            metavar="TEAM[@VERSION]", help="Two or more team files, by default at their newest versions."
        ),
    ],
    tasks: options.UnseenTasks,
    choice: options.TaskChoice,
    job: options.EvaluationJob,
) -> None:
    """Score several teams or versions on the same tasks. It also gives their cost and latency."""
    from mapl_flow.evaluation.compare import score_teams

    if len(teams) < 2:
        raise InputError("Give two or more teams or versions to compare. To score one, use: mapl-flow eval")
    loaded = _load(teams, job.opened)
    with job.capped(UNFINISHED):
        chosen = choice.read(tasks, next(iter(loaded.values())).name, job.opened) or ()
        result = score_teams(loaded, chosen, reward=job.reward, store=job.opened, **job.sampling)
    if job.json:
        say_json(as_json(result))
    else:
        show(result)
    require_scores(result)


def as_json(result: "Comparison") -> dict[str, Any]:
    rows = [{key: value for key, value in vars(one).items() if key != "runs"} for one in result.teams]
    return {"reward": result.reward, "teams": rows}


def require_scores(result: "Comparison") -> None:
    if result.problems:
        raise MaplFlowError(" ".join(result.problems))


def _load(given: list[str], store: "Store") -> dict[str, "Team"]:
    teams: dict[str, Team] = {}
    seen: set[tuple[Path, str]] = set()
    for text in given:
        file, _, version = text.rpartition("@")
        # A path may have an @ of its own.
        if not file or "/" in version or Path(text).is_file():
            file, version = text, LATEST
        team = mapl_flow.load_team(file, version=version, store=store)
        label, identity = f"{file}@{team.version_name}", (Path(file).resolve(), team.version_name)
        if identity in seen:
            raise InputError(
                f"{label} is given twice. Without @VERSION a team is at its newest version, "
                "and the untrained one is @base."
            )
        seen.add(identity)
        teams[label] = team
    return teams


def show(result: "Comparison") -> None:
    from mapl_flow.evaluation.verdicts import in_words

    first, *others = result.teams
    say(f"Scored by {result.reward}. Calls, tokens, cost and latency are for one run.\n")
    head = ("team", "tasks", "failed", "reward", "95% interval", "difference", "95% interval")
    rows = [_row(one, first=one is first) for one in result.teams]
    table([(*head, "calls", "tokens", "cost", "latency"), *rows])
    if names := list(dict.fromkeys(name for one in result.teams for name in one.metrics)):
        say()
        rows = [(name, *(number(one.metrics.get(name)) for one in result.teams)) for name in names]
        table([("metric", *(one.label for one in result.teams)), *rows])
        if any(one.failed for one in result.teams):
            say(METRICS_LEAVE_OUT)
    remarks = [
        f"{one.label} {in_words(one.difference)} {first.label}, on {one.difference.n} tasks."
        for one in others
        if one.difference and one.difference.ci95
    ]
    if remarks:
        say("\n" + "\n".join(remarks))


def _row(one: "Entry", *, first: bool) -> tuple[str, ...]:
    gap, blank = one.difference, "" if first else "-"
    return (
        *(one.label, str(one.n), str(one.failed), number(one.mean), interval(one.ci95)),
        *((f"{gap.mean:+.3f}", interval(gap.ci95, "+")) if gap else (blank, blank)),
        "-" if one.calls is None else f"{round(one.calls, 1):g}",
        number(one.tokens, ",.0f"),
        cost(one.cost),
        "-" if one.latency is None else f"{one.latency:.2f} s",
    )
