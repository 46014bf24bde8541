"""What an agent learns from the run that it is called in.

Scopes ride along as callback handlers, which LangChain hands to every model call below a graph,
through subgraphs, threads and coroutines. They handle no event.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables.config import var_child_runnable_config

from mapl_flow.core.records import Task

_Handler = TypeVar("_Handler")

# Keys of LangChain's run metadata, for the recorder.
TEAM_KEY = "mapl_flow_team"
VERSION_KEY = "mapl_flow_version"
AGENT_KEY = "mapl_flow_agent"


class RunningTeam(Protocol):
    """What the code around a running graph needs of its team."""

    name: str
    version_name: str
    agents: Mapping[str, Any]
    safe_tools: frozenset[str]
    safe_nodes: frozenset[str]
    stand_ins: dict[str, Any]
    input: str | Callable[[Task], Any] | None
    output: str | Callable[[Any], Any] | None
    layout: Any
    learned: Any


class Scope(BaseCallbackHandler):
    run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_agent = True


@dataclass(eq=False)
class TeamScope(Scope):
    """Set by a team when a run starts, so that the whole run uses one version."""

    team: RunningTeam
    # Where teams are nested, the outermost decides. Handlers come in no fixed order.
    order: int = field(default_factory=count().__next__)
    ended: bool = False

    def has_going(self, _runnable: UUID | None) -> bool:
        return not self.ended


# In a thread that a run started. They give it its weights also after the run has ended.
thread_teams: ContextVar[tuple[RunningTeam, ...]] = ContextVar("mapl_flow_teams", default=())


def enclosing() -> BaseCallbackManager | None:
    """The callbacks of the node or tool whose code is running."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return callbacks if isinstance(callbacks, BaseCallbackManager) else None


def handlers_of(kind: type[_Handler], callbacks: Any = None) -> list[_Handler]:
    """The handlers of a kind: in a list or a manager, or around the code that is running."""
    given = getattr(callbacks, "handlers", callbacks) or ()
    around = getattr(enclosing(), "handlers", ())
    return list({id(h): h for h in (*given, *around) if isinstance(h, kind)}.values())


def teams_of(callbacks: Any = None) -> list[RunningTeam]:
    """The teams that a call is made within, outermost first."""
    scopes = sorted(handlers_of(TeamScope, callbacks), key=lambda scope: scope.order)
    return [scope.team for scope in scopes] or list(thread_teams.get())
