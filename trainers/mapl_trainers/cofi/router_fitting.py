"""Fitting a router to decisions: which logged ones can be used, and what is taken off for cost."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from mapl_flow import InputError, Training
from mapl_flow.core.sources import choose_source
from mapl_flow.core.tally import counted
from mapl_flow.data.feedback.groups import content_order
from mapl_graphs.routers.decisions import (
    Decided,
    Decision,
    counts_of,
    logged_decisions,
    mean_costs,
)
from mapl_graphs.routers.learned import LearnedRouter

logger = logging.getLogger(__name__)

_FEWEST = 10
_UNEXPLORED = 'had no chance of another choice (give the team the option "explore", such as 0.1)'


def decisions_to_learn(training: Training, router: LearnedRouter, source: str | None) -> Decided:
    logged = training.logged_runs()
    found, lost = logged_decisions(training.with_calls(logged), choose_source(logged, source))
    decided = [
        (run, one if router.reads_proposals else replace(one, options=dict.fromkeys(one.options)))
        for run, one in found
        if router.can_read(one) and one.explored
    ]
    # What one agent scored where no other could be chosen says more of those tasks than of the agent.
    lost[_UNEXPLORED] = sum(not one.explored for _, one in found)
    lost["chose among other agents or had no proposals"] = len(found) - len(decided) - lost[_UNEXPLORED]
    lost, reasons = +lost, counts_of(lost)
    if len(decided) < _FEWEST:
        raise InputError(
            f'Team "{training.team.name}" has {counted(len(decided), "logged run")} with a random choice '
            f"and a reward, and a router needs {_FEWEST}.{f' Of the others, {reasons}.' * bool(lost)} "
            "Record some with: mapl-flow run TEAM --tasks FILE, or give --tasks here."
        )
    if lost:
        unseen = " A provider's fault does not count against an agent." * ("after choosing" in reasons)
        logger.warning("The router learns from %d runs. Of the others, %s.%s", len(decided), reasons, unseen)
    return sorted(decided, key=lambda pair: content_order(pair[0]))


def check_prices(decisions: Sequence[Decision]) -> None:
    if unknown := sorted({one.chosen for one in decisions} - mean_costs(decisions).keys()):
        raise InputError(
            f"--cost-weight needs each agent's price, and no run has one for {', '.join(unknown)}. "
            "Give such an agent input_cost_per_token and output_cost_per_token, and record more runs."
        )


def with_handicaps(router: LearnedRouter, decisions: Sequence[Decision], cost_weight: float) -> LearnedRouter:
    """For its mean cost. An agent that was never chosen is given one that keeps it from being chosen."""
    handicaps, tried = {}, {one.chosen for one in decisions}
    if cost_weight:
        check_prices(decisions)
        handicaps = {name: cost_weight * cost for name, cost in mean_costs(decisions).items()}
    if untried := [name for name in router.agents if name not in tried]:
        logger.warning(
            'No rewarded run chose %s, so the router will not. The option "explore" tries every agent.',
            ", ".join(untried),
        )
        rewards = [one.reward for one in decisions]
        beyond = 10 * (1 + max(rewards) - min(rewards)) + max(handicaps.values(), default=0)
        handicaps |= dict.fromkeys(untried, beyond)
    return replace(router, handicaps=handicaps)


def held_out_brier(router: LearnedRouter, decisions: Sequence[Decision]) -> float:
    return fmean((router.values(d.task, d.options, unseen=True)[d.index] - d.reward) ** 2 for d in decisions)
