"""An event loop that holds requests until every run is waiting, and then sends them as one wave.

A wave is as large as it can be, and is sorted. Which rows share a batch changes floating-point
sums, so this is also what lets a seed fix a training's result.
"""

import asyncio
import selectors
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from mapl_flow.engine.work import Completion, Request

if TYPE_CHECKING:
    from mapl_flow.engine.worker import Engine

T = TypeVar("T")

# A run may wait for something other than the engine: a slow API, or a lock that a held run owns.
_PATIENCE_SECONDS = 5.0


@dataclass(frozen=True)
class _Held:
    run: int
    address: str
    engine: "Engine"
    request: Request
    future: asyncio.Future[Completion]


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

    def release_threads(self) -> None:
        """A thread cannot be cancelled. So cancel what it waits for, and refuse what it asks next."""
        with self._watching:
            self._released = True
        for future in list(self._watched):
            future.cancel()


class Dispatcher(asyncio.SelectorEventLoop, Watcher):
    """Apart from `watch`, its state is only touched on its own thread."""

    def __init__(self) -> None:
        super().__init__(_IdleSelector(self._on_idle))
        Watcher.__init__(self)
        self.live_runs = 0
        self._busy_threads = 0
        self._held: list[_Held] = []
        self._last_held = 0.0
        self._wave: asyncio.Task[None] | None = None

    async def sample(self, run: int, address: str, engine: "Engine", request: Request) -> Completion:
        future: asyncio.Future[Completion] = self.create_future()
        self._held.append(_Held(run, address, engine, request, future))
        self._last_held = time.monotonic()
        return await future

    def sample_from_thread(self, run: int, address: str, engine: "Engine", request: Request) -> Completion:
        async def while_blocked() -> Completion:
            self._busy_threads -= 1
            try:
                return await self.sample(run, address, engine, request)
            finally:
                self._busy_threads += 1

        return wait_for(lambda: asyncio.run_coroutine_threadsafe(while_blocked(), self), self)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        def finished(_: Any) -> None:
            self._busy_threads -= 1

        future = super().run_in_executor(executor, func, *args)
        self._busy_threads += 1
        future.add_done_callback(finished)
        return future

    def _on_idle(self) -> float | None:
        """Send the wave if it is complete. Returns how long the loop may sleep."""
        if not self._held or (self._wave and not self._wave.done()):
            return None
        complete = self._busy_threads <= 0 and len({held.run for held in self._held}) >= self.live_runs
        left = self._last_held + _PATIENCE_SECONDS - time.monotonic()
        if not complete and left > 0:
            return left
        wave, self._held = [held for held in self._held if not held.future.done()], []
        self._wave = self.create_task(self._send(sorted(wave, key=lambda held: (held.run, held.address))))
        return 0

    async def _send(self, wave: list[_Held]) -> None:
        by_engine: dict[Engine, list[_Held]] = defaultdict(list)
        for held in wave:
            by_engine[held.engine].append(held)
        for engine, own in by_engine.items():
            futures = map(asyncio.wrap_future, engine.submit([held.request for held in own]))
            for held, result in zip(own, await asyncio.gather(*futures, return_exceptions=True), strict=True):
                if held.future.done():
                    continue
                if isinstance(result, BaseException):
                    held.future.set_exception(result)
                else:
                    held.future.set_result(result)
        self._last_held = time.monotonic()


def wait_for(start: Callable[[], Future[T]], watcher: Watcher | None) -> T:
    """Block on some work. It is cancelled if the caller is interrupted, or if the watcher releases it."""
    future = watcher.watch(start) if watcher else start()
    try:
        return future.result()
    finally:
        future.cancel()


class _IdleSelector(selectors.DefaultSelector):
    """An event loop asks its selector to sleep exactly when it has nothing left to run."""

    def __init__(self, on_idle: Callable[[], float | None]) -> None:
        super().__init__()
        self._on_idle = on_idle

    def select(self, timeout: float | None = None) -> Any:
        if timeout != 0 and (longest := self._on_idle()) is not None:
            timeout = longest if timeout is None else min(timeout, longest)
        return super().select(timeout)
