from collections.abc import Sequence
from typing import Any

from mapl_flow.core.errors import InputError
from mapl_flow.models.agent import Agent
from mapl_flow.rewards import Reward
from mapl_flow.teams.team import Team
from mapl_graphs.building import structure
from mapl_graphs.sequential import sequential


@structure
def single(
    agents: Sequence[Agent],
    *,
    name: str = "single",
    reward: Reward | str | None = None,
    checkpointer: Any = None,
) -> Team:
    """One agent answers alone."""
    if len(agents) != 1:
        raise InputError(
            f'The structure "single" takes one agent, not {len(agents)}. Use parallel or sequential.'
        )
    return sequential(agents, name=name, reward=reward, checkpointer=checkpointer)
