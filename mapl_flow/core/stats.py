"""95% intervals for a mean and for a paired difference. None has width 0, and small samples are exact."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Task, digest

Interval = tuple[float, float]

# How often the truth may lie beyond one end of an interval.
RISK = 0.025
# The exact form takes time in the square of the number of values.
_MOST_EXACT = 500
# In standard errors. Chance passes it about once in 2,000 times at most.
_STANDS_OUT = 3.5
# Pairs of means, from a plain gain to one that noise half hides.
_BETS = ((0.97, 0.03), (0.6, 0.02), (0.9, 0.35), (0.6, 0.25))


@dataclass(frozen=True)
class Difference:
    """A version less the one that it is set against, over the `n` tasks that count for both."""

    n: int
    mean: float
    ci95: Interval | None
    metrics: Mapping[str, "Difference"] = field(default_factory=dict)


def sure_sign(ends: Interval | None) -> int:
    """1 for a gain and -1 for a loss. 0 if the difference could be chance."""
    return (ends[0] > 0) - (ends[1] < 0) if ends else 0


def interval(values: Sequence[float], samples: Collection[float] = ()) -> Interval | None:
    """For a mean of rewards, or of means of `samples`. It stays within 0 to 1, or within pass and fail."""
    if len(values) < 2:
        return None
    if min(samples or values) >= 0 and max(samples or values) <= 1:
        return within(_bounded(values, min(0, *values), max(1, *values), RISK), 0, 1)
    if own := next((some for some in (samples, values) if some and _of_one_size(some)), None):
        ends = _bounded(values, min(0, *own, *values), max(0, *own, *values), RISK)
        return within(ends, min(0, *own), max(0, *own))
    return student(values)


def gap_interval(gaps: Sequence[float], scale: float, risk: float = RISK) -> Interval | None:
    """For a mean of paired differences, of rewards that span `scale`.

    It allows for a task that was not drawn, with the whole span the other way. So neither a few wins among
    ties nor a few small gains are sure. On wins, losses and ties, it is clear of 0 when the sign test is.
    """
    if len(gaps) < 2:
        return None
    reach = max(scale, *map(abs, gaps)) or 1
    return _bounded(gaps, -reach, reach, risk)


def by_cluster(values: Mapping[str, float], clusters: Mapping[str, str]) -> list[float]:
    """A value for each cluster of the keys, such that an interval for their mean is one for that of all."""
    own = grouped((clusters.get(key, key), value) for key, value in values.items()).values()
    if len(own) == len(values):
        return list(values.values())
    mean, share = fmean(values.values()), len(own) / len(values)
    # Rounded, so that equal clusters get equal values.
    return [round(mean + share * (math.fsum(some) - mean * len(some)), 12) for some in own]


def within(ends: Interval | None, least: float, most: float) -> Interval | None:
    """A long cluster's value can lie beyond any single one."""
    return ends and (max(ends[0], least), min(ends[1], most))


def student(values: Sequence[float], risk: float = RISK) -> Interval | None:
    """Student's interval, for measurements that vary and have no bounds."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 1 - risk)) * stdev(values) / len(values) ** 0.5
    return fmean(values) - half, fmean(values) + half


def share_interval(share: float, trials: float) -> Interval:
    """Clopper and Pearson's exact interval."""
    from scipy.special import betaincinv

    passed, failed = share * trials, (1 - share) * trials
    low = float(betaincinv(passed, failed + 1, RISK)) if share > 0 else 0.0
    return low, float(betaincinv(passed + 1, failed, 1 - RISK)) if share < 1 else 1.0


def stands_out(values: Mapping[str, float], drawn: Collection[str]) -> int:
    """1 or -1 if the values of a random draw of the keys lie above or below the rest, far beyond chance."""
    own, count = [value for key, value in values.items() if key in drawn], len(values)
    if not 0 < len(own) < count:
        return 0
    error = stdev(values.values()) * math.sqrt((count - len(own)) / (count * len(own)))
    lead = fmean(own) - fmean(values.values())
    # Rounding is no difference.
    return (lead > 0) - (lead < 0) if abs(lead) > max(_STANDS_OUT * error, 1e-9) else 0


def evidence_of_gain(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """An e-value for two independent samples between 0 and 1, which may be looked at after every pair.

    Unless ours have the higher mean, the chance that it ever reaches `1 / risk` is at most `risk`. It is the
    mean of some bets on the two means, each as in Turner, Ly and Grünwald's test of two proportions.
    """
    wealth = []
    for high, low in _BETS:
        middle = (high + low) / 2
        stake = (high - middle) / (middle * (1 - middle))
        pairs = zip(ours, theirs, strict=False)
        wealth.append(math.prod((1 + stake * (a - middle)) * (1 - stake * (b - middle)) for a, b in pairs))
    return fmean(wealth)


def _of_one_size(values: Collection[float]) -> bool:
    sizes = [abs(value) for value in values if value]
    return not sizes or math.isclose(min(sizes), max(sizes))


def _bounded(values: Sequence[float], least: float, most: float, risk: float) -> Interval:
    """Gaffke's interval, for values between two bounds. On passes and fails it is Clopper and Pearson's."""
    span = most - least
    low = _lower_end([(value - least) / span for value in values], risk)
    high = _lower_end([(most - value) / span for value in values], risk)
    return least + span * low, most - span * high


def _lower_end(shares: Sequence[float], risk: float) -> float:
    """A quantile of the mean of `shares` and one more 0, under weights that are drawn evenly at random."""
    import numpy as np
    from scipy.interpolate import BSpline
    from scipy.optimize import brentq
    from scipy.special import betaincinv

    knots = np.sort([0.0, *shares])
    if not (top := float(knots[-1])):
        return 0.0
    knots /= top
    if len(shares) > _MOST_EXACT:
        # The beta distribution with that mean's own mean and variance.
        mean = knots.mean()
        weight = mean * (1 - mean) * (len(knots) + 1) / knots.var() - 1
        return top * float(betaincinv(weight * mean, weight * (1 - mean), risk))
    # That mean's density is the B-spline on these knots (Curry and Schoenberg), and this is its integral.
    n = len(shares)
    below = BSpline(np.r_[[-1.0] * n, knots, [2.0] * (n + 1)], np.r_[np.zeros(n), np.ones(n + 1)], n)
    return top * float(brentq(lambda end: below(end) - risk, 0, 1))


def units_of(runs: Sequence[tuple[str | None, Task]]) -> list[str]:
    """From each run's thread and task. A thread of one run, as a job makes, is no conversation."""
    turns = Counter(thread for thread, _ in runs)
    return [thread if thread and turns[thread] > 1 else digest(task.input) for thread, task in runs]
