"""CoFi-PGMA's credit in a routing team, where only the chosen proposal's reward is seen."""

from collections.abc import Sequence
from statistics import fmean, pstdev

import numpy as np

from mapl_graphs.routers.decisions import Decision
from mapl_graphs.routers.estimators import doubly_robust
from mapl_graphs.routers.learned import LearnedRouter
from mapl_graphs.routers.ridge import Array

# How many earlier rewards the baseline reads.
RECENT = 64


def own_values(decision: Decision, mu: Array, m: Array, b: Array) -> dict[str, float]:
    """`A_i = s_i (r - b_i) + (p_i - s_i)(mu_i - m_i)`, where `s_i` is 1 for the chosen agent.

    Proposals with the chosen one's text share its `s` and the sum of their `p`, as their reward is known too.
    """
    said, p = decision.options[decision.chosen], np.array(decision.probabilities)
    s = np.array(
        [
            name == decision.chosen or (said is not None and text == said)
            for name, text in decision.options.items()
        ]
    )
    values = s * (decision.reward - b) + (np.where(s, p[s].sum(), p) - s) * (mu - m)
    # Rounded, or the noise of a sum would pass for a signal, which Adam would then scale up.
    return dict(zip(decision.options, values.round(9).tolist(), strict=True))


def reward_baselines(m: Array, recent: Sequence[float]) -> Array:
    """`b_i = max(min(recent), m_i - 0.5 sd(recent))`."""
    return np.maximum(min(recent), m - 0.5 * pstdev(recent)) if recent else m


def doubly_robust_advantages(
    group: Sequence[Decision], predicted: Sequence[Array], recent: Sequence[float]
) -> list[dict[str, float]]:
    """For a task's runs, with each one's `mu`. Neither those nor `recent` may have seen these rewards."""
    mus = [dict(zip(one.options, own, strict=True)) for one, own in zip(group, predicted, strict=True)]
    usual, found = fmean(recent or [0.0]), []
    for g, decision in enumerate(group):
        others = mus[:g] + mus[g + 1 :]
        m = np.array([fmean([mu[name] for mu in others if name in mu] or [usual]) for name in mus[g]])
        values = own_values(decision, predicted[g], m, reward_baselines(m, recent))
        found.append(values if decision.has_proposals else {decision.chosen: values[decision.chosen]})
    return found


def marginal_contributions(values: Array, probabilities: Array, without: Sequence[Array]) -> Array:
    """`V - V_-i` for each agent i. `without[i]` has the others' probabilities when i is absent."""
    absent = [own @ np.delete(values, i) for i, own in enumerate(without)]
    return np.asarray(probabilities @ values - np.array(absent))


def marginal_credit(decision: Decision, router: LearnedRouter, *, unseen: bool) -> dict[str, float]:
    """`router` must not have been fitted to this decision's reward, unless `unseen` leaves that out."""
    task, options = decision.task, decision.options
    predicted = router.values(task, options, unseen=unseen)
    if not decision.has_proposals:
        # Only the chosen agent has spoken, and its prediction cannot depend on what it said.
        return {decision.chosen: decision.reward - predicted[decision.index]}
    if len(options) < 2:
        return {}
    # The router is run again, so that nothing of i's proposal is left in the others' probabilities.
    without = [
        router.route(task, {name: text for name, text in options.items() if name != absent}, unseen=unseen)
        for absent in options
    ]
    values, probabilities = doubly_robust(decision, predicted), router.probabilities(options, predicted)
    return dict(zip(options, marginal_contributions(values, probabilities, without).tolist(), strict=True))


def winner_take_all(decision: Decision) -> dict[str, float]:
    return {decision.chosen: decision.reward}
