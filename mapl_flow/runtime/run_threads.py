"""A thread belongs to the run that started it, and a pool's work to the run that submitted it.

Python hands a new thread nothing, so the ways of starting one are wrapped. Only what is ours is handed on:
the app's own context variables, callbacks and streams stay out of the thread, as they do without us.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from queue import PriorityQueue, Queue
from types import FrameType, MethodType
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables.config import var_child_runnable_config

from mapl_flow.core.process.own_code import is_users_module
from mapl_flow.core.variables import carried, carrying
from mapl_flow.runtime.background import active_background
from mapl_flow.runtime.job_scope import active_job, before_asking, job_of
from mapl_flow.runtime.recording.recorder import Recorder
from mapl_flow.runtime.revival import revive_if_blocked
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.scopes import (
    Scope,
    ThreadOrigin,
    enclosing,
    enclosing_nodes,
    handlers_of,
    teams_of,
    thread_origin,
)
from mapl_flow.runtime.wrapping import Method, Wrappers, wrap_methods

# The packages that upload traces. Their threads belong to no run, and their uploads are no side effect.
TRACERS = (
    *("langsmith", "langfuse", "opentelemetry", "sentry_sdk", "ddtrace", "newrelic", "logfire"),
    *("mlflow", "wandb", "weave", "braintrust", "opik", "posthog"),
)
# The modules whose threads serve the whole process, whichever run first needed them.
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool", "anyio._backends._asyncio")
_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
# These would outlast a live run. What they hold is among its handlers, too.
_NOT_FOR_LIVE = ("mapl_flow_job", "mapl_flow_recorder", "mapl_flow_tracked")
_INHERITS = "_mapl_flow_inherits_daemon"

_guarded: WeakSet[threading.Thread] = WeakSet()
# Each is called as a thread enters a run that is not live.
on_guarded_work: list[Callable[[], None]] = []
# Each gives what is to be put into a queue in an item's place.
before_queueing: list[Callable[[Any], Any]] = []


@dataclass(frozen=True)
class Membership:
    """What makes code part of a run. An empty one is for code outside any."""

    origin: ThreadOrigin | None = None
    values: dict[ContextVar[Any], Any] = field(default_factory=dict)

    @staticmethod
    def here() -> "Membership":
        job = job_of()
        handlers = [one for one in handlers_of(BaseCallbackHandler) if isinstance(one, Scope | Recorder)]
        if not (handlers or job or thread_origin.get()):
            return Membership()
        guarded = bool(job and job.sandbox)
        values = {
            variable: value
            for variable, value in copy_context().items()
            if variable.name.startswith("mapl_flow_") and (guarded or variable.name not in _NOT_FOR_LIVE)
        }
        if guarded:
            values[active_job] = job
        ours = BaseCallbackManager([*handlers], parent_run_id=getattr(enclosing(), "parent_run_id", None))
        return Membership(ThreadOrigin(ours, enclosing_nodes(), teams_of(), guarded), values)

    def enter(self) -> Callable[[], None]:
        """Returns what leaves it again."""
        values = {**self.values, thread_origin: self.origin, var_child_runnable_config: None}
        tokens = [variable.set(value) for variable, value in values.items()]
        thread = threading.current_thread()
        if is_first := bool(self.origin and self.origin.is_guarded and thread not in _guarded):
            _guarded.add(thread)
            for prepare in on_guarded_work:
                prepare()

        def leave() -> None:
            for token in tokens:
                token.var.reset(token)
            if is_first:
                _guarded.discard(thread)

        return leave

    def run(self, work: Method, /, *arguments: Any, **options: Any) -> Any:
        leave = self.enter()
        try:
            return work(*arguments, **options)
        finally:
            leave()


class _ThisThread(threading.local):
    """A thread may be a worker, which serves one run after another through a queue."""

    def __init__(self) -> None:
        self.started_in: ThreadOrigin | None = None
        self.leave: Callable[[], None] = lambda: None
        self.made: WeakSet[Hashable] = WeakSet()
        self.takes_from: WeakSet[Hashable] = WeakSet()
        self.works_for: WeakSet[Hashable] = WeakSet()


_this = _ThisThread()
# For each queue that a run has used: who put each item there, by the item's id.
_senders: WeakKeyDictionary[Hashable, dict[int, deque[Membership]]] = WeakKeyDictionary()


@cache
def follow_threads() -> None:
    wrappers: Wrappers = {
        (threading.Thread, "__init__"): _make,
        (threading.Thread, "start"): _start,
        (ThreadPoolExecutor, "submit"): _submit,
        (Future, "add_done_callback"): _hand_over,
        **{(ThreadPool, name): _hand_over for name in _POOL_METHODS},
    }
    # Not `get`, in which a worker may be waiting already. Nor `LifoQueue`, as connection pools are stacks.
    for kind in (Queue, PriorityQueue):
        wrappers |= {(kind, "_init"): _init, (kind, "_put"): _put, (kind, "_get"): _get}
    wrap_methods(wrappers)


def sandbox_in(frames: Iterable[FrameType]) -> Sandbox | None:
    """That of the run which started another thread, or gave it its work. `frames` are that thread's."""
    held = (one for frame in frames if frame.f_globals is globals() for one in frame.f_locals.values())
    job = next((one.values.get(active_job) for one in held if type(one) is Membership), None)
    return job.sandbox if job else None


def guarded_threads() -> set[threading.Thread]:
    """Those in a run that is not live, but for a library's own, such as a client's heartbeat."""

    def may_run_app(thread: threading.Thread) -> bool:
        package = (module := _home_of(thread)).partition(".")[0]
        runs_others = package in sys.stdlib_module_names or package.startswith(("lang", "mapl_flow"))
        has_file = getattr(sys.modules.get(module), "__file__", None)
        return runs_others or not has_file or is_users_module(module)

    return {thread for thread in threading.enumerate() if thread in _guarded and may_run_app(thread)}


def leave_run() -> None:
    """This thread goes on as if no run had started it."""
    try:
        _this.leave()
        _this.started_in, _this.leave = None, lambda: None
    except ValueError:
        # A runnable works in a copy of the context. The thread's own is left when that is next asked.
        active_job.set(None)
        thread_origin.set(None)
    before_asking.set(None)


def is_connection(item: Any) -> bool:
    """A pool that grows is given these by whoever first needed them. They are no work."""
    signs = (("close", "aclose"), ("cursor", "request"))
    return all(any(callable(getattr(type(item), name, None)) for name in names) for names in signs)


def _within_this_run(work: Method) -> Method:
    """`work`, for another thread to do."""
    run = Membership.here()
    # Other tracers wrap the app's own work in functions of theirs.
    is_upload = _module_of(work).startswith("langsmith.")
    return partial(run.run, work) if run.origin and not is_upload else work


def _make(original: Method, thread: threading.Thread, /, *arguments: Any, **options: Any) -> None:
    """A job's threads are daemons. Theirs inherit that only at the start, to show which the app made so."""
    original(thread, *arguments, **options)
    if active_background.get() and thread.daemon and options.get("daemon") is None:
        thread.daemon, vars(thread)[_INHERITS] = False, True


def _start(original: Method, thread: threading.Thread) -> None:
    run, is_awaited = Membership.here(), not thread.daemon
    if vars(thread).pop(_INHERITS, False):
        thread.daemon = True
    if run.origin and not thread.ident and not _serves_the_process(thread):
        if is_awaited and (background := active_background.get()):
            background.add(thread)
        body = thread.run

        def within_run(_: threading.Thread) -> None:
            vars(thread).pop("run", None)
            _this.started_in, _this.leave = run.origin, run.enter()
            body()

        # A method, as Sentry unbinds it to wrap it in its turn.
        vars(thread)["run"] = MethodType(within_run, thread)
    elif any(one.get() for one in carried) and not thread.ident and is_apps_own(thread):
        work = carrying(thread.run)

        def outside_runs(_: threading.Thread) -> None:
            vars(thread).pop("run", None)
            work()

        vars(thread)["run"] = MethodType(outside_runs, thread)
    original(thread)


def is_apps_own(thread: threading.Thread) -> bool:
    return not (_serves_the_process(thread) or _home_of(thread).startswith("mapl_flow."))


def _serves_the_process(thread: threading.Thread) -> bool:
    module = _home_of(thread)
    return thread.name.startswith("mapl-flow-") or module in _POOLS or module.partition(".")[0] in TRACERS


def _home_of(thread: threading.Thread) -> str:
    # A thread keeps its target under no public name.
    return _module_of(vars(thread).get("_target") or vars(thread).get("function") or type(thread))


def _submit(original: Method, pool: Any, work: Method, /, *arguments: Any, **options: Any) -> Any:
    future = original(pool, carrying(_within_this_run(work)), *arguments, **options)
    if background := active_background.get():
        background.add(future)
    return future


def _hand_over(original: Method, owner: Any, /, *arguments: Any, **options: Any) -> Any:
    """Each function among the arguments is the work or a callback, but for the second, which is its input."""

    def handed(key: int | str, given: Any) -> Any:
        is_work = callable(given) and key not in (1, "iterable")
        return carrying(_within_this_run(given)) if is_work else given

    positional = [handed(index, one) for index, one in enumerate(arguments)]
    return original(owner, *positional, **{key: handed(key, one) for key, one in options.items()})


def _init(original: Method, queue: Queue[Any], most: int) -> None:
    original(queue, most)
    if isinstance(queue, Hashable):
        _this.made.add(queue)


def _put(original: Method, queue: Queue[Any], item: Any) -> None:
    """The queue holds its lock around this, and around `_get`."""
    for prepare in before_queueing:
        item = prepare(item)
    original(queue, item)
    note_sender(queue, item)


def note_sender(queue: Any, item: Any) -> None:
    # What a thread puts where it also takes is something borrowed, such as a connection, and is no work.
    if not isinstance(queue, Hashable) or (queue in _this.takes_from and queue not in _this.works_for):
        return
    if ((sender := Membership.here()).origin or queue in _senders) and not is_connection(item):
        _senders.setdefault(queue, {}).setdefault(id(item), deque()).append(sender)


def _get(original: Method, queue: Queue[Any]) -> Any:
    return joining_sender(queue, original(queue))


def follow(queue: Hashable) -> None:
    _senders.setdefault(queue, {})


def is_followed(queue: Any) -> bool:
    return queue in _senders


def queues_taken_from() -> Collection[Hashable]:
    return _this.takes_from


def was_started_guarded() -> bool:
    """Whether a run that is not live has started this thread."""
    return bool(_this.started_in and _this.started_in.is_guarded)


def joining_sender(queue: Any, item: Any) -> Any:
    """This thread has taken the item, which is returned."""
    if not isinstance(queue, Hashable):
        return item
    senders = _senders.setdefault(queue, {}) if _this.started_in else _senders.get(queue, {})
    sender = senders[id(item)].popleft() if id(item) in senders else None
    if sender and not senders[id(item)]:
        del senders[id(item)]
    if served := _served(queue, sender):
        _this.works_for.add(queue)
        # Within a pool's work or a runnable, the thread is in another context, which has its own run.
        with suppress(ValueError):
            _this.leave()
            _this.leave = served.enter()
    _this.takes_from.add(queue)
    # Only while it is under guard, so that nothing which it does again has an effect.
    is_guarded = (origin := thread_origin.get()) and origin.is_guarded
    if sender and is_guarded and is_apps_own(threading.current_thread()):
        revive_if_blocked(lambda: not cast(Any, queue).empty())
    elif served:
        revive_if_blocked(None)
    return item


def _served(queue: Hashable, sender: Membership | None) -> Membership | None:
    """The run that this thread joins by taking an item, or None if it stays where it is."""
    if home := _this.started_in:
        # One sign alone may be the reply to a request, which must not take a thread out of its sandbox.
        signs = (queue in _this.takes_from, sender and sender.origin, not home.goes_on)
        return sender if sum(map(bool, signs)) >= 2 else None
    thread, joined = threading.current_thread(), sender if sender and sender.origin else None
    if joined and joined.origin and not joined.origin.is_guarded:
        # A server's thread is no worker, and one that made the queue may only be reading a run's stream.
        if queue in _this.made:
            joined = replace(joined, origin=replace(joined.origin, teams=()))
        joined = joined if is_users_module(_home_of(thread)) else None
    if queue in _this.works_for:
        return joined or Membership()
    if not joined or thread is threading.main_thread() or _serves_the_process(thread):
        return None
    return joined if _this.works_for or not Membership.here().origin else None


def _module_of(work: Any) -> str:
    while isinstance(work, partial):
        work = work.func
    return str(getattr(work, "__module__", ""))
