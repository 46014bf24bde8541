"""The ratings that a log keeps beside an answer, in a row's own keys or in a message's."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from mapl_flow.core.records import THUMB, Feedback, Source
from mapl_flow.data.importers.chat_messages import decoded
from mapl_flow.data.importers.feedback_rows import scale_of
from mapl_flow.data.importers.traces.scores import AGAINST, OF_PEOPLE, words_of
from mapl_flow.data.readers.json_values import as_text, is_missing
from mapl_flow.data.readers.skipped import BadRowError
from mapl_flow.data.readers.typed_numbers import typed_number

_SCORES = ("score", "reward")
_COMMENT = re.compile("(user |feedback |rating )?comment|feedback text")
_PERHAPS = re.compile(r"(.* )?(score|rating|reward|feedback|grade|helpful|liked|vote)")
_VALUES = ("rating", "score", "value", "thumb", "thumbs", "vote", "type")
_UNRATED = ("", "{}", "[]", "none", "null", "nan", "n/a", "-")


def ratings_in(given: Mapping[str, Any], source: Source | None) -> tuple[list[Feedback], dict[str, str]]:
    """Those whose meaning is plain, and by key the values that may be ratings too.

    `source` overrules what a key's name suggests.
    """
    cells = {key: cell for key, cell in _cells(given) if cell.lower() not in _UNRATED}
    if not cells:
        return [], {}
    words = {key: words_of(key) for key in cells}
    stated = next((cells[key] for key in cells if words[key] == "scale"), None)
    values = {key: _number(cells[key], stated, key) for key in cells if _is_rating(words[key])}
    read = {key: value for key, value in values.items() if value is not None}
    if against := [key for key in read if AGAINST.match(words[key])]:
        # Where each thumb has a key of its own, false says only that it was not pressed.
        pressed = {key: value for key, value in read.items() if value or key not in against}
        read = {k: 0.0 if k in against else v for k, v in pressed.items() if v or not words[k].endswith("up")}
    texts = [key for key, value in values.items() if value is None and read and "feedback" in words[key]]
    comment = "\n".join(cells[key] for key in cells if key in texts or _COMMENT.fullmatch(words[key]))
    found = [
        Feedback(
            value,
            source or ("judge" if words[key] in _SCORES else "person"),
            key,
            comment=comment or None,
            scale=THUMB if key in against else scale_of(cells[key], stated, key),
        )
        for key, value in read.items()
    ]
    unread = (key for key in cells if values.get(key) is None and key not in texts)
    return found, {k: cells[k] for k in unread if k in values or _PERHAPS.fullmatch(words[k])}


def _is_rating(words: str) -> bool:
    return words in _SCORES or bool(OF_PEOPLE.fullmatch(words))


@lru_cache(maxsize=1000)
def _matters(key: str) -> bool:
    words = words_of(key)
    is_noted = words in ("metadata", "scale") or _COMMENT.fullmatch(words) or _PERHAPS.fullmatch(words)
    return bool(is_noted) or _is_rating(words)


def _number(cell: str, scale: str | None, key: str) -> float | None:
    """None also if it is not on the row's scale."""
    with suppress(BadRowError):
        scale_of(cell, scale, key)
        return typed_number(cell)
    return None


def _cells(given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """As a table would have them. A rating may be an object, and may be among the row's metadata."""
    for key in filter(_matters, given):
        words, value = words_of(key), given[key]
        if words == "metadata" and isinstance(inner := decoded(value), dict):
            yield from _cells(inner)
        elif _is_rating(words) and isinstance(inner := decoded(value), dict):
            filled = {name: one for name, one in inner.items() if not is_missing(one)}
            yield key, as_text(next((filled[name] for name in _VALUES if name in filled), filled)).strip()
            yield "feedback_comment", as_text(filled.get("comment", filled.get("text"))).strip()
        elif words != "metadata":
            yield key, "" if is_missing(value) else as_text(value).strip()
