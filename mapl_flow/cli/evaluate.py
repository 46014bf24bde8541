"""`eval`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mapl_flow.cli import options
from mapl_flow.cli.printing import interval, number, say, say_json, table
from mapl_flow.records import CONCURRENCY
from mapl_flow.versions import LATEST

if TYPE_CHECKING:
    from mapl_flow.evaluation import Difference, Evaluation


def evaluate(
    team_file: options.TeamFile,
    tasks: Annotated[Path, Option(metavar="FILE", help="Tasks that training has not seen.")],
    input_field: options.InputField = None,
    skip: options.Skip = 0,
    limit: options.Limit = None,
    version: Annotated[str, Option(metavar="V", help="The version to score.")] = LATEST,
    against: Annotated[
        str | None, Option(metavar="V", help="Also score this one, such as base, and compare.")
    ] = None,
    samples: options.Samples = 1,
    reward: options.RewardName = None,
    seed: Annotated[int, Option(metavar="N", help="Fixes local agents' samples.")] = 0,
    concurrency: options.Concurrency = CONCURRENCY,
    store: options.StoreUrl = None,
    json: options.Json = False,
) -> None:
    """Score a version on tasks, with 95% intervals."""
    import mapl_flow

    result = mapl_flow.evaluate(
        mapl_flow.load_team(team_file),
        mapl_flow.read_tasks(tasks, input_field=input_field, skip=skip, limit=limit),
        reward=reward,
        version=version,
        against=against,
        store=mapl_flow.Store(store),
        samples=samples,
        seed=seed,
        concurrency=concurrency,
    )
    if json:
        say_json(as_json(result))
    else:
        show(result)


def as_json(result: "Evaluation") -> dict[str, Any]:
    shown = {
        key: value for key, value in vars(result).items() if key not in ("runs", "against", "difference")
    }
    return shown | (
        {"against": as_json(result.against), "difference": result.difference} if result.against else {}
    )


def show(result: "Evaluation", metrics: tuple[str, ...] | None = None) -> None:
    other, gain = result.against, result.difference
    table(
        [("version", "tasks", "failed", "reward", "95% interval")]
        + [
            (e.version, str(e.n), str(e.failed), number(e.mean), interval(e.ci95))
            for e in (other, result)
            if e
        ]
        + ([("difference", str(gain.n), "", f"{gain.mean:+.3f}", interval(gain.ci95, "+"))] if gain else [])
    )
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
    if other and gain and gain.ci95:
        say(f"\nOn these tasks, {result.version} {standing(gain)} {other.version}.")


def standing(difference: "Difference") -> str:
    low, high = difference.ci95 or (0, 0)
    # Equal gaps give an interval of no width. Fewer than 6 have one sign by chance more than 5% of the time.
    if low <= 0 <= high or (math.isclose(low, high) and difference.n < 6):
        return "cannot be told apart from"
    return "scores higher than" if low > 0 else "scores lower than"
