"""YAML's structure, within limits. Values stay as written until it is known what each is for."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mapl_flow.core.errors import InputError

LONGEST_FILE = 5_000_000
MOST_DEPTH = 50
# These two count an alias as a copy of what it names.
MOST_VALUES = 100_000
MOST_CHARACTERS = 20_000_000

# libyaml takes a tab after a colon or at the end of a line, as the standard does. PyYAML's does not.
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NOTHING = ("", "~", "null", "Null", "NULL")
_TOO_DEEP = f"This is nested more than {MOST_DEPTH} levels deep. Flatten it."
# A key with no colon, or a quote that is never closed, is only found out on a later line.
_FOUND_LATE = ("while scanning a simple key", "while scanning a quoted scalar")
_RULES = (
    "Indent with ordinary spaces, not tabs or no-break spaces, and put an ordinary one after a key's colon. "
    "Put single quotes around text that has a colon or a backslash, or starts with a brace or a sign."
)


class PlacedError(InputError):
    """Its message already names the file and the line."""


@dataclass(frozen=True)
class Place:
    path: Path
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}" if self.line else str(self.path)

    def error(self, message: str) -> PlacedError:
        return PlacedError(f"{self}: {message}")

    def not_yaml(self, message: str) -> PlacedError:
        return PlacedError(f"{self} is not valid YAML: {message}")


@dataclass(frozen=True)
class Scalar:
    text: str
    place: Place
    quoted: bool = False


class Section(dict[str, Any]):
    """A mapping that knows where each key is. Keys are text: an agent named `no` is not False."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}

    def add(self, key: str, value: Any, place: Place) -> None:
        if key in self:
            raise place.not_yaml(
                f'"{key:.60}" is given twice, first on line {self.places[key].line}. Keep one.'
            )
        self[key], self.places[key] = value, place

    def without(self, keys: Collection[str]) -> "Section":
        rest = Section()
        for key in self:
            if key not in keys:
                rest.add(key, self[key], self.places[key])
        return rest


def parse(text: str, path: Path) -> Any:
    """Sections, lists, scalars and None."""
    # An error's own text quotes the line, which may hold a key.
    try:
        return _Composer(text, path).document()
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if error.context in _FOUND_LATE else error.problem_mark
        within = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        place = Place(path, mark.line + 1 if mark else None)
        # libyaml reads ahead, and may meet its own limit before ours.
        if error.problem == "exceeded maximum nesting depth":
            raise place.error(_TOO_DEEP) from None
        raise place.not_yaml(f"{error.problem}{within}. {_RULES}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise Place(path, line).not_yaml(f"it has the hidden character U+{error.character:04X}.") from None


class _Composer:
    """PyYAML's own composer sets no limits, and would let an alias hold itself."""

    def __init__(self, text: str, path: Path) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _PARSER)
        self._path, self._lines = path, re.split("[\n\x85\u2028\u2029]", text)
        self._anchors: dict[str, Any] = {}
        self._values = self._characters = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if found is not None and value is not None:
                    raise self._place(event).error('"---" starts a second document. Keep one in a file.')
                found = value if found is None else found
        return found

    def _value(self, event: Any, depth: int) -> Any:
        place = self._place(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.not_yaml(
                    "* starts an alias, and no finished value above has that &name. "
                    "If it is text, put it in quotes."
                )
            self._count_copy(self._anchors[event.anchor], place, depth)
            return self._anchors[event.anchor]
        if event.tag and not (event.tag == "tag:yaml.org,2002:str" and isinstance(event, yaml.ScalarEvent)):
            raise place.error("! starts a YAML tag, and only !!str is read. If it is text, put it in quotes.")

        self._count(getattr(event, "value", ""), place, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._section(depth + 1, in_braces=event.flow_style)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _scalar(self, event: Any, place: Place) -> Any:
        if event.style or event.tag:
            return Scalar(event.value, place, quoted=True)
        # After one word it is usually a comment, but not in "Rule #1: be brief".
        cut = r" #\S" if " " in event.value else r" #\d" if event.value.isalpha() else None
        if cut and re.match(cut, self._after(event, 3)):
            raise place.error(
                '"#" starts a comment, which would cut this text short. '
                'Put the text in quotes, or a space after the "#" of a comment.'
            )
        return None if event.value in _NOTHING else Scalar(event.value, place)

    def _section(self, depth: int, *, in_braces: bool) -> Section:
        section, merged = Section(), []
        for key in self._until_end():
            place = self._place(key)
            if not isinstance(key, yaml.ScalarEvent):
                raise place.not_yaml("a key must be plain text. Put quotes around text that has braces.")
            if not key.style and key.value[:1].isspace():
                raise place.not_yaml(f"it is indented with a special space, U+{ord(key.value[0]):04X}.")
            self._count(key.value, place, depth)
            value = self._value(next(self._events), depth)
            if in_braces and value is None and key.value.isdigit() and self._follows_a_digit(key):
                raise place.error("In braces, a comma ends a value. Write a number as 0.7, or as 1000.")
            if key.value == "<<" and not key.style:
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(one, Section) for one in merged):
                    raise place.error(
                        '"<<" takes the alias of a mapping, such as *defaults, or a list of them.'
                    )
            else:
                section.add(key.value, value, place)
        return _over(merged, section)

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count_copy(self, value: Any, place: Place, depth: int) -> None:
        self._count(value.text if isinstance(value, Scalar) else "", place, depth)
        if isinstance(value, Section):
            value = [*map(Scalar, value, value.places.values()), *value.values()]
        for item in value if isinstance(value, list) else ():
            self._count_copy(item, place, depth + 1)

    def _count(self, text: str, place: Place, depth: int) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MOST_DEPTH:
            raise place.error(_TOO_DEEP)
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            raise place.error(
                f"With its aliases written out, the file has more than {MOST_VALUES:,} keys and values, "
                f"or {MOST_CHARACTERS:,} characters. Move data to a task file."
            )

    def _place(self, event: Any) -> Place:
        return Place(self._path, event.start_mark.line + 1)

    def _after(self, event: Any, length: int) -> str:
        end = event.end_mark
        line: str = self._lines[end.line]
        return line[end.column : end.column + length]

    def _follows_a_digit(self, event: Any) -> bool:
        start = event.start_mark
        return bool(re.fullmatch(r"\d,", self._lines[start.line][max(start.column - 2, 0) : start.column]))


def _over(merged: list[Section], own: Section) -> Section:
    """Merged keys come first. A section's own values win, and then the first section's."""
    whole = Section()
    for section in (*reversed(merged), own):
        whole.update(section)
        whole.places.update(section.places)
    return whole
