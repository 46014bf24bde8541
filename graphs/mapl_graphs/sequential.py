from collections.abc import Sequence
from typing import Any

from langgraph.graph import START

from mapl_flow.agent import Agent
from mapl_flow.rewards import Reward
from mapl_flow.team import Team
from mapl_graphs.building import TeamBuilder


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
        builder.add_agent(agent, sees=names[:i])
        builder.graph.add_edge(names[i - 1] if i else START, agent.name)
    return builder.finish(
        after=names[-1:],
        output=lambda outputs: outputs[names[-1]],
        name=name,
        reward=reward,
        checkpointer=checkpointer,
    )
