"""What the live runs of a job leave going when they end: threads, a pool's work, and runs that those make."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from mapl_flow.core.variables import holding

POLL_SECONDS = 0.02
# A thread that makes no run for so long may be a worker, which never ends.
_PATIENCE_SECONDS = 30
# LangChain does not tell of every end, such as that of a call whose task was cancelled.
LONGEST_RUN_SECONDS = 600


class Background:
    def __init__(self) -> None:
        # When each run in progress began, by its id.
        self.runs: dict[str, float] = {}
        self._work: WeakSet[threading.Thread | Future[Any]] = WeakSet()
        self._lock = threading.Lock()

    def add(self, work: threading.Thread | Future[Any]) -> None:
        with self._lock:
            self._work.add(work)

    @property
    def has_runs(self) -> bool:
        return any(time.monotonic() - began < LONGEST_RUN_SECONDS for began in self.runs.copy().values())

    @property
    def goes_on(self) -> bool:
        with self._lock:
            going = (not one.done() if isinstance(one, Future) else one.is_alive() for one in self._work)
            return any(going) or self.has_runs


active_background: ContextVar[Background | None] = ContextVar("mapl_flow_background", default=None)
# Set by a command whose every run is a replay, an evaluation's or a rollout.
does_no_live_work: ContextVar[bool] = ContextVar("mapl_flow_does_no_live_work", default=False)


@contextmanager
def awaiting_background() -> Iterator[None]:
    """For a command, whose process would end with the block. An app's own would have waited."""
    background = Background()
    with holding(active_background, background):
        yield
    since = time.monotonic()
    while background.goes_on and time.monotonic() - since < _PATIENCE_SECONDS:
        since = time.monotonic() if background.has_runs else since
        time.sleep(POLL_SECONDS)
