from collections.abc import Sequence
from typing import Unpack

from mapl_flow.models.agent import Agent
from mapl_flow.teams.team import Team
from mapl_graphs.building import BEGIN, Common, TeamBuilder, answers_of, structure
from mapl_graphs.prompts import Briefing


@structure
def sequential(agents: Sequence[Agent], **common: Unpack[Common]) -> Team:
    """Each agent also sees the answers before its own, and the last answer is the team's."""
    builder = TeamBuilder(agents, common)
    names = [agent.name for agent in agents]
    for i, agent in enumerate(agents):
        builder.add_agent(agent, Briefing(names[:i], adds_the_rest=False), after=names[:i] or [BEGIN])
    return builder.finish(names[-1:], answers_of(agents[-1:]))
