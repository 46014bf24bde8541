"""One JSON value: decoding it, and what is wrong with one that decodes."""

import json
from collections import Counter
from typing import Any

from mapl_flow.core.text.files import UNDECODED
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped


def is_missing(value: Any) -> bool:
    """A data frame writes NaN for an empty cell, and that is the one value that differs from itself."""
    return value is None or bool(value != value)


def as_text(value: Any) -> str:
    """Text as it is, and any other value as the file spells it, which `str` would not."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


class Decoder:
    """Remembers a fault of the values that it decodes, until `row` makes a row of them."""

    def __init__(self, deepest: int) -> None:
        self._deepest = deepest
        self._decoder = json.JSONDecoder(strict=False, object_pairs_hook=self._object)
        self._fault: tuple[str, str] | None = None

    def decode(self, text: str, start: int) -> tuple[Any, int]:
        """The value at `start`, and its end."""
        before = self._fault
        try:
            value, end = self._decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            self._fault = before
            raise
        # An escape in JSON is still ASCII here, so half an emoji passes.
        if not text.isascii() and UNDECODED.search(text, start, end):
            self._fault = "it is neither UTF-8 nor Windows-1252 text", "Save the file as UTF-8."
        opened = text.count("{", start, end) + text.count("[", start, end)
        if opened > self._deepest and _is_deeper(value, self._deepest):
            self._fault = self._too_deep()
        return value, end

    def repeated(self, key: str) -> None:
        self._fault = f'it has the key "{key:.60}" twice in one object', "Remove or rename one."

    def row(self, place: str, value: Any) -> Row | Skipped:
        fault, self._fault = self._fault, None
        return Skipped(place, *fault) if fault else Row(place, value)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):
            self.repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return value

    def refusal(self, place: str, error: ValueError | RecursionError) -> Skipped:
        """For valid JSON that Python's decoder gives up on."""
        if isinstance(error, RecursionError):
            return Skipped(place, *self._too_deep())
        return Skipped(place, "it has too long a number", "Quote it.")

    def _too_deep(self) -> tuple[str, str]:
        return f"it is nested over {self._deepest} levels deep", "Flatten it, or write that part as text."


def _is_deeper(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels + 1):
        if not (holders := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [item for one in holders for item in (one.values() if isinstance(one, dict) else one)]
    return True
