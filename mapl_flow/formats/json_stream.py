"""JSON read a piece at a time, each piece with its line.

Python's own decoder reads each piece. A streaming parser would refuse NaN and change half an emoji, and real
logs have both.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from mapl_flow.errors import InputError
from mapl_flow.formats.skipped import Skipped
from mapl_flow.row_files import Row

# Given an object's members up to the first item of one of its arrays: whether each item can stand alone.
Splits = Callable[[str, dict[str, Any]], bool]

_CHUNK = 1 << 16
_LARGEST_WHOLE = 1 << 20
_LINES_LOOKED_AT = 20
# A number, a word or an escape that starts this near the end of the buffer may go on beyond it.
_LONGEST_TOKEN = 16
_SPACE = " \t\r\n\ufeff"
_NOT_SPACE = re.compile(f"[^{_SPACE}]")
# How the decoder passes on bytes that are no text. An escape in JSON is still ASCII here.
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_TEXT = "it is neither UTF-8 nor Windows-1252 text"
_TOO_MUCH = "it has too long a number or too deep a nesting"
_DECODER = json.JSONDecoder(strict=False)


def has_object_lines(file: TextIO) -> bool:
    """Whether a file starts as JSON Lines does, even if its first lines are bad."""
    lines: list[str] = []
    room = _LARGEST_WHOLE
    while len(lines) < _LINES_LOOKED_AT and (whole := file.readline(room)):
        room -= len(whole)
        lines += filter(None, [whole.strip(_SPACE)])
    # Within one document, a whole object on a line is an array's last item, and no object follows it.
    return any(
        _is_object(line) and (not before.endswith((",", "[", ":")) or after.startswith("{"))
        for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False)
    )


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and _DECODER.decode(line) is not None
    except (ValueError, RecursionError):
        return False


def line_rows(path: str, file: TextIO) -> Iterator[Row | Skipped]:
    for number, whole in enumerate(file, 1):
        if not (line := whole.strip(_SPACE)):
            continue
        place = f"{path}, line {number}"
        try:
            value = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            if line.startswith("{") and not whole.endswith("\n") and _ran_out(error):
                raise _cut_off(place) from None
            yield Skipped(place, "it is not valid JSON")
        except (ValueError, RecursionError):
            yield Skipped(place, _TOO_MUCH)
        else:
            yield (
                Row(place, value)
                if line.isascii() or not _UNDECODED.search(line)
                else Skipped(place, _NOT_TEXT)
            )


def _ran_out(error: json.JSONDecodeError) -> bool:
    rest = error.doc[error.pos : error.pos + _LONGEST_TOKEN + 1]
    unclosed = len(rest) <= _LONGEST_TOKEN and not re.search(r"[\]}]", rest)
    return unclosed or error.msg.startswith("Unterminated string")


def _cut_off(place: str) -> InputError:
    return InputError(f"{place} is cut off: the file ends in the middle of a value. Copy or export it again.")


class _TooLargeError(Exception):
    pass


class Scanner:
    """The items of an array, or whole objects. A large one comes once for each item that `splits` off."""

    def __init__(self, path: str, file: TextIO, splits: Splits) -> None:
        self._path, self._file, self._splits = path, file, splits
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0
        self._undecoded = False

    def __iter__(self) -> Iterator[Row | Skipped]:
        while first := self._peek():
            if first == "[":
                for number in self._parts("]"):
                    yield self._row(f"{self._place()}, item {number}", self._value())
                continue
            place = self._place()
            try:
                yield self._row(place, self._value(whole=first != "{"))
            except _TooLargeError:
                yield from self._large_object(place)

    def _large_object(self, place: str) -> Iterator[Row | Skipped]:
        members: dict[str, Any] = {}
        split = False
        for _ in self._parts("}"):
            if self._peek() != '"':
                raise self._unexpected("a name in double quotes")
            key = self._value()
            self._take(":")
            if self._peek() != "[":
                members[key] = self._value()
                continue
            items: list[Any] = []
            for number in self._parts("]"):
                here, item = f"{self._place()}, item {number}", self._value()
                if not items and (number > 1 or self._splits(key, members | {key: [item]})):
                    split = True
                    yield self._row(here, members | {key: [item]})
                else:
                    items.append(item)
            members |= {key: items} if items or not split else {}
        if not split:
            yield self._row(place, members)

    def _row(self, place: str, value: Any) -> Row | Skipped:
        undecoded, self._undecoded = self._undecoded, False
        return Skipped(place, _NOT_TEXT) if undecoded else Row(place, value)

    def _parts(self, closing: str) -> Iterator[int]:
        """Stops at the start of each item or member, with its number, for the caller to read it."""
        self._at += 1
        number = 0
        while self._peek() != closing:
            if number:
                self._take(",")
                if self._peek() == closing:
                    break
            number += 1
            yield number
        self._at += 1

    def _value(self, *, whole: bool = True) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                short = _ran_out(error) or error.pos + _LONGEST_TOKEN > len(self._text)
                if short and not whole and len(self._text) - self._at > _LARGEST_WHOLE:
                    raise _TooLargeError from None
                if short and self._read_more():
                    continue
                self._at = error.pos
                raise _cut_off(self._place()) if _ran_out(error) else self._invalid(error.msg) from None
            except (ValueError, RecursionError):
                raise self._invalid(_TOO_MUCH.capitalize()) from None
            if end + _LONGEST_TOKEN <= len(self._text) or not self._read_more():
                self._undecoded |= not self._text.isascii() and bool(
                    _UNDECODED.search(self._text, self._at, end)
                )
                self._at = end
                return value

    def _peek(self) -> str:
        """Go to the next character that is not a space. At the end of the file there is none."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, character: str) -> None:
        if self._peek() != character:
            raise self._unexpected(f"'{character}'")
        self._at += 1

    def _read_more(self) -> bool:
        # Doubling, as a value is decoded from its start at each try.
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._place()
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def _place(self) -> str:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return f"{self._path}, line {self._line}"

    def _unexpected(self, wanted: str) -> InputError:
        return self._invalid(f"Expecting {wanted}") if self._peek() else _cut_off(self._place())

    def _invalid(self, cause: str) -> InputError:
        return InputError(
            f"{self._place()} is not valid JSON. {cause.removesuffix(' at')}. "
            "Mend it: the file must be one array or object, or have one object on each line."
        )
