"""Text that a spreadsheet will not take for a formula, and the way back.

An apostrophe goes before whatever could start one. Text that already has one there gets another, so that
taking one away always gives the original.
"""

import re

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
