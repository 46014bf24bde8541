"""What an agent learns from the run that it is called in.

Scopes ride along as callback handlers, which LangChain hands to every model call below a graph,
through subgraphs, threads and coroutines. They handle no event.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar, cast
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from mapl_flow.core.records import Task
from mapl_flow.core.versions import AgentSettings, Version

_Handler = TypeVar("_Handler")

# Keys of LangChain's run metadata, for the recorder.
TEAM_KEY = "mapl_flow_team"
VERSION_KEY = "mapl_flow_version"
AGENT_KEY = "mapl_flow_agent"
# The version whose settings have been put into a call.
REVISED_KEY = "mapl_flow_settings"
# The version's name for its model, which the app's own client asks by a shorter one.
MODEL_KEY = "mapl_flow_model"


class RunningTeam(Protocol):
    """What the code around a running graph needs of its team."""

    name: str
    version: Version | None
    version_name: str
    agents: Mapping[str, Any]
    settings: Mapping[str, AgentSettings]
    safe_tools: frozenset[str]
    safe_nodes: frozenset[str]
    stand_ins: dict[str, Any]
    input: str | Callable[[Task], Any] | None
    output: str | Callable[[Any], Any] | None
    plain: Any
    factory: Any
    layout: Any
    learned: Any
    moment: Any
    built_in: bool


class Scope(BaseCallbackHandler):
    run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_agent = True


@dataclass(eq=False)
class TeamScope(Scope):
    """Set by a team when a run starts, so that the whole run uses one version."""

    team: RunningTeam
    # The orders of runs that had ended when this one began, in a task that they left going.
    after: Collection[int] = ()
    # Where teams are nested, the outermost decides. Handlers come in no fixed order.
    order: int = field(default_factory=count().__next__)
    ended: bool = False

    def has_going(self, _runnable: UUID | None) -> bool:
        return not self.ended


@dataclass(frozen=True)
class ThreadOrigin:
    """Where in a run a thread was started. LangChain is not told, so the app's own config stays out of it."""

    # Our handlers there, and the runnable that was running.
    callbacks: BaseCallbackManager
    nodes: Sequence[str]
    # They give the thread its weights also after the run has ended.
    teams: Sequence[RunningTeam]
    is_guarded: bool

    @property
    def goes_on(self) -> bool:
        watching = (one for one in self.callbacks.handlers if hasattr(one, "has_going"))
        return any(one.has_going(self.callbacks.parent_run_id) for one in watching)


thread_origin: ContextVar[ThreadOrigin | None] = ContextVar("mapl_flow_thread_origin", default=None)


def _thread_callbacks() -> BaseCallbackManager | None:
    """A thread leaves a live run when that ends, and stays in any other."""
    origin = thread_origin.get()
    return origin.callbacks if origin and (origin.is_guarded or origin.goes_on) else None


def enclosing() -> BaseCallbackManager | None:
    """The callbacks of the node or tool whose code is running, or that started this thread."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return callbacks if isinstance(callbacks, BaseCallbackManager) else _thread_callbacks()


def handlers_of(kind: type[_Handler], callbacks: Any = None) -> list[_Handler]:
    """The handlers of a kind: in a list or a manager, or around the code that is running."""
    given = getattr(callbacks, "handlers", callbacks) or ()
    around = [one for manager in (enclosing(), _thread_callbacks()) if manager for one in manager.handlers]
    return list({id(h): h for h in (*given, *around) if isinstance(h, kind)}.values())


def offer_handler(get: Callable[[], Any], kind: type[BaseCallbackHandler] | None = None) -> None:
    """LangChain asks `get` for a handler as it would a context variable, unless a call has one of `kind`."""
    register_configure_hook(cast(Any, SimpleNamespace(get=get)), inheritable=True, handle_class=kind)


def outlived(scopes: Iterable[TeamScope]) -> set[int]:
    """The orders of the runs that had ended before one of these began, and so no longer decide."""
    return {order for scope in scopes for order in scope.after}


def scopes_of(callbacks: Any = None) -> list[TeamScope]:
    """Outermost first."""
    scopes = handlers_of(TeamScope, callbacks)
    over = outlived(scopes)
    return sorted((one for one in scopes if one.order not in over), key=lambda one: one.order)


def teams_of(callbacks: Any = None) -> list[RunningTeam]:
    """The teams that a call is made within, outermost first."""
    return [scope.team for scope in scopes_of(callbacks)] or list(getattr(thread_origin.get(), "teams", ()))


def enclosing_nodes() -> list[str]:
    """The names of the nodes that the running code is within, outermost first."""
    namespace = (var_child_runnable_config.get() or {}).get("metadata", {}).get("langgraph_checkpoint_ns", "")
    own = (part.partition(":")[0] for part in namespace.split("|") if part)
    return [*getattr(thread_origin.get(), "nodes", ()), *own]
