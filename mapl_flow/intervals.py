"""Means and paired differences, with their 95% intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

Interval = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    """A version less the one that it is set against, over the `n` tasks that both were scored on."""

    n: int
    mean: float
    ci95: Interval | None
    metrics: Mapping[str, "Difference"] = field(default_factory=dict)


def interval(values: Sequence[float]) -> Interval | None:
    """Student's 95% interval for the mean."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
    return fmean(values) - half, fmean(values) + half


def paired(ours: Mapping[str, float], theirs: Mapping[str, float]) -> Difference | None:
    """Of scores by task. None if no task has both."""
    gaps = [value - theirs[task] for task, value in ours.items() if task in theirs]
    return Difference(len(gaps), fmean(gaps), interval(gaps)) if gaps else None


def sure_sign(difference: Difference) -> int:
    """1 for a gain and -1 for a loss. 0 if the difference could be chance."""
    low, high = difference.ci95 or (0, 0)
    # Equal gaps give an interval of no width. Fewer than 6 have one sign by chance more than 5% of the time.
    if low <= 0 <= high or (math.isclose(low, high) and difference.n < 6):
        return 0
    return 1 if low > 0 else -1
