"""What a call learns from the job or the request that it is made for."""

import inspect
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from types import CodeType
from typing import Any, ClassVar, Literal
from weakref import WeakSet

from mapl_flow.core.process.threads import Watcher
from mapl_flow.core.records import Origin, derive_seed
from mapl_flow.core.variables import carried
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.scopes import Scope, handlers_of


@dataclass(eq=False)
class JobScope(Scope):
    """Set on each run of a job: a command's run, an evaluation, a rollout or a replay."""

    index: int
    # The job's event loop, with which a local call takes turns.
    watcher: Watcher
    recorder: Recorder
    seed: int
    # A replay gives a call the random numbers that the logged call at its address had.
    seeds: Mapping[str, int]
    # A replay has the origin of the run that it replays, so that it samples and explores in the same way.
    origin: Origin
    # None in a live run.
    sandbox: Sandbox | None

    def seed_at(self, address: str) -> int:
        return self.seeds.get(address, derive_seed(self.seed, address))


@dataclass(eq=False)
class RequestScope(Scope):
    """Set by the server, so that a client that leaves also ends the calls that sync nodes wait for."""

    watcher: Watcher


# A call that is given callbacks of its own loses the handlers, and keeps this.
active_job: ContextVar[JobScope | None] = ContextVar("mapl_flow_job", default=None)
# Only a thread itself can change its context. One that may have to leave its job does so here.
before_asking: ContextVar[Callable[[], None] | None] = ContextVar("before_asking", default=None)
# Workers that are in no run, and can have work only from one that is not live.
held_threads: dict[threading.Thread, Sandbox] = {}
# By its id, the code of each that has no thread of its own.
held_code: dict[int, tuple[CodeType, Sandbox]] = {}
# In the tasks and pools' work that such a worker starts.
held_work: ContextVar[Sandbox | None] = ContextVar("mapl_flow_held_work", default=None)
carried.append(held_work)
# Within a job that a thread other than the main one has started, as a server's are.
is_job_aside: ContextVar[bool] = ContextVar("is_job_aside", default=False)
# What a job sets against each other. That is nothing in a single replay, or an evaluation of one version.
Compared = Literal["nothing", "versions", "runs"]
compared: ContextVar[Compared] = ContextVar("compared", default="runs")


def job_of(callbacks: Any = None) -> JobScope | None:
    if may_leave := before_asking.get():
        may_leave()
    return active_job.get() or next(iter(handlers_of(JobScope, callbacks)), None)


def watcher_of(callbacks: Any = None) -> Watcher | None:
    if job := job_of(callbacks):
        return job.watcher
    return next((scope.watcher for scope in handlers_of(RequestScope, callbacks)), None)


def sandbox_of(callbacks: Any = None) -> Sandbox | None:
    if job := job_of(callbacks):
        return job.sandbox
    frame = inspect.currentframe() if held_code else None
    while frame:
        if held := held_code.get(id(frame.f_code)):
            return held[1]
        frame = frame.f_back
    return held_work.get() or (held_threads.get(threading.current_thread()) if held_threads else None)


class LiveRuns:
    """Whether this process serves live traffic, beside its jobs."""

    last_began = 0.0
    on_begin: ClassVar[Callable[[], object] | None] = None
    # Each graph that has run live, by its first node, which its copies share.
    _graphs: ClassVar[WeakSet[Any]] = WeakSet()

    @classmethod
    def note_run(cls, callbacks: Any = None, graph: Any = None) -> None:
        if not sandbox_of(callbacks):
            if graph is not None:
                cls.note_graph(graph)
            cls.last_began = time.monotonic()
            if on_begin := cls.on_begin:
                on_begin()

    @classmethod
    def note_graph(cls, graph: Any) -> None:
        cls._graphs.update(islice(graph.nodes.values(), 1))

    @classmethod
    def has_run(cls, graph: Any) -> bool:
        return any(node in cls._graphs for node in islice(graph.nodes.values(), 1))


def is_live() -> bool:
    """False within a replay, an evaluation or a rollout. A node asks this before it has an effect."""
    return not sandbox_of()
