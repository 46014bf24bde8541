"""What an import left out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Skipped:
    """Where a row or a trace is, and why it was left out. A reason is a fixed phrase, to be counted."""

    place: str
    reason: str
