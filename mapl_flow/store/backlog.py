"""Moving what waits in the spool to the store, now or as soon as it is back."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from mapl_flow.errors import MaplFlowError, describe
from mapl_flow.store.database import Database, is_outage
from mapl_flow.store.spool import Spool
from mapl_flow.store.spool_entries import NewerFormatError, Spooled, add_spooled

logger = logging.getLogger(__name__)

# How long an app waits for its store before the spool is used.
PATIENCE = 5.0
_RETRY_SECONDS = 1.0
_BATCH = 200
_shared: "WeakValueDictionary[tuple[object, ...], Backlog]" = WeakValueDictionary()


class Backlog:
    """`outage` says why the store is taken to be down, from the first failure until the spool is empty."""

    def __init__(self, database: Database, spool: Spool) -> None:
        self.outage: str | None = None
        self.lost = 0
        self._database, self._spool = database, spool
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._wanted = False
        self._unreadable: set[Path] = set()

    @staticmethod
    def of(database: Database, spool: Spool) -> "Backlog":
        """One for each store in a process, as an app may open its store anew for every request."""
        key = (os.getpid(), database.engine.url, spool.folder)
        backlog = _shared.setdefault(key, Backlog(database, spool))
        backlog._database = database
        return backlog

    def count_loss(self, what: str, reason: str) -> None:
        with self._lock:
            lost = self.lost = self.lost + 1
        logger.error("%s was not stored (%d lost so far). %s", what, lost, reason)

    def begin_outage(self, reason: str) -> None:
        with self._lock:
            was, self.outage = self.outage, reason
        if was is None:
            logger.warning("%s. Runs wait in %s until it is back.", reason.rstrip("."), self._spool.folder)

    def is_empty(self) -> bool:
        return not self._waiting()

    def move(self) -> None:
        """Raises MaplFlowError if the store is still down."""
        if self.outage:
            # Before a long spool is listed and read, or its lock is held through a hang.
            with self._database.transaction(write=True):
                pass
        paths = self._waiting()
        for start in range(0, len(paths), _BATCH):
            with self._spool.locked():
                self._move(paths[start : start + _BATCH])
        with self._lock:
            if not (self.outage and self.is_empty()):
                return
            self.outage = None
        if paths:
            logger.warning("The store %s is back, and the runs that waited are in it.", self._database.name)

    def move_soon(self) -> None:
        """In a thread that keeps trying."""
        with self._lock:
            self._wanted = True
            if not self._thread:
                thread = threading.Thread(target=self._keep_trying, name="mapl-flow-spool", daemon=True)
                # Python 3.12 starts no thread while it exits.
                with suppress(RuntimeError):
                    thread.start()
                    self._thread = thread
                    atexit.register(self._finish)

    def _waiting(self) -> list[Path]:
        self._spool.adopt()
        return [path for path in self._spool.waiting() if path not in self._unreadable]

    def _keep_trying(self) -> None:
        while True:
            with self._lock:
                if not self._wanted:
                    self._thread = None
                    atexit.unregister(self._finish)
                    return
                self._wanted = False
            try:
                while self.outage or not self.is_empty():
                    self.move()
            except (MaplFlowError, OSError):
                time.sleep(_RETRY_SECONDS)
                self._wanted = True

    def _finish(self) -> None:
        if (thread := self._thread) and not self.outage:
            thread.join(PATIENCE)

    def _move(self, paths: Sequence[Path]) -> None:
        entries = {path: entry for path in paths if (entry := self._read(path))}
        if not entries:
            return
        try:
            with self._database.transaction(write=True) as connection:
                add_spooled(connection, list(entries.values()))
        except Exception as error:
            if is_outage(error):
                raise
            for path in entries:
                if len(entries) > 1:
                    self._move([path])
                else:
                    self._set_aside(path, f"The store would not take it ({type(error).__name__}).")
        else:
            for path in entries:
                path.unlink(missing_ok=True)

    def _read(self, path: Path) -> Spooled | None:
        try:
            return Spooled.decoded(path.read_bytes())
        except FileNotFoundError:
            pass
        except ValueError as error:
            self._set_aside(path, str(error))
        except (NewerFormatError, OSError) as error:
            self._unreadable.add(path)
            reason = describe(error) if isinstance(error, OSError) else "A newer mapl-flow wrote it."
            logger.warning("%s is left in the spool. %s", path, reason)
        return None

    def _set_aside(self, path: Path, reason: str) -> None:
        kept = path.replace(path.with_suffix(".refused"))
        self.count_loss(f"The spool's entry {kept}", reason)
