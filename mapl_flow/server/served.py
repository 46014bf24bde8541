"""What one server has to offer."""

from collections.abc import Mapping
from dataclasses import dataclass

from mapl_flow.store import Store
from mapl_flow.teams.team import Team


@dataclass(frozen=True)
class Served:
    """The teams are listed by name. Those from `load_team` follow their live version."""

    store: Store
    teams: Mapping[str, Team]
