from collections.abc import Sequence
from typing import Any

from langgraph.graph import START

from mapl_flow.agent import Agent
from mapl_flow.rewards import Reward
from mapl_flow.team import Team
from mapl_graphs.building import TeamBuilder


def parallel(
    agents: Sequence[Agent],
    *,
    name: str = "parallel",
    reward: Reward | str | None = None,
    checkpointer: Any = None,
) -> Team:
    """Each agent answers from its own prompt, and the answers together are the team's."""
    builder = TeamBuilder(agents)
    for agent in agents:
        builder.add_agent(agent)
        builder.graph.add_edge(START, agent.name)
    return builder.finish(
        after=[agent.name for agent in agents],
        output=lambda outputs: "\n\n".join(outputs.values()),
        name=name,
        reward=reward,
        checkpointer=checkpointer,
    )
