"""A routing team on evaluation runs: how good its choices were, beside the best that it could have made."""

from collections.abc import Sequence

from mapl_flow.core.records import Run
from mapl_flow.evaluation.routers.measures import best_rewards, routing_measures
from mapl_flow.teams.structures.router.decisions import decided_in
from mapl_flow.teams.team import Team


def routing_row(team: Team, runs: Sequence[Run], category: str) -> dict[str, float]:
    """The team's reward also scores each proposal that was not chosen."""
    assert team.reward
    decided = decided_in(runs)
    return routing_measures([one for _, one in decided], best_rewards(team.reward, decided), category)
