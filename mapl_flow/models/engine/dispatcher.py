"""An event loop that takes turns with the engine, so that a seed fixes a job's result.

Which rows share a batch changes floating-point sums. So requests are held until every run is waiting, and
join the batch as one sorted wave. The engine then decodes until enough runs can go on, and waits for their
next requests. Only a run that keeps all the others waiting for seconds brings time into this.
"""

import asyncio
import math
import selectors
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from mapl_flow.core.grouping import grouped
from mapl_flow.core.process.own_code import is_users_module
from mapl_flow.core.process.threads import Watcher, all_stacks, settle, wait_for
from mapl_flow.models.engine.requests import Completion, Request

if TYPE_CHECKING:
    from mapl_flow.models.engine.decoding.capturing import Pause
    from mapl_flow.models.engine.decoding.draws import Row
    from mapl_flow.models.engine.worker import Engine

# A run may wait for something other than the engine: a slow API, or a lock that a held run owns.
_PATIENCE_SECONDS = 5.0
# The engine stops when this share of the runs has its answers. More stops would fill the batch better,
# but at each it waits for those runs' tools, teammates and rewards.
_SHARE_TO_GO_ON = 0.25


@dataclass(frozen=True)
class _Held:
    run: int
    address: str
    engine: "Engine"
    request: Request
    future: asyncio.Future[Completion]


class _Stream:
    """A job's requests to one engine."""

    def __init__(self, engine: "Engine", pause: "Pause") -> None:
        self._engine, self._sampler = engine, engine.new_sampler(pause)
        self.sent: list[tuple[_Held, Row]] = []
        self._most_runs = 0

    async def advance(self, wave: Sequence[_Held], share: float) -> None:
        new = self._engine.rows_for([held.request for held in wave])
        for held, row in zip(wave, new, strict=True):
            self.sent.append((held, row))
            held.future.add_done_callback(partial(_drop, row))
        by_run = grouped((held.run, row) for held, row in self.sent)
        self._most_runs = max(self._most_runs, len(by_run))
        enough = math.ceil(self._most_runs * share)

        def can_go_on() -> bool:
            return sum(all(row.done for row in rows) for rows in by_run.values()) >= enough

        try:
            await asyncio.wrap_future(self._engine.advance(self._sampler, new, can_go_on))
        except Exception as error:
            for _, row in self.sent:
                row.fail(error)

    def close(self) -> None:
        for _, row in self.sent:
            row.future.cancel()
        if self.sent and self._engine.paths.keeps_a_cache:
            # The batch gives its cache back once it has seen that its rows have ended.
            self._engine.advance(self._sampler, [], lambda: False)

    def answer(self) -> None:
        ended = [(held, row.future) for held, row in self.sent if row.done and not held.future.done()]
        for held, future in ended:
            if future.cancelled():
                held.future.cancel()
            elif error := future.exception():
                held.future.set_exception(error)
            else:
                held.future.set_result(future.result())
        self.sent = [(held, row) for held, row in self.sent if not (row.done and held.future.done())]


def _drop(row: "Row", _: object) -> None:
    row.future.cancel()


class Dispatcher(asyncio.SelectorEventLoop, Watcher):
    """Apart from `watch` and `_paused`, its state is only touched on its own thread."""

    def __init__(self) -> None:
        self._selecting = _IdleSelector(self._on_idle)
        super().__init__(self._selecting)
        Watcher.__init__(self)
        self.live_runs = 0
        self._busy_threads = 0
        # Off for a team that waits on APIs or tools, as each stop would then last as long as they do.
        self.stops_early = True
        self._held: list[_Held] = []
        self._streams: dict[Engine, _Stream] = {}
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

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
        self._streams.clear()
        super().close()

    @contextmanager
    def _paused(self, engine: "Engine") -> Iterator[bool]:
        """If the loop is asleep and its threads are idle, they stay so. The app's own may not."""
        is_asleep = self._selecting.awake.acquire(blocking=False)
        try:
            yield (
                is_asleep
                and self._busy_threads <= 0
                and (engine.paths.always_captures or not _apps_threads())
            )
        finally:
            if is_asleep:
                self._selecting.awake.release()

    def _on_idle(self) -> float | None:
        """Send the wave if it is complete. Returns how long the loop may sleep."""
        if self._wave and not self._wave.done():
            return None
        sent = (held for stream in self._streams.values() for held, _ in stream.sent)
        waiting = {held.run for held in (*self._held, *sent) if not held.future.done()}
        if not waiting:
            return None
        complete = self._busy_threads <= 0 and len(waiting) >= self.live_runs
        left = self._last_held + _PATIENCE_SECONDS - time.monotonic()
        if not complete and left > 0:
            return left
        wave, self._held = [held for held in self._held if not held.future.done()], []
        self._wave = self.create_task(self._send(sorted(wave, key=lambda held: (held.run, held.address))))
        return 0

    async def _send(self, wave: list[_Held]) -> None:
        for engine in dict.fromkeys(held.engine for held in wave if held.engine not in self._streams):
            self._streams[engine] = _Stream(engine, partial(self._paused, engine))
        for engine, stream in self._streams.items():
            if (own := [held for held in wave if held.engine is engine]) or stream.sent:
                await stream.advance(own, _SHARE_TO_GO_ON if self.stops_early else 1)
        for stream in self._streams.values():
            stream.answer()
        self._last_held = time.monotonic()


def _apps_threads() -> set[int]:
    """Those within the app's code or code that uses torch, but for ours and those that wait for a job."""
    found = set[int]()
    for ident, frames in all_stacks().items():
        modules = {str(frame.f_globals.get("__name__")) for frame in frames}
        is_a_nodes = any(frame.f_code is settle.__code__ for frame in frames)
        if is_a_nodes or modules & {__name__, "mapl_flow.jobs.loop"}:
            continue
        if any(map(is_users_module, modules)) or any("torch" in frame.f_globals for frame in frames):
            found.add(ident)
    return found - {one.ident for one in threading.enumerate() if one.name.startswith("mapl-flow-")}


class _IdleSelector(selectors.DefaultSelector):
    """An event loop asks its selector to sleep exactly when it has nothing left to run."""

    def __init__(self, on_idle: Callable[[], float | None]) -> None:
        super().__init__()
        self._on_idle = on_idle
        self.awake = threading.Lock()
        self.awake.acquire()

    def select(self, timeout: float | None = None) -> Any:
        if timeout != 0 and (longest := self._on_idle()) is not None:
            timeout = longest if timeout is None else min(timeout, longest)
        self.awake.release()
        try:
            return super().select(timeout)
        finally:
            self.awake.acquire()
