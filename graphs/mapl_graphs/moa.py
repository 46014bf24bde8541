from collections.abc import Sequence
from typing import Unpack

from mapl_flow.models.agent import Agent
from mapl_flow.teams.team import Team
from mapl_graphs.building import Common, TeamBuilder, answers_of, structure
from mapl_graphs.options import LayerCount, cast_aggregator, check_count
from mapl_graphs.prompts import COMBINE, Briefing


@structure
def moa(
    agents: Sequence[Agent],
    *,
    layers: LayerCount = 3,
    aggregator: Agent | str | None = None,
    **common: Unpack[Common],
) -> Team:
    """Mixture of agents: each layer builds on the answers of the one before, and an aggregator ends.

    The aggregator, by default the last agent, is the last layer. With n others, a run makes
    n(layers - 1) + 1 calls.
    """
    check_count("layers", layers, least=2)
    everyone, proposers, aggregator = cast_aggregator("moa", aggregator, agents, least=1)
    builder = TeamBuilder(everyone, common)
    proposed = builder.add_rounds(proposers, layers - 1, "layer", COMBINE)
    last = builder.add_agent(aggregator, Briefing([a.name for a in proposers], COMBINE), after=proposed)
    return builder.finish([last], answers_of([aggregator]))
