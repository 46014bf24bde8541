"""Writing runs in batches, off the caller's thread."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait

from mapl_flow.errors import MaplFlowError, describe
from mapl_flow.records import Run
from mapl_flow.store.database import Database
from mapl_flow.store.run_rows import write_runs

logger = logging.getLogger(__name__)

_MOST_WAITING = 10_000
_BATCH = 200


class Writer:
    """Its thread lives only while runs are waiting."""

    def __init__(self, database: Database) -> None:
        self.lost = 0
        self._database = database
        self._lock = threading.RLock()
        self._waiting: deque[tuple[Run, Future[None]]] = deque()
        self._newest: Future[None] | None = None
        self._thread: threading.Thread | None = None

    def submit(self, run: Run) -> Future[None]:
        """Never blocks. The future ends when the run is committed, or with the reason that it is not."""
        future: Future[None] = Future()
        # A caller that gives up waiting must not cancel the write.
        future.set_running_or_notify_cancel()
        with self._lock:
            if len(self._waiting) >= _MOST_WAITING:
                future.set_exception(
                    MaplFlowError(f"{_MOST_WAITING} runs are already waiting for the store.")
                )
                return future
            self._waiting.append((run, future))
            self._newest = future
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._drain, name="mapl-flow-store", daemon=True)
                self._thread.start()
                atexit.register(self.flush)
        return future

    def offer(self, run: Run) -> None:
        """Submit for an app that must go on whatever happens to the store. A loss is logged and counted."""

        def report(future: Future[None]) -> None:
            if error := future.exception():
                with self._lock:
                    self.lost += 1
                logger.error("Run %s was not stored (%d lost so far). %s", run.id, self.lost, describe(error))

        self.submit(run).add_done_callback(report)

    def flush(self) -> None:
        """Wait for every run that was submitted before now."""
        if self._newest:
            wait([self._newest])

    def _drain(self) -> None:
        while True:
            with self._lock:
                batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]
                if not batch:
                    self._thread = None
                    atexit.unregister(self.flush)
                    return
            self._write(batch)

    def _write(self, batch: Sequence[tuple[Run, Future[None]]]) -> None:
        try:
            with self._database.transaction(write=True) as connection:
                write_runs(connection, [run for run, _ in batch])
        except Exception as error:
            # A run that cannot be turned into rows must not take the others with it.
            if len(batch) > 1 and not isinstance(error, MaplFlowError):
                for item in batch:
                    self._write([item])
                return
            for _, future in batch:
                future.set_exception(error)
        else:
            for _, future in batch:
                future.set_result(None)
