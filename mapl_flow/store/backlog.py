"""Moving what waits in the spool to the store, now or as soon as it is back."""

import errno
import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from mapl_flow.core.errors import describe
from mapl_flow.core.process.fork_safety import at_exit
from mapl_flow.store.database import Database, is_outage
from mapl_flow.store.spool import Spool
from mapl_flow.store.spool_entries import NewerFormatError, Spooled, add_spooled

logger = logging.getLogger(__name__)

# How long an app waits for its store before the spool is used.
PATIENCE = 5.0
_RETRY_SECONDS = 1.0
_BATCH = 200
# These say nothing of the file that could not be read.
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_shared: "WeakValueDictionary[tuple[object, ...], Backlog]" = WeakValueDictionary()


class Backlog:
    """`outage` says why the store is taken to be down, from the first failure until the spool has drained."""

    def __init__(self, database: Database, spool: Spool) -> None:
        self.outage: str | None = None
        self.lost = 0
        self.database, self.spool = database, spool
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._wanted = False
        self._unreadable: set[Path] = set()

    @staticmethod
    def of(database: Database, spool: Spool) -> "Backlog":
        """One for each store in a process, as an app may open its store anew for every request."""
        key = (os.getpid(), database.engine.url, spool.folder)
        backlog = _shared.setdefault(key, Backlog(database, spool))
        backlog.database = database
        return backlog

    def count_loss(self, what: str, reason: str) -> None:
        with self._lock:
            lost = self.lost = self.lost + 1
        logger.error("%s was not stored (%d lost so far). %s", what, lost, reason)

    def begin_outage(self, reason: str) -> None:
        with self._lock:
            was, self.outage = self.outage, reason
        if was is None:
            logger.warning("%s. Runs wait in %s until it is back.", reason.rstrip("."), self.spool.folder)

    def move(self) -> None:
        """Raises MaplFlowError if the store is still down."""
        if outage := self.outage:
            # Before a long spool is listed and read, or its lock is held through a hang.
            with self.database.transaction(write=True):
                pass
        paths = self._waiting()
        for start in range(0, len(paths), _BATCH):
            with self.spool.locked():
                self._move(paths[start : start + _BATCH])
        with self._lock:
            # Under steady traffic the spool is never empty, as runs go there for as long as this lasts.
            if not (outage and self.outage and len(paths) <= _BATCH):
                return
            self.outage = None
        if paths:
            logger.warning("The store %s is back, and the runs that waited are in it.", self.database.name)

    def move_leftovers(self) -> None:
        """Those of other processes, unless the spool is being moved already. A long one is slow to list."""
        if not self._thread and self._waiting():
            self.move_soon()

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
                    at_exit(self, Backlog._finish)

    def _waiting(self) -> list[Path]:
        self.spool.adopt()
        return [path for path in self.spool.waiting() if path not in self._unreadable]

    def _keep_trying(self) -> None:
        told = {self.outage}
        while True:
            with self._lock:
                if not self._wanted:
                    self._thread = None
                    return
                self._wanted = False
            try:
                while self.outage or self._waiting():
                    self.move()
            except Exception as error:
                # The database may be back, and something else be in the way.
                if (reason := describe(error)) not in told:
                    told.add(reason)
                    logger.warning("The spool %s cannot be emptied yet. %s", self.spool.folder, reason)
                time.sleep(_RETRY_SECONDS)
                self._wanted = True

    def _finish(self) -> None:
        if (thread := self._thread) and not self.outage:
            thread.join(PATIENCE)

    def _move(self, paths: Sequence[Path]) -> None:
        entries = {path: entry for path in paths if (entry := self._read(path))}
        if not (entries and self._add(entries)):
            return
        # A single one is tried again too, as it may have met the late commit of its own first write.
        for path, entry in entries.items():
            refusal = self._add({path: entry})
            if refusal and not self._follows_its_runs(path, entry):
                self._set_aside(path, f"The store would not take it ({type(refusal).__name__}).")

    def _add(self, entries: Mapping[Path, Spooled]) -> Exception | None:
        """All or none of them. Returns the store's refusal, and raises an outage."""
        try:
            with self.database.transaction(write=True) as connection:
                add_spooled(connection, list(entries.values()))
        except Exception as error:
            if is_outage(error):
                raise
            return error
        for path in entries:
            path.unlink(missing_ok=True)
        return None

    def _follows_its_runs(self, path: Path, entry: Spooled) -> bool:
        """A label waits for a run that cannot be read, or that is behind it as the clock was set back."""
        if entry.kind in ("run", "part"):
            return False
        for other in (other for run in entry.runs for other in self.spool.waiting(run) if other != path):
            if other not in self._unreadable and (found := self._read(other)):
                if found.kind in ("run", "part"):
                    self._add({other: found})
            elif other in self._unreadable:
                self._unreadable.add(path)
                return True
        return not self._add({path: entry})

    def _read(self, path: Path) -> Spooled | None:
        try:
            return Spooled.decoded(path.read_bytes())
        except FileNotFoundError:
            pass
        except ValueError as error:
            self._set_aside(path, str(error))
        except (NewerFormatError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _PASSING:
                raise
            self._unreadable.add(path)
            reason = describe(error) if isinstance(error, OSError) else "A newer mapl-flow wrote it."
            logger.warning("%s is left in the spool. %s", path, reason)
        return None

    def _set_aside(self, path: Path, reason: str) -> None:
        kept = path.replace(path.with_suffix(".refused"))
        self.count_loss(f"The spool's entry {kept}", reason)
