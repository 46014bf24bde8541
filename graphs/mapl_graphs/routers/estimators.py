"""What a router would have scored on decisions that another router made."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import stdtrit

from mapl_flow.core.stats import Interval, interval, share_interval, units_of
from mapl_flow.evaluation.analyses import Estimate
from mapl_graphs.routers.decisions import Decision
from mapl_graphs.routers.ridge import Array


def doubly_robust(decision: Decision, predicted: Array) -> Array:
    """Each option's reward, right on average over the router's draw however wrong `predicted` is."""
    values, chosen = predicted.copy(), decision.index
    values[chosen] += (decision.reward - predicted[chosen]) / decision.probabilities[chosen]
    return values


def importance_weights(decisions: Sequence[Decision], target: Sequence[Array]) -> Array:
    return np.array([p[d.index] / d.probabilities[d.index] for d, p in zip(decisions, target, strict=True)])


def effective_size(weights: Array) -> float:
    """How many runs of the target router itself would say as much."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def estimates(
    decisions: Sequence[Decision], target: Sequence[Array], predicted: Sequence[Array]
) -> Mapping[str, Estimate]:
    """`target` has the other router's probabilities. `predicted` must not have seen these rewards."""
    rewards, weights = np.array([one.reward for one in decisions]), importance_weights(decisions, target)
    rows = list(zip(decisions, target, predicted, strict=True))
    robust = np.array([p @ doubly_robust(one, mu) for one, p, mu in rows])
    ratio = weights @ rewards / weights.sum()
    terms = {
        "logged": rewards,
        "direct": np.array([p @ mu for _, p, mu in rows]),
        "inverse_propensity": weights * rewards,
        # The ratio's first-order expansion, which has its mean and its variance.
        "self_normalized": ratio + weights * (rewards - ratio) / weights.mean(),
        "doubly_robust": robust,
        "difference": robust - rewards,
    }
    units = np.unique(units_of([(one.thread, one.task) for one in decisions]), return_inverse=True)[1]
    count, bounded = int(units.max()) + 1, bool(((rewards >= 0) & (rewards <= 1)).all())
    scale = 1.0 if bounded else float(np.ptp([0.0, *rewards]))
    # However well the logs agree, this share of the router's own runs could go the other way.
    least = scale * share_interval(0, max(min(effective_size(weights), count), 1))[1]
    found = {}
    for name, own in terms.items():
        limits = (-1.0 if name == "difference" else 0.0, 1.0) if bounded else (-math.inf, math.inf)
        found[name] = _mean(own, units, least, limits)
    if count == len(rewards):
        found["logged"] = Estimate(found["logged"].mean, interval(rewards.tolist()))
    return found


def _mean(terms: Array, units: np.ndarray, least: float, limits: Interval) -> Estimate:
    """Runs of one thread or task are not independent, so their errors are summed before squaring."""
    mean = float(terms.mean())
    errors = np.bincount(units, terms - mean)
    if (count := len(errors)) < 2:
        return Estimate(mean, None)
    error = float(stdtrit(count - 1, 0.975) * np.sqrt(errors @ errors * count / (count - 1)) / len(terms))
    # Weights can take an estimate past the limits, which the truth cannot pass.
    centre, half = float(np.clip(mean, *limits)), math.hypot(error, least)
    return Estimate(mean, (max(centre - half, limits[0]), min(centre + half, limits[1])))
