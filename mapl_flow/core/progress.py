"""Progress of long work, on stderr: a bar on a terminal, and otherwise a line now and then."""

import sys
import threading
import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from mapl_flow.core.escapes import inert
from mapl_flow.core.records import Run
from mapl_flow.core.tally import Tally

_SECONDS_BETWEEN_LINES = 10


class ProgressBar:
    def __init__(self, label: str, total: int, *, done: int = 0, show: bool = True) -> None:
        self._label, self._total, self._first, self._done = inert(label), total, done, done
        self._started = self._printed = time.monotonic()
        self._tally = Tally()
        self._line = ""
        self._timer = threading.Timer(1.0, self._print_line)
        console = Console(stderr=True)
        self._lines = show and not console.is_interactive
        self._bar = Progress(
            SpinnerColumn("line"),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=console,
            refresh_per_second=2,
            # Results that go to a file or a pipe must stay there.
            redirect_stdout=sys.stdout.isatty(),
            disable=not (show and console.is_interactive),
        )
        self._task = self._bar.add_task(self._label, total=total, completed=done, note="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, note: str = "") -> None:
        self._done += 1
        moment = time.monotonic()
        elapsed, finished = moment - self._started, self._done >= self._total
        left = elapsed / (self._done - self._first) * (self._total - self._done)
        timing = f"took {_clock(elapsed)}" if finished else f"{_clock(left)} left"
        note = inert(f"{note}  {timing}".strip())
        self._bar.update(self._task, completed=self._done, note=note)
        self._line = f"{self._label} {self._done}/{self._total}  {note}"
        if self._lines and finished:
            self._timer.cancel()
            self._print_line()
        elif self._lines and moment - self._printed >= _SECONDS_BETWEEN_LINES:
            # Runs end in waves, and the first of a wave gives a poor estimate.
            self._printed, self._timer = moment, threading.Timer(1.0, self._print_line)
            self._timer.start()

    def _print_line(self) -> None:
        print(self._line, file=sys.stderr, flush=True)

    def add_run(self, run: Run) -> None:
        """Advance by a run, and show the mean reward so far."""
        tally = self._tally
        tally.add(run)
        notes = [f"reward {tally.mean_reward:.3f}"] if tally.mean_reward is not None else []
        self.advance("  ".join([*notes, f"{tally.failed} failed"] if tally.failed else notes))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
