"""What a reward does outside its process while it scores one run. Nothing of it is held back."""

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path


class Doings:
    def __init__(self) -> None:
        self.looked_up = False
        # Whatever a replay would hold back, or a request that may be paid for.
        self.had_effect = False
        self.temporary: set[Path] = set()
        # For each thread, task or pool's work that it has started: whether that has ended.
        self.started: list[Callable[[], bool]] = []

    @property
    def only_looked_up(self) -> bool:
        return self.looked_up and all(has_ended() for has_ended in self.started) and not self.had_effect


active_doings: ContextVar[Doings | None] = ContextVar("mapl_flow_doings", default=None)
