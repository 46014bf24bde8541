"""Text that a spreadsheet will not take for a formula, and the way back.

An apostrophe goes before whatever could start one. Text that already has one there gets another, so that
taking one away always gives the original.
"""

import re
from collections.abc import Iterable, Iterator

from mapl_flow.data.readers.row import Row

# Where the separator is a semicolon, a spreadsheet ignores the quotes and starts cells within ours.
_CELL_START = r"(?:\A|(?<=[;\t\r\n]))"
# A list's item of plain words can call nothing, and answers are full of them.
_BULLET = r"(?<=\n)- [\w .,:*?'-]*(?:\r?\n|\Z)"
_SIGN = r"""(?:[^\S\t\r\n]|["'])*[-=+@\uff0d\uff1d\uff0b\uff20]"""

_RISKY = re.compile(rf"{_CELL_START}(?!{_BULLET})(?={_SIGN})|\A(?='*[\t\r\n])")
_GUARD = re.compile(rf"{_CELL_START}'(?={_SIGN})|\A'(?='*[\t\r\n])")


def guarded(text: str) -> str:
    return _RISKY.sub("'", text)


def unguarded(text: str) -> str:
    return _GUARD.sub("", text)


# Not "reward", or an import would take every judge's and function's reward for a person's.
LOGGED_REWARD = "logged_reward"


def as_written(rows: Iterable[Row]) -> Iterator[Row]:
    """A table that we exported loses its guards against formulas. In any other, an apostrophe is text."""
    for row in rows:
        is_ours = LOGGED_REWARD in row.value and "run" in row.value
        yield Row(row.place, {k: unguarded(v) for k, v in row.value.items()}) if is_ours else row
