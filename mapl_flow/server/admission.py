"""How much work the server takes on at once, and that it takes none which it could not keep."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mapl_flow.core.records import Run
from mapl_flow.server.metrics import Metrics
from mapl_flow.server.wire import ApiError
from mapl_flow.store import Store


class Admission:
    def __init__(self, store: Store, most: int, metrics: Metrics) -> None:
        self._store, self._most = store, most
        self._tasks: set[asyncio.Task[Any]] = set()
        metrics.in_progress.set_function(lambda: len(self._tasks))

    @contextmanager
    def place(self) -> Iterator[None]:
        """For the current task."""
        if len(self._tasks) >= self._most:
            message = f"{self._most} requests are in progress. Try again soon, or raise --max-requests."
            raise ApiError(429, message, "rate_limit_exceeded", headers={"Retry-After": "1"})
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            yield
        finally:
            self._tasks.remove(task)

    def expect(self, run: Run) -> bool:
        """Whether the run will now outlive the process, so that its id may be given out before it ends."""
        if self._store.writer.at_risk:
            raise cannot_keep()
        return self._store.writer.expect(run)

    async def emptied(self) -> None:
        if self._tasks:
            await asyncio.wait(set(self._tasks))


def cannot_keep() -> ApiError:
    message = "Runs cannot be written to disk. The server's log has the cause."
    return ApiError(503, message, "store_unavailable", headers={"Retry-After": "5"})
