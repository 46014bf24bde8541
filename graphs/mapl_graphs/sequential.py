from collections.abc import Sequence
from typing import Any

from mapl_flow.models.agent import Agent
from mapl_flow.rewards import Reward
from mapl_flow.teams.team import Team
from mapl_graphs.building import BEGIN, TeamBuilder, answers_of, structure
from mapl_graphs.prompts import Briefing


@structure
def sequential(
    agents: Sequence[Agent],
    *,
    name: str = "sequential",
    reward: Reward | str | None = None,
    checkpointer: Any = None,
) -> Team:
    """Each agent also sees the answers before its own, and the last answer is the team's."""
    builder = TeamBuilder(agents)
    names = [agent.name for agent in agents]
    for i, agent in enumerate(agents):
        builder.add_agent(agent, Briefing(names[:i], adds_the_rest=False), after=names[:i] or [BEGIN])
    output = answers_of(agents[-1:])
    return builder.finish(names[-1:], output, name=name, reward=reward, checkpointer=checkpointer)
