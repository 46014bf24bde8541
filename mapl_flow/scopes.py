"""What an agent learns from the run that it is called in.

Scopes ride along as callback handlers, which LangChain hands to every model call below a graph,
through subgraphs, threads and coroutines. They handle no event.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables.config import var_child_runnable_config

from mapl_flow.records import BASE, Origin, derive_seed

if TYPE_CHECKING:
    from mapl_flow.agent import Agent
    from mapl_flow.engine.dispatcher import Dispatcher, Watcher
    from mapl_flow.engine.lora import AgentWeights
    from mapl_flow.recording.recorder import Recorder
    from mapl_flow.sandbox import Sandbox
    from mapl_flow.team import Team

_Handler = TypeVar("_Handler")

# Keys of LangChain's run metadata, for the recorder.
TEAM_KEY = "mapl_flow_team"
VERSION_KEY = "mapl_flow_version"
AGENT_KEY = "mapl_flow_agent"


@dataclass(frozen=True)
class Weights:
    """What a version gives one agent: an adapter, saved or being trained, and the format that it learned."""

    version: str = BASE
    adapter: "Path | AgentWeights | None" = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Another model that answers in the agent's place, as a comparator does.
    played_by: "Agent | None" = None


class _Scope(BaseCallbackHandler):
    run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_agent = True


@dataclass(eq=False)
class TeamScope(_Scope):
    """Set by a team when a run starts, so that the whole run uses one version."""

    team: "Team"
    # Where teams are nested, the outermost decides. Handlers come in no fixed order.
    order: int = field(default_factory=count().__next__)
    ended: bool = False

    def has_going(self, _runnable: UUID | None) -> bool:
        return not self.ended


@dataclass(eq=False)
class JobScope(_Scope):
    """Set on each run of a job: a command's run, an evaluation, a rollout or a replay."""

    index: int
    dispatcher: "Dispatcher"
    recorder: "Recorder"
    seed: int
    # A replay gives a call the random numbers that the logged call at its address had.
    seeds: Mapping[str, int]
    # A replay has the origin of the run that it replays, so that it samples and explores in the same way.
    origin: Origin
    # None in a live run.
    sandbox: "Sandbox | None"

    def seed_at(self, address: str) -> int:
        return self.seeds.get(address, derive_seed(self.seed, address))


@dataclass(eq=False)
class RequestScope(_Scope):
    """Set by the server, so that a client that leaves also ends the calls that sync nodes wait for."""

    watcher: "Watcher"


# A call that is given callbacks of its own loses the handlers, and keeps this.
active_job: ContextVar[JobScope | None] = ContextVar("mapl_flow_job", default=None)
# In a thread that a run started. They give it its weights also after the run has ended.
thread_teams: ContextVar[tuple["Team", ...]] = ContextVar("mapl_flow_teams", default=())


def enclosing() -> BaseCallbackManager | None:
    """The callbacks of the node or tool whose code is running."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return callbacks if isinstance(callbacks, BaseCallbackManager) else None


def handlers_of(kind: type[_Handler], callbacks: Any = None) -> list[_Handler]:
    """The handlers of a kind: in a list or a manager, or around the code that is running."""
    given = getattr(callbacks, "handlers", callbacks) or ()
    around = getattr(enclosing(), "handlers", ())
    return list({id(h): h for h in (*given, *around) if isinstance(h, kind)}.values())


def teams_of(callbacks: Any = None) -> list["Team"]:
    """The teams that a call is made within, outermost first."""
    scopes = sorted(handlers_of(TeamScope, callbacks), key=lambda scope: scope.order)
    return [scope.team for scope in scopes] or list(thread_teams.get())


def job_of(callbacks: Any = None) -> JobScope | None:
    return active_job.get() or next(iter(handlers_of(JobScope, callbacks)), None)


def watcher_of(callbacks: Any = None) -> "Watcher | None":
    if job := job_of(callbacks):
        return job.dispatcher
    return next((scope.watcher for scope in handlers_of(RequestScope, callbacks)), None)
