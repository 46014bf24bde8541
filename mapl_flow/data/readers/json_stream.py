"""JSON read a piece at a time, each piece with its line.

Python's own decoder reads each piece. ijson would refuse NaN and change half an emoji, and real logs have
both.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from mapl_flow.core.errors import InputError
from mapl_flow.core.text import limits
from mapl_flow.core.text.files import UserFile, too_long
from mapl_flow.data.readers.json_values import Decoder
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped

# Given an object's members up to the first item of one of its arrays: whether each item can stand alone.
Splits = Callable[[str, dict[str, Any]], bool]

_CHUNK = 1 << 16
_LARGEST_WHOLE = 1 << 20
_LINES_LOOKED_AT = 20
# A number, a word or an escape that starts this near the end of the buffer may go on beyond it.
_LONGEST_TOKEN = 16
_SPACE = " \t\r\n\ufeff"
_NOT_SPACE = re.compile(f"[^{_SPACE}]")
_SHAPES = "the file must be one array or object, or have one object on each line"


def starts_as_json(file: UserFile) -> bool:
    return file.text().read(1024).lstrip(_SPACE)[:1] in ("{", "[") or _has_object_lines(file.text())


def json_rows(file: UserFile, deepest: int, splits: Splits | None = None) -> Iterator[Row | Skipped]:
    """With no `splits`, an object is always one row, and an array must be the whole file."""
    if _has_object_lines(file.text()):
        return _line_rows(file.name, file.text(), Decoder(deepest))
    return iter(_Scanner(file.name, file.text(), Decoder(deepest), splits))


def _has_object_lines(file: TextIO) -> bool:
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
        return line.startswith("{") and bool(json.loads(line, strict=False))
    except (ValueError, RecursionError):
        return False


def _line_rows(path: str, file: TextIO, decoder: Decoder) -> Iterator[Row | Skipped]:
    longest = limits.LONGEST
    for number, whole in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
        place = f"{path}, line {number}"
        if len(whole) > longest and not whole.endswith("\n"):
            yield Skipped(place, f"it has over {longest:,} characters", "Shorten or remove it.")
            while whole and not whole.endswith("\n"):
                whole = file.readline(_LARGEST_WHOLE)
        elif line := whole.strip(_SPACE):
            yield _line_row(decoder, place, line, is_last=not whole.endswith("\n"))


def _line_row(decoder: Decoder, place: str, line: str, *, is_last: bool) -> Row | Skipped:
    try:
        value, end = decoder.decode(line, 0)
    except json.JSONDecodeError as error:
        if is_last and line.startswith("{") and _ran_out(error):
            raise _cut_off(place) from None
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        return decoder.refusal(place, error)
    else:
        row, cause = decoder.row(place, value), f"More follows the value, from column {end + 1}"
        if end == len(line):
            return row
    return Skipped(place, "it is not valid JSON", f"{cause}. Mend it: {_SHAPES}.")


def _ran_out(error: json.JSONDecodeError) -> bool:
    rest = error.doc[error.pos : error.pos + _LONGEST_TOKEN + 1]
    unclosed = len(rest) <= _LONGEST_TOKEN and not re.search(r"[\]}]", rest)
    return unclosed or error.msg.startswith("Unterminated string")


def _cut_off(place: str) -> InputError:
    return InputError(f"{place} is cut off: the file ends in the middle of a value. Copy or export it again.")


class _TooLargeError(Exception):
    pass


class _Scanner:
    """The items of an array, or whole objects. A large one comes once for each item that `splits` off."""

    def __init__(self, path: str, file: TextIO, decoder: Decoder, splits: Splits | None) -> None:
        self._path, self._file, self._splits = path, file, splits
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0
        self._decoder = decoder
        # Where in the buffer the row that is being read starts. Below 0 once that part has been dropped.
        self._row_start = 0

    def __iter__(self) -> Iterator[Row | Skipped]:
        is_first = True
        while first := self._peek():
            place = self._place()
            if first == "[" and (is_first or self._splits):
                for number in self._parts("]"):
                    yield self._row(f"{self._place()}, item {number}", self._value())
                if not self._splits and self._peek():
                    raise self._invalid("More follows the array")
            else:
                try:
                    yield self._row(place, self._value(whole=first != "{" or not self._splits))
                except _TooLargeError:
                    yield from self._large_object(place)
            is_first = False

    def _large_object(self, place: str) -> Iterator[Row | Skipped]:
        members: dict[str, Any] = {}
        split, keys = False, set()
        for _ in self._parts("}"):
            if self._peek() != '"':
                raise self._unexpected("a name in double quotes")
            if (key := self._value()) in keys:
                self._decoder.repeated(key)
            keys.add(key)
            self._take(":")
            if self._peek() != "[":
                members[key] = self._value()
                continue
            items: list[Any] = []
            for number in self._parts("]"):
                here, item = f"{self._place()}, item {number}", self._value()
                if not items and (
                    number > 1 or (self._splits and self._splits(key, members | {key: [item]}))
                ):
                    split = True
                    yield self._row(here, members | {key: [item]})
                else:
                    items.append(item)
            members |= {key: items} if items or not split else {}
        if not split:
            yield self._row(place, members)

    def _row(self, place: str, value: Any) -> Row | Skipped:
        self._row_start = self._at
        return self._decoder.row(place, value)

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
                value, end = self._decoder.decode(self._text, self._at)
            except json.JSONDecodeError as error:
                short = _ran_out(error) or error.pos + _LONGEST_TOKEN > len(self._text)
                if short and not whole and len(self._text) - self._at > _LARGEST_WHOLE:
                    raise _TooLargeError from None
                if short and self._read_more():
                    continue
                self._at = error.pos
                raise _cut_off(self._place()) if _ran_out(error) else self._invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._decoder.refusal(self._place(), error).error() from None
            if end + _LONGEST_TOKEN <= len(self._text) or not self._read_more():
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
        room = limits.LONGEST + 2 * _LONGEST_TOKEN - (len(self._text) - self._row_start)
        if room <= 0:
            raise too_long(f"The value at {self._place()}")
        # Doubling, as a value is decoded from its start at each try.
        if more := self._file.read(min(max(_CHUNK, len(self._text) - self._at), room)):
            self._place()
            self._row_start -= self._at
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
            f"{self._place()} is not valid JSON. {cause.removesuffix(' at')}. Mend it: {_SHAPES}."
        )
