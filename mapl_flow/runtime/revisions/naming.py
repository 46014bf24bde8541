"""Which agent is about to make a call. A version needs to know before a recorder does, and without one."""

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any
from uuid import UUID, uuid4

from pydantic import SecretStr

from mapl_flow.core.records import Run, Task
from mapl_flow.runtime.recording.places import Place
from mapl_flow.runtime.recording.recorder import observe_graphs
from mapl_flow.runtime.recording.trace import Trace
from mapl_flow.runtime.replies import tool_call
from mapl_flow.runtime.revisions.revision import LIMITS, Revision
from mapl_flow.runtime.scopes import (
    RunningTeam,
    Scope,
    TeamScope,
    enclosing,
    handlers_of,
    outlived,
    thread_origin,
)

# An app may change these from one attempt to the next.
_SAMPLING = ("temperature", "top_p", "seed", *LIMITS)


class _Names(Trace):
    """It names calls as any trace does, and keeps nothing of the graph's state."""

    def _begin(self, *_: Any, **__: Any) -> None:
        pass

    def _turn_now(self) -> None:
        pass


class Namer(Scope):
    """Follows one run of a team whose version has settings."""

    ignore_chain = ignore_agent = False

    def __init__(self, scope: TeamScope) -> None:
        observe_graphs()
        self.order, self._team = scope.order, scope.team
        self._trace: _Names | None = None
        # By a node's visit and an agent: the app's model in whose place the version's has just failed.
        self._failed: dict[tuple[Place, str], object] = {}

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        if self._trace:
            with self._trace.lock:
                self._enter(self._trace, event)
        else:
            self._trace = _Names(event, Run("", self._team.name, Task("")))

    on_retriever_start = on_chain_start  # type: ignore[assignment]

    def on_graph_start(self, loop: Any, *, run_id: UUID) -> None:
        if self._trace and run_id in self._trace.places:
            with self._trace.lock:
                self._trace.enter_graph(run_id, loop)

    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> None:
        if trace := self._trace:
            with trace.lock:
                self._enter(trace, event)
                made = tool_call(None, serialized["name"], "")
                trace.start_call(
                    event["run_id"], event.get("metadata") or {}, kind="tool", tool_calls=(made,)
                )

    def revision(self, event: Mapping[str, Any], reach: Callable[[], object]) -> Revision | None:
        if not (trace := self._trace):
            return None
        with trace.lock:
            self._enter(trace, event)
            trace.start_call(event["run_id"], event["metadata"])
            call, place = trace.call(event["run_id"]), trace.places[event["run_id"]]
        if not call or not (own := self._team.settings.get(call.agent)):
            return None
        team: RunningTeam = self._team
        # Another model after a failure is the app's fallback, which stays one.
        model = own.model and reach()
        takes_over = own.model and self._failed.get((place, call.agent), model) == model
        failed = partial(self._failed.__setitem__, (place, call.agent), model)
        return Revision(team.version_name, own, team.agents.get(call.agent) if takes_over else None, failed)

    def _enter(self, trace: Trace, event: Mapping[str, Any]) -> None:
        started_in = getattr(thread_origin.get(), "callbacks", None)
        around = (getattr(one, "parent_run_id", None) for one in (enclosing(), started_in))
        parent: Any = next(
            one for one in (event.get("parent_run_id"), *around, trace.root) if one in trace.places
        )
        trace.enter(event["run_id"], parent, event, None)


def namers_of(callbacks: Any = None) -> list[Namer]:
    """Outermost first. A thread keeps its run's version after that has ended."""
    found, origin = handlers_of(Namer, callbacks), thread_origin.get()
    if not found and origin and origin.teams and not handlers_of(TeamScope, callbacks):
        found = [one for one in origin.callbacks.handlers if isinstance(one, Namer)]
    over = outlived(handlers_of(TeamScope, callbacks)) if found else ()
    return sorted((one for one in found if one.order not in over), key=lambda one: one.order)


def reach_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What tells two models of one name apart, such as a key or a region. A retry may make one anew."""
    plain = (str, SecretStr, int, float, Mapping, FunctionType)
    return {key: one for key, one in settings.items() if isinstance(one, plain) and key not in _SAMPLING}


def revision_for(
    model: str, reach: Callable[[], object], callbacks: Any = None, metadata: Any = None, tags: Any = ()
) -> Revision | None:
    """For a call of the app's `model` that is about to start. The outermost team that changes it decides.

    `reach` tells how the app would reach that model.
    """
    if not (namers := namers_of(callbacks)):
        return None
    event = {
        "run_id": uuid4(),
        "parent_run_id": getattr(callbacks, "parent_run_id", None),
        "metadata": {**getattr(callbacks, "inheritable_metadata", {}), **(metadata or {})},
        "tags": [*getattr(callbacks, "inheritable_tags", ()), *(tags or ())],
        "invocation_params": {"model": model},
    }
    return next(filter(None, (one.revision(event, lambda: (model, reach())) for one in namers)), None)
