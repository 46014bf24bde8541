"""Writing runs in batches, off the caller's thread, to the store or else to its spool."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import ref

from sqlalchemy import Connection

from mapl_flow.core.errors import InputError, MaplFlowError, describe
from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.process.fork_safety import around_forks, at_exit
from mapl_flow.core.records import Run
from mapl_flow.core.redaction import Cleaner, Redact
from mapl_flow.store import backlog
from mapl_flow.store.database import Database, is_outage
from mapl_flow.store.in_flight import NOTE_SECONDS, InFlight
from mapl_flow.store.joining import join_run
from mapl_flow.store.lists import Link, ListWriter
from mapl_flow.store.run_rows import write_runs
from mapl_flow.store.spool import Spool
from mapl_flow.store.spool_entries import Spooled

_MOST_WAITING = 10_000
_BATCH = 200
# A job waits longer than an app, and longer than SQLite does for a busy file.
_JOB_PATIENCE = 120.0
# An app may record through one `Store` and give feedback through another.
_writers: "set[ref[Writer]]" = set()


@dataclass
class _Waiting:
    run: Run
    # Whether anyone will look at `future`. If not, a loss has to be logged.
    watched: bool
    redact: Redact | None
    joins: bool = False
    has_ended: bool = True
    future: Future[None] = field(default_factory=Future)
    error: Exception | None = None


class Writer:
    """Its thread lives only while runs are going or waiting. Handing it a run never blocks."""

    def __init__(self, database: Database, spool: Path) -> None:
        self.database, self._folder = database, spool
        self._begin()
        _writers.add(ref(self, _writers.discard))
        around_forks(self, in_child=Writer._begin)

    def _begin(self) -> None:
        """A forked process leaves what was waiting to its parent."""
        self.backlog = backlog.Backlog.of(self.database, Spool(self._folder))
        self.spool = self.backlog.spool
        self._in_flight = InFlight(self.spool)
        self._lock = threading.Condition()
        self._waiting: deque[_Waiting] = deque()
        self._batch: list[_Waiting] = []
        self._newest: Future[None] | None = None
        self._thread: threading.Thread | None = None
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

    def expect(self, run: Run, redact: Redact | None = None) -> None:
        """A run has started. If the process ends before it is handed over, it is stored as abandoned."""
        with self._lock:
            self._in_flight.add(run, redact)
            self._start()

    def forget(self, run_id: str) -> None:
        """An expected run will not be handed over."""
        self._in_flight.drop(run_id)

    def peers(self) -> "list[Writer]":
        """This process's writers to the same store, itself among them."""
        alive = (one() for one in _writers.copy())
        return [writer for writer in alive if writer and writer.database.name == self.database.name]

    def write_early(self, run_id: str) -> None:
        """If that run is going, hand it over as it began, to bear feedback. Its end replaces it."""
        with self._lock:
            for run, redact in self._in_flight.named(run_id):
                begun = replace(run, status="abandoned", error="It had not ended when it was given feedback.")
                self._enqueue(_Waiting(begun, watched=False, redact=redact, has_ended=False))

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def lost(self) -> int:
        return self.backlog.lost

    def secure(self) -> None:
        """Wait until every run that was handed over is in the store or the spool, or is counted as lost."""
        if self._newest:
            wait([self._newest])

    def flush(self) -> None:
        """Before a read: `secure`, and then move what any process has spooled to the store."""
        self.secure()
        # If the store is down, the read will say so.
        with suppress(MaplFlowError, OSError):
            self.backlog.move()

    def unwritten(self) -> list[Run]:
        """The runs that are only in memory, oldest first."""
        with self._lock:
            return [item.run for item in (*self._batch, *self._waiting)]

    def spill(self, entry: Spooled) -> None:
        """Add to the spool, or raise MaplFlowError."""
        try:
            self.spool.add(entry)
        except OSError as error:
            outage = (self.backlog.outage or "The store is down").rstrip(".")
            raise MaplFlowError(
                f"{outage}. The spool {self.spool.folder} could not be written: {error.strerror or error}."
            ) from None
        finally:
            self.backlog.move_soon()

    def _enqueue(self, item: _Waiting) -> Future[None]:
        # A caller that gives up waiting must not cancel the write.
        item.future.set_running_or_notify_cancel()
        with self._lock:
            if item.has_ended:
                self._in_flight.drop(item.run.id)
            if len(self._waiting) < _MOST_WAITING:
                self._waiting.append(item)
                self._newest = item.future
                if not self._start():
                    self._write_next()
                self._lock.notify()
                return item.future
        item.error = MaplFlowError(f"{_MOST_WAITING} runs are already waiting for the store.")
        self._settle(item)
        return item.future

    def _start(self) -> bool:
        """False if no thread can be had, as at the system's limit or while Python 3.12 exits."""
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._work, name="mapl-flow-store", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:
                return False
            at_exit(self, Writer.secure)
        return True

    def _work(self) -> None:
        self.backlog.move_leftovers()
        while True:
            with self._lock:
                if not (self._waiting or self._in_flight):
                    self._thread = None
                    return
                if not self._waiting:
                    self._lock.wait(NOTE_SECONDS)
            self._write_next()
            self._in_flight.write_notes(lambda run, redact: Cleaner(redact, self._cleaned).run(run))

    def _write_next(self) -> None:
        with self._lock:
            batch = self._batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]
        for _, alike in groupby(batch, lambda item: item.watched):
            self._write(list(alike))
        with self._lock:
            self._batch = []
        self._in_flight.remove_notes(lambda: {run.id for run in self.unwritten()})
        if not self._in_flight:
            self.spool.leave()
        for item in batch:
            self._settle(item)

    def _write(self, batch: Sequence[_Waiting]) -> None:
        watched, entries = batch[0].watched, []
        try:
            cleaners = {redact: Cleaner(redact, self._cleaned) for redact in {item.redact for item in batch}}
            entries = [
                Spooled("part" if item.joins else "run", item.run.id, cleaners[item.redact].run(item.run))
                for item in batch
            ]
            if watched or not self.backlog.outage:
                self._commit(entries, _JOB_PATIENCE if watched else backlog.PATIENCE)
                return
        except Exception as error:
            if not (entries and is_outage(error)):
                # A run that cannot be redacted or turned into rows must not take the others with it.
                for item in batch:
                    if len(batch) > 1:
                        self._write([item])
                    else:
                        item.error = error
                return
            # A job stops. What it has paid for is kept, unless it was never pointed at a store.
            for item in batch if watched else ():
                item.error = error
            if watched and (isinstance(error, InputError) or not self.database.was_reached):
                return
            self.backlog.begin_outage(str(error))
        for item, entry in zip(batch, entries, strict=True):
            try:
                self.spill(entry)
            except Exception as error:
                item.error = error

    def _commit(self, entries: Sequence[Spooled], patience: float) -> None:
        linked, self._linked = self._linked, Prefixes()

        def write(connection: Connection) -> None:
            runs = [(entry.kind, entry.record) for entry in entries if isinstance(entry.record, Run)]
            if whole := [run for kind, run in runs if kind == "run"]:
                write_runs(connection, whole, ListWriter(linked))
            for part in (run for kind, run in runs if kind == "part"):
                join_run(connection, part, ListWriter(linked))

        self.database.within(patience, write, write=True)
        # A write that was given up on may still be using it.
        self._linked = linked

    def _settle(self, item: _Waiting) -> None:
        if item.error is None:
            item.future.set_result(None)
            return
        if not item.watched:
            self.backlog.count_loss(f"Run {item.run.id}", describe(item.error))
        item.future.set_exception(item.error)
