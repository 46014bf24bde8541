from collections.abc import Sequence
from typing import Unpack

from mapl_flow.models.agent import Agent
from mapl_flow.teams.team import Team
from mapl_graphs.building import Common, TeamBuilder, answers_of, structure
from mapl_graphs.options import cast_role
from mapl_graphs.prompts import COMBINE, Briefing


@structure
def parallel(
    agents: Sequence[Agent], *, aggregator: Agent | str | None = None, **common: Unpack[Common]
) -> Team:
    """Each agent answers from its own prompt. The answers together are the team's, or an aggregator's is."""
    everyone, writers, aggregator = cast_role("parallel", "aggregator", aggregator, agents, least=1)
    builder = TeamBuilder(everyone, common)
    last = [builder.add_agent(agent) for agent in writers]
    if aggregator:
        last = [builder.add_agent(aggregator, Briefing(last, COMBINE), after=last)]
    return builder.finish(last, answers_of([aggregator] if aggregator else writers))
