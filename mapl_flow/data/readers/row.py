"""A row of a user's file, with its place in the file."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Row:
    """A row's content, and the words that start a message about it, such as "tasks.csv, line 3"."""

    place: str
    value: Any
