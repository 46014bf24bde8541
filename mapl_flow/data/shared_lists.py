"""Long lists in an export, each written once. Every turn of a conversation repeats all the turns before it.

A line has `{"$": "list", "id": ID}` in a list's place. A conversation's first line to need it has, among
its "lists", `{"id": ID, "after": ID or null, "items": [...]}`: the items that follow those of an earlier
list. An id is the hash that the store has for that content, so files can be joined and split.
"""

import json
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from mapl_flow.core.prefixes import LONG, Prefixes
from mapl_flow.core.records import Run, digest
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.row import Row
from mapl_flow.store import Store
from mapl_flow.store.lists import ListReader, link_id

_MOST_HELD = 256


class ListsOut:
    """`new` has the lists that a line must bring, and `is_used` says whether it names any."""

    def __init__(self) -> None:
        self._ids: Prefixes[str] = Prefixes()
        self._written = Occurrences()

    def begin_line(self, run: Run) -> None:
        """No line needs another conversation's, though both have the same examples or system prompt."""
        asked = (one.get("content") for one in run.task.messages if one.get("role") == "user")
        self._conversation = digest([run.team, run.thread or next(asked, run.input)])
        self.new: list[dict[str, Any]] = []
        self.is_used = False

    def shared(self, items: Sequence[Any]) -> Any:
        if len(items) < LONG:
            return items
        ids, _ = self._ids.fold(items, link_id)
        lengths = range(len(ids), LONG - 1, -1)
        known = next((n for n in lengths if self._written.count(self._conversation + ids[n - 1])), 0)
        self.is_used = True
        if known < len(ids):
            self._written.add(self._conversation + ids[-1])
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
    """The lists of a file's lines so far. They are on disk, and the latest also in memory."""

    def __init__(self, store: Store) -> None:
        self._store, self._is_at_end = store, False
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE lists (id TEXT PRIMARY KEY, after TEXT, items TEXT)")
        self._database.execute("CREATE TABLE later (row TEXT)")
        self._held: dict[str, list[Any]] = {}
        self.checked: Prefixes[bool] = Prefixes()

    def add(self, given: Mapping[str, Any]) -> None:
        own, after, items = given["id"], given["after"], given["items"]
        if not (isinstance(own, str) and isinstance(after, str | None) and isinstance(items, list)):
            raise TypeError("A list is damaged.")
        row = (json.dumps(own), json.dumps(after), json.dumps(items))
        self._database.execute("INSERT OR IGNORE INTO lists VALUES (?, ?, ?)", row)

    def get(self, value: Any) -> list[Any]:
        head = wanted = value["id"]
        parts: dict[str, list[Any]] = {}
        while head is not None and head not in self._held:
            query = "SELECT after, items FROM lists WHERE id = ?"
            row = self._database.execute(query, (json.dumps(head),)).fetchone()
            if head in parts:
                raise MissingListError
            parts[head], head = (
                (json.loads(row[1]), json.loads(row[0])) if row else (self._stored(head), None)
            )
        whole = [*self._held.get(head, ()), *chain.from_iterable(reversed(parts.values()))]
        self._held[wanted] = whole
        if len(self._held) > _MOST_HELD:
            del self._held[next(iter(self._held))]
        return whole

    def within(self, value: Any) -> Any:
        return _with_each_list(value, self.get, is_shared)

    def put_off(self, row: Row) -> bool:
        """A line may come before one that it needs. False if no more will come."""
        if not self._is_at_end:
            self._database.execute("INSERT INTO later VALUES (?)", (json.dumps([row.place, row.value]),))
        return not self._is_at_end

    def later(self) -> Iterator[Row]:
        """The lines that were put off, once all have been read."""
        self._is_at_end = True
        for (text,) in self._database.execute("SELECT row FROM later ORDER BY rowid"):
            yield Row(*json.loads(text))

    def _stored(self, head: str) -> list[Any]:
        """If a file was split, the store may have its earlier part."""
        if self._is_at_end and re.fullmatch("[0-9a-f]{32}", head):
            with self._store.database.transaction() as connection:
                lists = ListReader(connection, [head])
            with suppress(KeyError):
                return list(lists.get(head))
        raise MissingListError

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
    return isinstance(value, list) and len(value) >= LONG and isinstance(value[0], Mapping | str)
