"""Which weights an agent answers with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mapl_flow.core.records import BASE
from mapl_flow.core.versions import AgentSettings
from mapl_flow.models.chat_model import ReplyingModel
from mapl_flow.runtime.node_cache import called_here
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.scopes import RunningTeam, enclosing, handlers_of
from mapl_flow.store import Store

if TYPE_CHECKING:
    from mapl_flow.models.engine.weights.lora import AgentWeights


@dataclass(frozen=True)
class Weights:
    """What a version gives one agent: an adapter, saved or being trained, and the format that it learned."""

    version: str = BASE
    adapter: "Path | AgentWeights | None" = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Another model that answers in the agent's place, as a comparator does.
    played_by: ReplyingModel | None = None
    # For the agent's calls outside its team's graph. Within it, the team's own count.
    settings: AgentSettings | None = None
    # A copy of an adapter that is being trained, which the agent's server has loaded.
    staged: Path | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """The team that an agent was taken from, for a graph that runs the agent without it."""

    team: str
    store: Store
    pin: Callable[[], RunningTeam]

    def __deepcopy__(self, _: Any) -> "Source":
        return self

    def team_for(self, run_manager: Any) -> RunningTeam:
        """Only a recorder knows which calls make up one run of such a graph."""
        runnable = getattr(run_manager, "run_id", None) or getattr(enclosing(), "parent_run_id", None)
        for recorder in handlers_of(Recorder, run_manager):
            if (known := recorder.teams_within(runnable)) is not None:
                team = known.get(self.team) or known.setdefault(self.team, self.pin())
                called_here(team, self.team_for, run_manager)
                return team
        return self.pin()
