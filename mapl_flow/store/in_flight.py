"""Leaving a trace of runs whose process dies. A run that ends soon costs no write."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mapl_flow.core.records import Run
from mapl_flow.core.redaction import Redact
from mapl_flow.store.spool import Spool

# A run is noted once it has lasted this long.
NOTE_SECONDS = 0.25


class InFlight:
    """`add` and `drop` are for any thread. The files are the writer's thread's alone."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._runs: dict[str, tuple[float, Run, Redact | None]] = {}
        self._notes: dict[str, Path | None] = {}

    def __bool__(self) -> bool:
        return bool(self._runs or self._notes)

    def add(self, run: Run, redact: Redact | None) -> None:
        self._runs[run.id] = (time.monotonic() + NOTE_SECONDS, run, redact)

    def drop(self, run_id: str) -> None:
        self._runs.pop(run_id, None)

    def named(self, given: str) -> list[tuple[Run, Redact | None]]:
        """Those with this id, or with it as the app's own."""
        going = self._runs.copy().values()
        return [(run, redact) for _, run, redact in going if given in (run.id, *run.app_run_ids)]

    def write_notes(self, clean: Callable[[Run, Redact | None], Run]) -> None:
        moment = time.monotonic()
        for run_id, (due, run, redact) in self._runs.copy().items():
            if due <= moment and run_id not in self._notes:
                self._notes[run_id] = None
                # Whatever is wrong will be reported when the run ends.
                with suppress(Exception):
                    left = replace(run, status="abandoned", error="Its process ended before it did.")
                    self._notes[run_id] = self._spool.note(clean(left, redact))

    def remove_notes(self, unwritten: Callable[[], set[str]]) -> None:
        """Those of runs that have ended, unless they are still only in memory."""
        if ended := self._notes.keys() - self._runs.copy().keys():
            for run_id in ended - unwritten():
                if note := self._notes.pop(run_id):
                    with suppress(OSError):
                        note.unlink()
