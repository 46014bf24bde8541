"""Tests of a random split of traffic, which keep their error rate however often they are looked at.

Each is the wealth of a gambler who bets on the threads, and who cannot expect to win unless the claim is
true. By Ville's inequality, that wealth ever reaches `1 / risk` with a chance of at most `risk`. Wealth is a
product, so it does not depend on the order in which feedback arrives.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mapl_flow.core.stats import RISK, Interval

# Each stake, with the money that starts on it. The best is the true difference over the ratings' variance.
_STAKES, _MONEY = np.array(
    [(0.015, 0.01), (0.05, 0.03), (0.15, 0.09), (0.3, 0.22), (0.45, 0.26), (0.7, 0.2), (1, 0.1), (1.9, 0.09)]
).T
_MOST_STAKED = 0.95
# The part of the risk that goes to the bounds on the old side's mean, and the variance where they are tight.
_BOUNDS_RISK, _BOUNDS_TUNING = 0.08, 25.0
# How many times as often the new side may fail.
_RATIOS = np.array([1.25, 2, 4, 16])


class Kind(NamedTuple):
    """Threads that are alike: their side, the chance that they had of the new one, and a score of 0 to 1."""

    is_new: bool
    share: float
    score: float = 0.0


def exceeds(kinds: Sequence[Kind], counts: ArrayLike, gap: float, risk: float = RISK) -> Any:
    """Whether the new side's mean is surely over `gap` above the old side's. `counts` is (..., kinds).

    A thread multiplies the wealth by `1 + stake * (is_new - share) * (score - its side's mean)`. The old
    side's mean is unknown, so this takes the one that pays least, within Robbins's bounds on it. The
    wealth's logarithm is concave in that mean, so one of the two bounds is the worst.
    """
    new, share, score = np.array(kinds, dtype=float).T
    counts = np.asarray(counts, dtype=float)
    n, level = counts.sum(-1), score - gap * new
    spread = n / 4 + _BOUNDS_TUNING
    reach = np.sqrt(spread * np.log(spread / _BOUNDS_TUNING / (risk * _BOUNDS_RISK) ** 2))
    stakes = np.minimum(_STAKES[:, None], _MOST_STAKED / np.maximum(share, 1 - share)) * (new - share)

    def log_wealth(total: NDArray[Any]) -> Any:
        mean = np.clip(total / n, max(0, -gap), min(1, 1 - gap))
        # (..., stakes, kinds)
        return np.einsum("...sk,...k->...s", np.log1p(stakes * (level - mean[..., None, None])), counts)

    least = np.minimum(log_wealth(counts @ level - reach), log_wealth(counts @ level + reach))
    return _has_won(least, _MONEY, risk * (1 - _BOUNDS_RISK))


def mirrored(kinds: Sequence[Kind]) -> list[Kind]:
    """A loss in these is a gain in their mirror image."""
    return [kind._replace(score=1 - kind.score) for kind in kinds]


def difference(threads: Mapping[Kind, float]) -> float:
    """The new side's mean less the old side's. Each is weighted so that a change of share biases nothing."""
    new, share, score = np.array(list(threads), dtype=float).T
    counts = np.array(list(threads.values()))

    def moment(values: NDArray[Any]) -> float:
        return float(counts @ ((new - share) * (values - np.average(values, weights=counts))))

    return min(max(moment(score) / moment(new), -1.0), 1.0)


def difference_interval(threads: Mapping[Kind, float], risk: float = RISK) -> Interval:
    """The differences that `exceeds` rules out on neither side."""
    kinds, counts = list(threads), list(threads.values())
    return _lower_end(kinds, counts, risk), -_lower_end(mirrored(kinds), counts, risk)


def _lower_end(kinds: Sequence[Kind], counts: Sequence[float], risk: float) -> float:
    """By halving, which asks of 0 first, so that the end's sign is exactly that test's answer."""
    low, high = -1.0, 1.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if exceeds(kinds, counts, middle, risk) else (low, middle)
    return low or high


def fails_more(kinds: Sequence[Kind], counts: ArrayLike, risk: float = RISK) -> Any:
    """Whether the new side surely fails more often, from the threads that failed. `counts` is (..., kinds).

    If it does not, each of them is on the new side with a chance of at most its share.
    """
    new, share, _ = np.array(kinds, dtype=float).T
    odds = np.log(_RATIOS[:, None] ** new / (_RATIOS[:, None] * share + 1 - share))
    return _has_won(np.asarray(counts) @ odds.T, np.full(len(_RATIOS), 1 / len(_RATIOS)), risk)


def _has_won(log_wealth: NDArray[Any], money: NDArray[Any], risk: float) -> Any:
    return np.exp(np.minimum(log_wealth, 100)) @ money >= 1 / risk
