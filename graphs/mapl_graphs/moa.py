from collections.abc import Sequence
from typing import Any

from mapl_flow.agent import Agent
from mapl_flow.rewards import Reward
from mapl_flow.team import Team
from mapl_graphs.building import TeamBuilder, answers_of
from mapl_graphs.options import cast_role, check_count, check_enough
from mapl_graphs.prompts import COMBINE, Briefing


def moa(
    agents: Sequence[Agent],
    *,
    name: str = "moa",
    reward: Reward | str | None = None,
    checkpointer: Any = None,
    layers: int = 3,
    aggregator: Agent | str | None = None,
) -> Team:
    """Mixture of agents: each layer builds on the answers of the one before, and an aggregator ends.

    The aggregator, by default the last agent, is the last layer. With n others, a run makes
    n(layers - 1) + 1 calls.
    """
    check_count("layers", layers, least=2)
    if aggregator is None and agents:
        aggregator = agents[-1]
    everyone, proposers, aggregator = cast_role("aggregator", aggregator, agents)
    check_enough("moa", proposers, 1, besides="aggregator")
    assert aggregator
    builder = TeamBuilder(everyone)
    proposed = builder.add_rounds(proposers, layers - 1, "layer", COMBINE)
    last = builder.add_agent(aggregator, Briefing([a.name for a in proposers], COMBINE), after=proposed)
    return builder.finish(
        [last], answers_of([aggregator]), name=name, reward=reward, checkpointer=checkpointer
    )
