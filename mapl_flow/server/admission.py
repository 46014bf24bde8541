"""How much work the server takes on at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mapl_flow.server.metrics import Metrics
from mapl_flow.server.wire import ApiError
from mapl_flow.store import Store

# Well under the number at which the writer drops runs, so that a slow store loses none.
_MOST_UNWRITTEN = 2000


class Admission:
    def __init__(self, store: Store, most: int, metrics: Metrics) -> None:
        self._store, self._most = store, most
        self._tasks: set[asyncio.Task[Any]] = set()
        metrics.in_progress.set_function(lambda: len(self._tasks))

    @contextmanager
    def place(self) -> Iterator[None]:
        """For the current task."""
        if len(self._tasks) >= self._most:
            raise _full(f"{self._most} requests are in progress. Try again soon, or raise --max-requests.")
        if self._store.writer.waiting >= _MOST_UNWRITTEN:
            raise _full("The store is behind with its writing. Try again soon.")
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            yield
        finally:
            self._tasks.remove(task)

    async def emptied(self) -> None:
        if self._tasks:
            await asyncio.wait(set(self._tasks))


def _full(message: str) -> ApiError:
    return ApiError(429, message, "rate_limit_exceeded", headers={"Retry-After": "1"})
