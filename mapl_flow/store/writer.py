"""The one way in for runs and feedback: the caller writes a file in the spool, and a thread moves it on."""

import errno
import logging
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from mapl_flow.core.errors import InputError, MaplFlowError, describe
from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.process.fork_safety import around_forks, at_exit
from mapl_flow.core.records import Run, changed
from mapl_flow.core.redaction import Cleaner, Redact
from mapl_flow.store.arrivals import add_entries, drop_labels_of
from mapl_flow.store.database import Database, DeadlockError, is_outage
from mapl_flow.store.lists import Link
from mapl_flow.store.patience import PATIENCE, patience, patience_or
from mapl_flow.store.sealing import hidden_id
from mapl_flow.store.spool import Spool, read_entries
from mapl_flow.store.spool_entries import Kind, NewerFormatError, Spooled

logger = logging.getLogger(__name__)

_MOST_IN_MEMORY = 10_000
_MOST_LEFT_OUT = 50_000
_BATCH = 200
# A commit costs as much as several runs do, so runs that nobody waits for are gathered for this long.
_GATHER_SECONDS = 0.05
_RETRY_SECONDS = 1.0
# A younger entry of another process is likely being moved by that one.
_LEFT_SECONDS = 2.0
_GLANCE_SECONDS = 0.25
_JOB_PATIENCE, _READ_PATIENCE = 120.0, PATIENCE
# These say nothing of the file that could not be read.
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_shared: "WeakValueDictionary[tuple[object, ...], Writer]" = WeakValueDictionary()


@dataclass
class _Own:
    """An entry that this process has handed over. It saves reading the file again."""

    entry: Spooled
    # A job is told of a failure and stops. An app goes on.
    is_watched: bool
    has_file: bool = False
    # It ends with the commit, or when the database has failed to take it.
    tried: Future[None] = field(default_factory=Future)


class Writer:
    """`outage` says why the database takes no writes. Its thread lives only while entries wait."""

    def __init__(self, database: Database, folder: Path) -> None:
        self.database, self._folder, self.was_reached = database, folder, False
        self._begin()
        around_forks(self, in_child=Writer._begin)

    @staticmethod
    def of(database: Database, folder: Path) -> "Writer":
        """One for each store in a process, as an app may open its store anew for every request."""
        # As text, since a URL cannot be hashed while Python shuts down.
        url = database.engine.url.render_as_string(hide_password=False)
        key = (url, str(folder), os.environ.get("MAPL_FLOW_SPOOL_MB"))
        writer = _shared.setdefault(key, Writer(database, folder))
        writer.was_reached |= writer.database.was_reached
        writer.database = database
        return writer

    def _begin(self) -> None:
        """A forked process leaves what was waiting to its parent."""
        self.spool = Spool(self._folder)
        self.outage: str | None = None
        self.lost = 0
        self.left_out: OrderedDict[str, None] = OrderedDict()
        self._lock, self._cleaning, self._hurry = threading.RLock(), threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._own: dict[Path, _Own] = {}
        self._notes: dict[str, str] = {}
        self._left: deque[Path] = deque()
        self._look_at = 0.0
        self._unreadable: set[Path] = set()
        self._spool_fault: str | None = None
        self._cleaned: Prefixes[Any] = Prefixes()
        self._linked: Prefixes[Link] = Prefixes()

    def offer(self, run: Run, redact: Redact | None = None) -> bool:
        """For an app. Returns whether the run will now outlast the process. A loss is logged and counted."""
        return self._offer("run", run, redact)

    def join(self, part: Run, redact: Redact | None = None) -> bool:
        """As `offer`, but its calls are added to those of any run with its id."""
        return self._offer("part", part, redact)

    def submit(self, run: Run, redact: Redact | None = None) -> Future[None]:
        """For a job. The future ends when the run is committed, or with the reason that it is not."""
        try:
            return self._take(self._entry("run", run, redact), is_watched=True).tried
        except Exception as error:
            failed: Future[None] = Future()
            failed.set_exception(error)
            return failed
        finally:
            self.forget(run.id)

    def give(self, label: Spooled) -> None:
        """Returns once it is committed, or else synced in the spool. Otherwise raises MaplFlowError."""
        own = self._take(label)
        self._wait_for(own)
        if own.tried.done() and (error := own.tried.exception()):
            raise error
        if not own.has_file and (risk := self.at_risk):
            with self._lock:
                self._own = {path: other for path, other in self._own.items() if other is not own}
            raise MaplFlowError(risk)

    def expect(self, run: Run, redact: Redact | None = None) -> bool:
        """A run has started. If the process ends before it is handed over, it is stored as abandoned."""
        # Whatever is wrong will be reported when the run ends.
        with suppress(Exception):
            if run.id not in self._notes:
                left = changed(run, status="abandoned", error="Its process ended before it did.")
                self._notes[run.id] = Context().run(self.spool.note, self._entry("run", left, redact))
            return True
        return False

    def forget(self, run_id: str) -> None:
        """An expected run will not be handed over."""
        if note := self._notes.pop(run_id, None):
            Context().run(self.spool.remove_note, note)

    def leave_out(self, run: Run) -> None:
        """It is not sampled. Feedback that any process holds for it goes with this one's next commit."""
        with self._lock:
            self.left_out.update(dict.fromkeys(map(hidden_id, run.app_run_ids)))
            while len(self.left_out) > _MOST_LEFT_OUT:
                self.left_out.popitem(last=False)

    @property
    def waiting(self) -> int:
        return len(self._own)

    @property
    def at_risk(self) -> str | None:
        """Why runs are only in memory, if neither the database nor the spool takes them."""
        outage, fault = self.outage, self._spool_fault
        if outage and fault and not all(own.has_file for own in self._own.copy().values()):
            return f"{outage.rstrip('.')}. {fault}"
        return None

    def find(self, name: str) -> dict[Path, Spooled]:
        """The notes and entries of any process that may be of this id or thread, oldest first."""
        own = {path: one.entry for path, one in self._own.copy().items() if not one.has_file}
        files = {path: entry for path, entry in read_entries(self.spool.named(name)) if entry}
        return dict(sorted((own | files).items(), key=lambda found: found[0].name))

    def waiting_runs(self, run_id: str) -> list[Run]:
        """A run's forms and parts that are on their way to the database. Look there only afterwards."""
        records = (entry.record for entry in self.find(run_id).values())
        return [run for run in records if isinstance(run, Run) and run.id == run_id]

    def secure(self) -> None:
        """Wait until all that was handed over is committed, or else synced in the spool."""
        self._wait_for(*self._own.copy().values())

    def flush(self, paths: Sequence[Path] | None = None) -> None:
        """Before a read: commit what any process has handed over, or only these entries."""
        if paths is None:
            self.secure()
            self.spool.adopt()
            paths = sorted({*self.spool.waiting(), *self._own.copy()})
        # If the store is down, the read will say so. If it only takes no writes, the read must not wait long.
        seconds = patience_or(_READ_PATIENCE) if self.outage else None
        with suppress(MaplFlowError, OSError), patience(seconds):
            for start in range(0, len(paths), _BATCH):
                self._move(paths[start : start + _BATCH])

    def close(self) -> None:
        self.secure()
        self.spool.leave()

    def begin_outage(self, reason: str) -> None:
        with self._lock:
            was, self.outage = self.outage, reason
        if was != reason:
            logger.warning("%s. Runs wait in %s until it is back.", reason.rstrip("."), self.spool.folder)
        self.wake()

    def wake(self) -> bool:
        """It also moves what other processes have left. False if no thread can be had, as during exit."""
        with self._lock:
            at_exit(self, Writer.close)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._work, name="mapl-flow-store", daemon=True)
                try:
                    Context().run(self._thread.start)
                except RuntimeError:
                    self._thread = None
            return bool(self._thread)

    def _entry(self, kind: Kind, run: Run, redact: Redact | None) -> Spooled:
        # In a context of its own, or what `redact` and the spool do would be taken for the run's work.
        with self._cleaning:
            return Spooled(kind, run.id, Context().run(Cleaner(redact, self._cleaned).run, run))

    def _offer(self, kind: Kind, run: Run, redact: Redact | None) -> bool:
        try:
            own = self._take(self._entry(kind, run, redact))
        except Exception as error:
            self._count_loss(f"Run {run.id}", describe(error))
            return False
        finally:
            self.forget(run.id)
        if own.has_file:
            return True
        if not self.outage:
            self._hurry.set()
            wait([own.tried], PATIENCE)
        return own.tried.done() and not (self.outage or own.tried.exception())

    def _take(self, entry: Spooled, *, is_watched: bool = False) -> _Own:
        own, path = _Own(entry, is_watched), self.spool.path_for(entry)
        # A caller that gives up waiting must not cancel the write.
        own.tried.set_running_or_notify_cancel()
        if not self._write(path, own) and len(self._own) >= _MOST_IN_MEMORY:
            raise MaplFlowError(f"{_MOST_IN_MEMORY} runs already wait in memory. {self._spool_fault}")
        with self._lock:
            self._own[path] = own
            has_thread = self.wake()
        if not has_thread:
            Context().run(self._try, [path])
        elif is_watched:
            self._hurry.set()
        return own

    def _write(self, path: Path, own: _Own) -> bool:
        note = self._notes.get(own.entry.run) if isinstance(own.entry.record, Run) else None
        try:
            Context().run(self.spool.add, own.entry, path, note)
            if note:
                self._notes.pop(own.entry.run, None)
            own.has_file, self._spool_fault = True, None
        except OSError as error:
            fault = f"The spool {self.spool.folder} could not be written: {error.strerror or error}."
            if fault != self._spool_fault:
                self._spool_fault = fault
                logger.warning("%s Until it can be, each run waits for the database.", fault)
        return own.has_file

    def _wait_for(self, *own: _Own) -> None:
        if not own:
            return
        while not self.outage or any(one.is_watched and not one.tried.done() for one in own):
            self._hurry.set()
            if not wait([one.tried for one in own], _GLANCE_SECONDS).not_done:
                return
            if not self.wake():
                self._try(list(self._own))
            if self.database.is_being_rewritten and all(one.has_file for one in own):
                break
        self.spool.sync(self._own.copy())

    def _work(self) -> None:
        while True:
            self._hurry.wait(_RETRY_SECONDS if self.outage else _GATHER_SECONDS)
            self._hurry.clear()
            self.spool.measure()
            has_others = self._look_around()
            with self._lock:
                paths = list(islice(self._own, _BATCH))
                if not (paths or has_others or self.outage):
                    self._thread = None
                    return
            # In turns, or every worker would add the same entries after an outage.
            turn, left = self.spool.turn() if self._left else None, list[Path]()
            with suppress(OSError):
                left = list(islice(self._left, _BATCH)) if turn and turn.acquire() else []
            # With nothing to write, an empty transaction shows whether an outage is over.
            moved = (paths or left or (self.outage and not has_others)) and self._try(sorted({*left, *paths}))
            if turn:
                turn.release()
            # A short list is made anew, so that runs keep their order after an outage.
            if len(self._left) <= _BATCH:
                self._left.clear()
            elif moved:
                for _ in left:
                    self._left.popleft()
            if moved and _BATCH in (len(paths), len(left)):
                self._hurry.set()

    def _look_around(self) -> bool:
        """Whether the spool may hold entries that are not in memory. A long one is slow to list."""
        is_due = self.outage or time.monotonic() >= self._look_at
        if self._left or (self._own and not is_due):
            return True
        if is_due:
            self._look_at = time.monotonic() + _RETRY_SECONDS
            self.spool.adopt()
        others = [
            path for path in self.spool.waiting() if not (path in self._own or path in self._unreadable)
        ]
        # With both ends, as the clock may have been set back.
        young = [f"{int((time.time() + side * _LEFT_SECONDS) * 1e9):020}" for side in (-1, 1)]
        self._left = deque(path for path in others if self.outage or not young[0] < path.name < young[1])
        return bool(others)

    def _try(self, paths: Sequence[Path]) -> bool:
        own = self._own.copy()
        try:
            with patience(_JOB_PATIENCE if any(one.is_watched for one in own.values()) else PATIENCE):
                self._move(paths, even_none=not paths)
            return True
        except Exception as error:
            self._put_off(own, error)
            return False

    def _put_off(self, tried: dict[Path, _Own], error: Exception) -> None:
        """A job stops. What it has paid for is kept, unless it was never pointed at a store."""
        if isinstance(error, InputError) or not (self.was_reached or self.database.was_reached):
            for path in (path for path, own in tried.items() if own.is_watched):
                self._settle(path, error)
            if tried and all(own.is_watched for own in tried.values()):
                return
        tried = {path: own for path, own in tried.items() if path in self._own}
        kept = [path for path, own in tried.items() if own.has_file or self._write(path, own)]
        self.spool.sync(kept)
        self.begin_outage(str(error) if isinstance(error, MaplFlowError) else describe(error))
        with self._lock:
            for path, own in tried.items():
                if own.has_file:
                    self._own.pop(path, None)
                if not own.tried.done():
                    own.tried.set_exception(error) if own.is_watched else own.tried.set_result(None)
                own.is_watched = False

    def _move(self, paths: Sequence[Path], *, even_none: bool = False) -> None:
        """Raises an outage. An entry that the database refuses does not take the others with it."""
        entries = {path: entry for path in paths if (entry := self._read(path))}
        if not (entries or even_none):
            return
        refusal = self._commit(list(entries.values()))
        # Another process may have been committing the same run.
        if refusal and (refusal := self._commit(list(entries.values()))) and len(entries) > 1:
            for path in entries:
                self._move([path])
            return
        with self._lock:
            was, self.outage = self.outage, None
        for path in entries:
            self._settle(path, refusal)
        if was:
            logger.warning("The store %s is back.", self.database.name)

    def _commit(self, entries: Sequence[Spooled]) -> Exception | None:
        try:
            with self.database.transaction(write=True) as connection:
                add_entries(connection, entries, self._linked)
                if self.left_out:
                    drop_labels_of(connection, self.left_out)
        except DeadlockError:
            return self._commit(entries)
        except Exception as error:
            if is_outage(error) or isinstance(error, MemoryError):
                raise
            return error
        return None

    def _read(self, path: Path) -> Spooled | None:
        if own := self._own.get(path):
            return own.entry
        try:
            return None if path in self._unreadable else Spooled.decoded(path.read_bytes())
        except FileNotFoundError:
            pass
        except ValueError as error:
            self._settle(path, MaplFlowError(str(error)))
        except (NewerFormatError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _PASSING:
                raise
            self._unreadable.add(path)
            reason = describe(error) if isinstance(error, OSError) else "A newer mapl-flow wrote it."
            logger.warning("%s is left in the spool. %s", path, reason)
        return None

    def _settle(self, path: Path, error: Exception | None) -> None:
        own = self._own.get(path)
        is_lost = error and not (own and own.is_watched)
        try:
            path.replace(path.with_suffix(".refused")) if is_lost else path.unlink()
        except OSError:
            # Another has moved it, or it is not ours to remove.
            self._unreadable.update([path] if os.path.lexists(path) else [])
            is_lost = is_lost and bool(own)
        if error and is_lost:
            # Another error's own words may quote the run.
            reason = str(error) if isinstance(error, MaplFlowError) else type(error).__name__
            self._count_loss(f"The spool's entry {path.with_suffix('.refused')}", reason)
        with self._lock:
            if (own := self._own.pop(path, None)) and not own.tried.done():
                own.tried.set_exception(error) if error else own.tried.set_result(None)

    def _count_loss(self, what: str, reason: str) -> None:
        with self._lock:
            lost = self.lost = self.lost + 1
        logger.error("%s was not stored (%d lost so far). %s", what, lost, reason)
