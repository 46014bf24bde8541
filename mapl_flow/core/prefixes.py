"""Work on a list that is done only for its new end. Each turn of a conversation repeats all before it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from mapl_flow.core.records import digest

T = TypeVar("T")

# A list with this many items is worth treating as a conversation's history.
LONG = 16

# A shorter list is not remembered.
LEAST_ITEMS = 8
_MOST_LISTS = 256


def shared_length(ours: Sequence[Any], theirs: Sequence[Any]) -> int:
    """How many items two lists start with alike."""
    ours, theirs = list(ours), list(theirs)
    most = min(len(ours), len(theirs))
    # One list usually continues the other, and whole lists are compared several times as fast as their items.
    if ours[:most] == theirs[:most]:
        return most
    return next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), most)


class Prefixes(Generic[T]):
    """Remembers the latest long lists, with a result for each item."""

    def __init__(self) -> None:
        self._lists: dict[Hashable, tuple[list[Any], list[T]]] = {}

    def fold(
        self, items: Sequence[Any], step: Callable[[T | None, Any], T], kind: Hashable = None
    ) -> tuple[list[T], int]:
        """`step(result before, item)` for each item, and how many of the results were remembered."""
        key = (kind, digest(items[:3])) if len(items) >= LEAST_ITEMS else None
        old, results = self._lists.pop(key, ([], []))
        known = shared_length(old, items)
        results = results[:known]
        for item in items[known:]:
            results.append(step(results[-1] if results else None, item))
        if key:
            self._lists[key] = (list(items), results)
            # In steps that are safe beside other threads.
            for oldest in list(self._lists)[:-_MOST_LISTS]:
                self._lists.pop(oldest, None)
        return results, known
