"""Threads and event loops that never keep the process from exiting."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from itertools import islice
from traceback import walk_stack
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakSet

from mapl_flow.core.variables import carrying

T = TypeVar("T")

_lock = threading.Lock()
_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}


def run_on_loop(name: str, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Run on the long-lived loop of this name. An async client stays tied to the loop that first used it."""
    # A forked process has none of its parent's threads.
    key = (os.getpid(), name)
    with _lock:
        if key not in _loops:
            _loops[key] = asyncio.new_event_loop()
            threading.Thread(target=_loops[key].run_forever, name=f"mapl-flow-{name}", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(coroutine, _loops[key])


def all_stacks() -> dict[int, list[FrameType]]:
    """By a thread's id: its frames, the innermost first."""
    return {ident: [one for one, _ in walk_stack(top)] for ident, top in sys._current_frames().items()}  # noqa: SLF001


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Give a future the result or error of some work, unless it was cancelled first."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


class DaemonThreads(ThreadPoolExecutor):
    """A new thread for each job.

    Python's own pool has 6 threads on 2 cores, which would cap the batch of a graph with sync nodes.
    And it waits for them at exit, so a slow node or reward would outlast Ctrl-C.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        threading.Thread(target=settle, args=(future, lambda: fn(*args, **kwargs)), daemon=True).start()
        return future


def as_each_ends(work: Iterable[Callable[[], T]], at_once: int) -> Iterator[tuple[int, T]]:
    """Each result with its index. Only the caller's thread starts work, so Ctrl-C starts no more.

    After an error, the work that has started is waited for and given, as it may have been paid for.
    """
    threads, waiting = DaemonThreads(), enumerate(work)
    running: dict[Future[T], int] = {}
    error: BaseException | None = None
    while True:
        running |= {
            threads.submit(carrying(one)): i
            for i, one in islice(waiting, 0 if error else at_once - len(running))
        }
        if not running:
            break
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            index = running.pop(future)
            if failure := future.exception():
                error = error or failure
            else:
                yield index, future.result()
    if error:
        raise error


class Watcher:
    """Knows what the threads of a job's or a request's nodes are waiting for."""

    def __init__(self) -> None:
        self._watching = threading.Lock()
        self._watched: WeakSet[Future[Any]] = WeakSet()
        self._released = False

    def watch(self, start: Callable[[], Future[T]]) -> Future[T]:
        """Start work that a node's thread will wait for, unless the threads have been released."""
        with self._watching:
            if self._released:
                raise CancelledError
            future = start()
            self._watched.add(future)
        return future

    async def let_threads_finish(self) -> None:
        """Wait for the work that they have started, however it ends."""
        with self._watching:
            watched = list(self._watched)
        await asyncio.gather(*map(asyncio.wrap_future, watched), return_exceptions=True)

    def release_threads(self) -> None:
        """A thread cannot be cancelled. So cancel what it waits for, and refuse what it asks next."""
        with self._watching:
            self._released = True
        for future in list(self._watched):
            future.cancel()


def wait_for(start: Callable[[], Future[T]], watcher: Watcher | None) -> T:
    """Block on some work. It is cancelled if the caller is interrupted, or if the watcher releases it."""
    future = watcher.watch(start) if watcher else start()
    try:
        return future.result()
    finally:
        future.cancel()
