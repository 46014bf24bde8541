"""Long lists in an export, each written once. Every turn of a conversation repeats all the turns before it.

A line has `{"$": "list", "id": ID}` in a list's place. The first line to need that list has, among its
"lists", `{"id": ID, "after": ID or null, "items": [...]}`: the items that follow those of an earlier list.
"""

import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.records import digest
from mapl_flow.data.occurrences import Occurrences

# A shorter one stays in its line, so that most lines stand alone.
LEAST_SHARED = 16

_MOST_HELD = 256


class ListsOut:
    """`new` has the lists that a line must bring, and `is_used` says whether it names any."""

    def __init__(self) -> None:
        self._ids: Prefixes[str] = Prefixes()
        self._written = Occurrences()
        self.begin_line()

    def begin_line(self) -> None:
        self.new: list[dict[str, Any]] = []
        self.is_used = False

    def shared(self, items: Sequence[Any]) -> Any:
        if len(items) < LEAST_SHARED:
            return items
        # An id is a hash of the content, so files can be joined.
        ids, _ = self._ids.fold(items, lambda before, item: digest([before, item], sort_keys=False))
        known = next((n for n in range(len(ids), LEAST_SHARED - 1, -1) if self._written.count(ids[n - 1])), 0)
        self.is_used = True
        if known < len(ids):
            self._written.add(ids[-1])
            self.new.append(
                {"id": ids[-1], "after": ids[known - 1] if known else None, "items": items[known:]}
            )
        return {"$": "list", "id": ids[-1]}

    def within(self, value: Any) -> Any:
        return _with_each_list(value, self.shared, _is_long)

    def close(self) -> None:
        self._written.close()


class MissingListError(Exception):
    pass


class ListsIn:
    """The lists of a file's earlier lines. They are on disk, and the latest also in memory."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE lists (id TEXT PRIMARY KEY, after TEXT, items TEXT)")
        self._held: dict[str, list[Any]] = {}

    def add(self, given: Mapping[str, Any]) -> None:
        own, after, items = given["id"], given["after"], given["items"]
        if not (isinstance(own, str) and isinstance(after, str | None) and isinstance(items, list)):
            raise TypeError("A list is damaged.")
        # One that follows no known list is left out, so that none can follow itself.
        if after is None or self._row(after):
            row = (json.dumps(own), json.dumps(after), json.dumps(items))
            self._database.execute("INSERT OR IGNORE INTO lists VALUES (?, ?, ?)", row)

    def get(self, value: Any) -> list[Any]:
        head = wanted = value["id"]
        parts = []
        while head is not None and head not in self._held:
            if not (row := self._row(head)):
                raise MissingListError
            head, items = map(json.loads, row)
            parts.append(items)
        whole = [*self._held.get(head, ()), *(item for items in reversed(parts) for item in items)]
        self._held[wanted] = whole
        if len(self._held) > _MOST_HELD:
            del self._held[next(iter(self._held))]
        return whole

    def within(self, value: Any) -> Any:
        return _with_each_list(value, self.get, is_shared)

    def _row(self, own: str) -> Any:
        return self._database.execute(
            "SELECT after, items FROM lists WHERE id = ?", (json.dumps(own),)
        ).fetchone()

    def close(self) -> None:
        self._database.close()


def is_shared(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("$") == "list"


def _with_each_list(value: Any, change: Callable[[Any], Any], is_one: Callable[[Any], bool]) -> Any:
    """A value of `runtime.state_codec`. What a message holds is not encoded, so it may have any keys."""
    if is_one(value):
        return change(value)
    if isinstance(value, Mapping) and value.get("$") != "message":
        return {key: _with_each_list(item, change, is_one) for key, item in value.items()}
    return [_with_each_list(item, change, is_one) for item in value] if isinstance(value, list) else value


def _is_long(value: Any) -> bool:
    """As in the store, a list of numbers is no history."""
    return isinstance(value, list) and len(value) >= LEAST_SHARED and isinstance(value[0], Mapping | str)
