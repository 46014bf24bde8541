"""Writing runs in batches, off the caller's thread."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from mapl_flow.errors import MaplFlowError, describe
from mapl_flow.prefixes import Prefixes
from mapl_flow.records import Run
from mapl_flow.redaction import Cleaner, Redact
from mapl_flow.store.database import Database
from mapl_flow.store.joining import join_run
from mapl_flow.store.lists import Link, ListWriter
from mapl_flow.store.run_rows import write_runs

logger = logging.getLogger(__name__)

_MOST_WAITING = 10_000
_BATCH = 200


@dataclass(frozen=True)
class _Waiting:
    run: Run
    # Whether anyone will look at `future`. If not, a loss has to be logged.
    watched: bool
    redact: Redact | None
    joins: bool = False
    future: Future[None] = field(default_factory=Future)


class Writer:
    """Its thread lives only while runs are waiting. Handing it a run never blocks."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.RLock()
        self._waiting: deque[_Waiting] = deque()
        self._batch: list[_Waiting] = []
        self._newest: Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._lost = 0
        self._cleaned: Prefixes[Any] = Prefixes()
        self._linked: Prefixes[Link] = Prefixes()

    def submit(self, run: Run, redact: Redact | None = None) -> Future[None]:
        """The future ends when the run is committed, or with the reason that it is not."""
        return self._enqueue(_Waiting(run, watched=True, redact=redact))

    def offer(self, run: Run, redact: Redact | None = None) -> None:
        """For an app that must go on whatever happens to the store. A loss is logged and counted."""
        self._enqueue(_Waiting(run, watched=False, redact=redact))

    def join(self, part: Run) -> None:
        """As `offer`, but its calls are added to those of any run with its id."""
        self._enqueue(_Waiting(part, watched=False, redact=None, joins=True))

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def lost(self) -> int:
        return self._lost

    def flush(self) -> None:
        """Wait for every run that was handed over before now."""
        if self._newest:
            wait([self._newest])

    def unwritten(self) -> list[Run]:
        """The runs that are not committed yet, oldest first."""
        with self._lock:
            return [item.run for item in (*self._batch, *self._waiting)]

    def _enqueue(self, item: _Waiting) -> Future[None]:
        # A caller that gives up waiting must not cancel the write.
        item.future.set_running_or_notify_cancel()
        with self._lock:
            if len(self._waiting) >= _MOST_WAITING:
                self._fail(item, MaplFlowError(f"{_MOST_WAITING} runs are already waiting for the store."))
                return item.future
            self._waiting.append(item)
            self._newest = item.future
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._drain, name="mapl-flow-store", daemon=True)
                self._thread.start()
                atexit.register(self.flush)
        return item.future

    def _drain(self) -> None:
        while True:
            with self._lock:
                batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]
                self._batch = batch
                if not batch:
                    self._thread = None
                    atexit.unregister(self.flush)
                    return
            self._write(batch)

    def _write(self, batch: Sequence[_Waiting]) -> None:
        try:
            cleaners = {redact: Cleaner(redact, self._cleaned) for redact in {item.redact for item in batch}}
            runs = [(cleaners[item.redact].run(item.run), item.joins) for item in batch]
            with self._database.transaction(write=True) as connection:
                if whole := [run for run, joins in runs if not joins]:
                    write_runs(connection, whole, ListWriter(self._linked))
                for part in (run for run, joins in runs if joins):
                    join_run(connection, part, ListWriter(self._linked))
        except Exception as error:
            for item in batch:
                # A run that cannot be redacted or turned into rows must not take the others with it.
                if len(batch) > 1 and type(error) is not MaplFlowError:
                    self._write([item])
                else:
                    self._fail(item, error)
        else:
            for item in batch:
                item.future.set_result(None)

    def _fail(self, item: _Waiting, error: Exception) -> None:
        if not item.watched:
            with self._lock:
                self._lost += 1
            logger.error(
                "Run %s was not stored (%d lost so far). %s", item.run.id, self._lost, describe(error)
            )
        item.future.set_exception(error)
