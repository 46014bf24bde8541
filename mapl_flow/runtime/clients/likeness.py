"""What tells an index or an embedding model from another of its class."""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

from langchain_core.documents import Document

# The attributes that say which index or model is asked, and for what, and those that lead to more.
_SETTING = re.compile(
    r"(?i)name|model|dimension|index|collection|table|filter|where|search_|weights|\b_?k\b|top_"
)
_PART = re.compile(r"(?i)store|retrievers?|docs|documents|_dict|collection|embedding")
_MOST_ITEMS, _DEPTH = 32, 5


def looks(value: Any, depth: int = _DEPTH) -> Any:
    """Its names and settings, and the first documents that it holds in memory. Alike in every process."""
    if isinstance(value, Document):
        return value.page_content
    if isinstance(value, str | int | float | None) or not depth:
        return value if depth else None
    # Another thread may be adding to it.
    with suppress(RuntimeError, TypeError):
        if isinstance(value, list | tuple):
            return [looks(item, depth - 1) for item in value[:_MOST_ITEMS]]
        if isinstance(value, dict):
            items = islice(value.values(), _MOST_ITEMS)
            return value["text"] if "text" in value else [looks(item, depth - 1) for item in items]
        own = {key: item for key, item in vars(value).items() if _SETTING.search(key) or _PART.search(key)}
        # A map of ids is random in each process.
        return {key: looks(item, depth - 1) for key, item in own.items() if not key.endswith("_id")}
    return None


def parts_of(index: Any) -> tuple[type, dict[str, Any]]:
    """As they are now. A node may make a new retriever around the same store in each run."""
    return type(index), dict(getattr(index, "__dict__", {}))


def are_same(one: Any, other: Any, depth: int = 2 * _DEPTH) -> bool:
    """Whether they are one object, or are surely made of equal parts."""
    if one is other or type(one) is not type(other) or not depth:
        return one is other
    if isinstance(one, str | bytes | int | float | set | frozenset):
        return bool(one == other)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(are_same, one, other, [depth - 1] * len(one)))
    if isinstance(one, dict):
        return list(one) == list(other) and are_same(list(one.values()), list(other.values()), depth)
    # A function, or an object that is written in C, keeps what it is made of elsewhere.
    is_plain = not callable(one) and getattr(one, "__dict__", None)
    return bool(is_plain) and are_same(vars(one), vars(other), depth - 1)
