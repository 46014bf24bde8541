"""What a reward does outside its process while it scores one run. Nothing of it is held back."""

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path


class Doings:
    """False once it has ended, as a thread or a task that lives on keeps it."""

    def __init__(self) -> None:
        self.only_looked_up = False
        self._has_ended = False
        self.looked_up = False
        # Whatever a replay would hold back, or a request that may be paid for.
        self.had_effect = False
        self.temporary: set[Path] = set()
        # For each thread, task or pool's work that it has started: whether that has ended.
        self.started: list[Callable[[], bool]] = []

    def __bool__(self) -> bool:
        return not self._has_ended

    def end(self) -> None:
        is_over = all(has_ended() for has_ended in self.started)
        self.only_looked_up = self.looked_up and is_over and not self.had_effect
        self._has_ended, self.started = True, []


active_doings: ContextVar[Doings | None] = ContextVar("mapl_flow_doings", default=None)


def note_request(*, only_reads: bool) -> None:
    if doings := active_doings.get():
        if only_reads:
            doings.looked_up = True
        else:
            doings.had_effect = True
