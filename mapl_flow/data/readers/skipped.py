"""What an import left out."""

from dataclasses import dataclass, field

from mapl_flow.core.errors import InputError


@dataclass(frozen=True)
class Skipped:
    """Where a row or a trace is, and why it was left out. A reason is a fixed phrase, to be counted."""

    place: str
    reason: str
    fix: str = field(default="Mend or remove it.", compare=False)

    def error(self) -> InputError:
        """For a reader that leaves nothing out."""
        return InputError(f"{self.place} {self.reason.removeprefix('it ')}. {self.fix}")


class BadRowError(Exception):
    """Its message is the reason for which the row is skipped."""
