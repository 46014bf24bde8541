"""CoFi-PGMA's credit in a routing team, where only the chosen proposal's reward is seen."""

from collections.abc import Sequence

import numpy as np

from mapl_graphs.routers.decisions import Decision
from mapl_graphs.routers.estimators import doubly_robust
from mapl_graphs.routers.learned import LearnedRouter
from mapl_graphs.routers.ridge import Array


def marginal_contributions(values: Array, probabilities: Array, without: Sequence[Array]) -> Array:
    """`V - V_-i` for each agent i. `without[i]` has the others' probabilities when i is absent."""
    absent = [own @ np.delete(values, i) for i, own in enumerate(without)]
    return np.asarray(probabilities @ values - np.array(absent))


def doubly_robust_credit(decision: Decision, router: LearnedRouter, *, unseen: bool) -> dict[str, float]:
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
