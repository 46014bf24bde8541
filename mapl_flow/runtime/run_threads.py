"""A thread belongs to the run that started it, and a pool's work to the run that submitted it.

Python hands a new thread nothing, so the ways of starting one are wrapped. Only what is ours is handed on:
the app's own context variables, callbacks and streams stay out of the thread, as they do without us.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from multiprocessing.pool import ThreadPool
from queue import LifoQueue, Queue
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, CallbackManager
from langchain_core.runnables.config import var_child_runnable_config

from mapl_flow.core.caps import under_this_cap
from mapl_flow.runtime.job_scope import active_job, job_of
from mapl_flow.runtime.scopes import enclosing, handlers_of, teams_of, thread_teams
from mapl_flow.runtime.tracers import TRACERS

_Work = Callable[..., Any]

# The modules whose threads serve the whole process, whichever run first needed them.
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool", "anyio._backends._asyncio")
_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
# These would outlast a live run. What they hold is among its handlers, too.
_NOT_FOR_LIVE = ("mapl_flow_job", "mapl_flow_recorder", "mapl_flow_tracked")


class _Config(dict[str, Any]):
    """LangChain takes a config that is false for none. So a thread leaves a live run when that ends."""

    def __init__(self, around: BaseCallbackManager | None, *, guarded: bool) -> None:
        super().__init__({"callbacks": around, "metadata": dict(around.metadata)} if around else {})
        self._around, self.guarded = around, guarded

    @property
    def goes_on(self) -> bool:
        if not (around := self._around):
            return False
        return any(
            one.has_going(around.parent_run_id) for one in around.handlers if hasattr(one, "has_going")
        )

    def __bool__(self) -> bool:
        return bool(self._around) and (self.guarded or self.goes_on)


@dataclass(frozen=True)
class _Membership:
    """What makes code part of a run. An empty one is for code outside any."""

    config: _Config | None = None
    values: dict[ContextVar[Any], Any] = field(default_factory=dict)

    @staticmethod
    def here() -> "_Membership":
        around, job = enclosing(), job_of()
        handlers = [one for one in handlers_of(BaseCallbackHandler) if _is_ours(one)]
        if not (handlers or job or thread_teams.get()):
            return _Membership()
        guarded = bool(job and job.sandbox)
        values = {
            variable: value
            for variable, value in copy_context().items()
            if variable.name.startswith("mapl_flow_") and (guarded or variable.name not in _NOT_FOR_LIVE)
        }
        values[thread_teams] = tuple(teams_of())
        if guarded:
            values[active_job] = job
        ours = around and CallbackManager(
            handlers,
            list(handlers),
            around.parent_run_id,
            metadata=dict(around.metadata),
            inheritable_metadata=dict(around.inheritable_metadata),
        )
        return _Membership(_Config(ours, guarded=guarded), values)

    @property
    def is_run(self) -> bool:
        return self.config is not None

    @property
    def goes_on(self) -> bool:
        return self.config is not None and self.config.goes_on

    def enter(self) -> Callable[[], None]:
        """Returns what leaves it again."""
        values = {**self.values, var_child_runnable_config: self.config}
        tokens = [variable.set(value) for variable, value in values.items()]

        def leave() -> None:
            for token in tokens:
                token.var.reset(token)

        return leave

    def run(self, work: _Work, /, *arguments: Any, **options: Any) -> Any:
        leave = self.enter()
        try:
            return work(*arguments, **options)
        finally:
            leave()


class _ThisThread(threading.local):
    """A thread that a run started may be a worker, which goes on to serve others through a queue."""

    def __init__(self) -> None:
        self.started_in: _Membership | None = None
        self.leave: Callable[[], None] = lambda: None
        self.takes_from: WeakSet[Queue[Any]] = WeakSet()
        self.works_for: WeakSet[Queue[Any]] = WeakSet()


_this = _ThisThread()
# For each queue that a run's thread takes from: who put each item there, by the item's id.
_senders: WeakKeyDictionary[Queue[Any], dict[int, deque[_Membership]]] = WeakKeyDictionary()


@cache
def follow_threads() -> None:
    _wrap(threading.Thread, "start", _start)
    _wrap(ThreadPoolExecutor, "submit", _submit)
    _wrap(Future, "add_done_callback", _hand_over)
    for name in _POOL_METHODS:
        _wrap(ThreadPool, name, _hand_over)
    _wrap(Queue, "put", _put)
    _wrap(Queue, "get", _get)


def _within_this_run(work: _Work) -> _Work:
    """`work`, for another thread to do."""
    run = _Membership.here()
    # Other tracers wrap the app's own work in functions of theirs.
    is_upload = _module_of(work).startswith("langsmith.")
    return partial(run.run, work) if run.is_run and not is_upload else work


def _wrap(kind: type, name: str, wrapper: _Work) -> None:
    original = getattr(kind, name)

    @wraps(original)
    def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return wrapper(original, self, *arguments, **options)

    setattr(kind, name, method)


def _start(original: _Work, thread: threading.Thread) -> None:
    run = _Membership.here()
    if run.is_run and not thread.ident and not _serves_the_process(thread):
        body = thread.run

        def within_run(_: threading.Thread) -> None:
            vars(thread).pop("run", None)
            _this.started_in, _this.leave = run, run.enter()
            body()

        # A method, as Sentry unbinds it to wrap it in its turn.
        vars(thread)["run"] = MethodType(within_run, thread)
    original(thread)


def _serves_the_process(thread: threading.Thread) -> bool:
    # A thread keeps its target under no public name.
    work = vars(thread).get("_target") or vars(thread).get("function") or type(thread)
    module = _module_of(work)
    return thread.name.startswith("mapl-flow-") or module in _POOLS or module.partition(".")[0] in TRACERS


def _submit(original: _Work, pool: Any, work: _Work, /, *arguments: Any, **options: Any) -> Any:
    return original(pool, under_this_cap(_within_this_run(work)), *arguments, **options)


def _hand_over(original: _Work, owner: Any, /, *arguments: Any, **options: Any) -> Any:
    """Each function among the arguments is the work or a callback, but for the second, which is its input."""

    def handed(key: int | str, given: Any) -> Any:
        return _within_this_run(given) if callable(given) and key not in (1, "iterable") else given

    positional = [handed(index, one) for index, one in enumerate(arguments)]
    return original(owner, *positional, **{key: handed(key, one) for key, one in options.items()})


def _put(original: _Work, queue: Queue[Any], item: Any, *arguments: Any, **options: Any) -> None:
    senders = _senders.get(queue) if _carries_work(queue) else None
    # What a thread puts where it also takes is something borrowed, such as a connection, and is no work.
    if senders is None or (queue in _this.takes_from and queue not in _this.works_for):
        original(queue, item, *arguments, **options)
        return
    sender = _Membership.here()
    with queue.mutex:
        senders.setdefault(id(item), deque()).append(sender)
    try:
        original(queue, item, *arguments, **options)
    except BaseException:
        _take_sender(queue, item, deque.pop)
        raise


def _get(original: _Work, queue: Queue[Any], *arguments: Any, **options: Any) -> Any:
    if not _carries_work(queue):
        return original(queue, *arguments, **options)
    if home := _this.started_in:
        _senders.setdefault(queue, {})
    item = original(queue, *arguments, **options)
    is_looping = queue in _this.takes_from
    _this.takes_from.add(queue)
    sender = _take_sender(queue, item, deque.popleft)
    # One sign alone may be the reply to a request, which must not take a thread out of its sandbox.
    if home and sender and is_looping + sender.is_run + (not home.goes_on) >= 2:
        _this.works_for.add(queue)
        # Within a pool's work or a runnable, the thread is in another context, which has its own run.
        with suppress(ValueError):
            _this.leave()
            _this.leave = sender.enter()
    return item


def _carries_work(queue: Queue[Any]) -> bool:
    """Connection pools are stacks."""
    return isinstance(queue, Hashable) and not isinstance(queue, LifoQueue)


def _take_sender(
    queue: Queue[Any], item: Any, take: Callable[[deque[_Membership]], _Membership]
) -> _Membership | None:
    if not (senders := _senders.get(queue)):
        return None
    with queue.mutex:
        if not (waiting := senders.get(id(item))):
            return None
        if len(waiting) == 1:
            del senders[id(item)]
        return take(waiting)


def _is_ours(handler: object) -> bool:
    return any(kind.__module__.startswith("mapl_flow.") for kind in type(handler).__mro__)


def _module_of(work: Any) -> str:
    while isinstance(work, partial):
        work = work.func
    return str(getattr(work, "__module__", ""))
