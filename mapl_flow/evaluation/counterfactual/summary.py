"""Credit over many runs: each agent's mean with an interval, beside what it costs and how often it fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from mapl_flow.core.costs import cost_of, tokens_of
from mapl_flow.core.records import Run
from mapl_flow.core.stats import Interval, by_cluster, gap_interval, sure_sign, within
from mapl_flow.evaluation.verdicts import MOST_LOST

Verdict = Literal["helps", "harms", "adds nothing", "unclear"]

# One or two runs in which nothing changed are no evidence.
_LEAST_FOR_A_VERDICT = 3
# "Nothing" is less than this share of the largest reward.
_NEGLIGIBLE = 0.01
_WORST_SHOWN = 3
_ROUNDING = 1e-9


@dataclass(frozen=True)
class AgentCredit:
    """`n` counts the runs with a credit, and `missing` those in which its replays gave no reward.

    `failure_rate`, `tokens` and `cost` are per run that the agent took part in, failed runs included.
    `worst` has the id and the credit of the runs in which it did most harm.
    """

    n: int
    missing: int
    mean: float | None
    ci95: Interval | None
    verdict: Verdict | None
    failure_rate: float
    tokens: float | None
    cost: float | None
    worst: tuple[tuple[str, float], ...]


def summarize(
    agent: str, runs: Sequence[Run], by_run: Mapping[str, Mapping[str, float | None]], scale: float | None
) -> AgentCredit:
    """With no `scale`, the size of a reward, there is no verdict."""
    taken = [own for run in runs if (own := [call for call in run.calls if call.agent == agent])]
    given = {run: credits[agent] for run, credits in by_run.items() if agent in credits}
    values = {run: value for run, value in given.items() if value is not None}
    mean = fmean(values.values()) if values else 0.0
    largest = max(map(abs, values.values()), default=0.0)
    # The replays that end without it may be just those that did not need it.
    is_whole = len(given) - len(values) <= MOST_LOST * len(given)
    ci95 = mean_interval(runs, values, scale or 1.0) if is_whole else None
    clusters = {cluster_of(run) for run in runs if run.id in values}
    harmed = sorted((item for item in values.items() if item[1] < -_ROUNDING), key=lambda item: item[1])
    return AgentCredit(
        n=len(values),
        missing=len(given) - len(values),
        mean=mean if values else None,
        ci95=ci95,
        verdict=_verdict(ci95, largest, scale) if len(clusters) >= _LEAST_FOR_A_VERDICT else None,
        failure_rate=fmean(any(call.status == "failed" for call in own) for own in taken) if taken else 0.0,
        tokens=_mean_total([[tokens_of(call) for call in calls] for calls in taken]),
        cost=_mean_total([[cost_of(call) for call in calls] for calls in taken]),
        worst=tuple(harmed[:_WORST_SHOWN]),
    )


def cluster_of(run: Run) -> str:
    """The turns of a conversation, and the runs of one task, are not independent."""
    return run.thread or run.task.id


def mean_interval(runs: Sequence[Run], values: Mapping[str, float], scale: float) -> Interval | None:
    """For the mean of some runs' differences in reward, which are given by their ids."""
    spread = by_cluster(values, {run.id: cluster_of(run) for run in runs})
    ci95 = gap_interval([0.0 if abs(gap) < _ROUNDING else gap for gap in spread], scale)
    return within(ci95, -1.0, 1.0) if max([scale, *map(abs, values.values())]) <= 1 else ci95


def _verdict(ci95: Interval | None, largest: float, scale: float | None) -> Verdict | None:
    """The interval leaves room for runs that were not seen, and "adds nothing" may be of these alone."""
    if not ci95 or scale is None:
        return None
    if min(largest, max(map(abs, ci95))) <= _NEGLIGIBLE * scale + _ROUNDING:
        return "adds nothing"
    verdicts: tuple[Verdict, ...] = ("unclear", "helps", "harms")
    return verdicts[sure_sign(ci95)]


def _mean_total(per_run: Sequence[Sequence[float | None]]) -> float | None:
    totals = [sum(known) for values in per_run if (known := [value for value in values if value is not None])]
    return fmean(totals) if totals else None
