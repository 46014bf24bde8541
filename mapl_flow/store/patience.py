"""How long a wait on the store may last."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from mapl_flow.core.variables import holding

# An app's, in seconds. Commands and jobs wait longer.
PATIENCE = 5.0
# For work that is slow by nature, such as a migration: a day.
AT_LENGTH = 86_400.0

_seconds: ContextVar[float | None] = ContextVar("mapl_flow_patience", default=None)


def patience(seconds: float | None) -> AbstractContextManager[None]:
    """Within the block, each wait for a lock, a connection or an answer fails after this long."""
    return holding(_seconds, seconds or _seconds.get())


def patience_or(usual: float) -> float:
    return _seconds.get() or usual
