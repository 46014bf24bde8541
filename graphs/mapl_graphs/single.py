from collections.abc import Sequence
from typing import Unpack

from mapl_flow.core.errors import InputError
from mapl_flow.models.agent import Agent
from mapl_flow.teams.team import Team
from mapl_graphs.building import Common, structure
from mapl_graphs.sequential import sequential


@structure
def single(agents: Sequence[Agent], **common: Unpack[Common]) -> Team:
    """One agent answers alone."""
    if len(agents) != 1:
        raise InputError(
            f'The structure "single" takes one agent, not {len(agents)}. Use parallel or sequential.'
        )
    return sequential(agents, **common)
