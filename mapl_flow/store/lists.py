"""Lists stored by content, so that a long conversation costs its length and not its square."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sqlalchemy import Connection, select

from mapl_flow.records import digest
from mapl_flow.store.database import insert_new
from mapl_flow.store.tables import contents, links

# Under SQLite's limit on a statement's parameters.
_HEADS_PER_QUERY = 5000
_LEAST_SHARED = 4


class ListWriter:
    def __init__(self) -> None:
        self._contents: dict[str, dict[str, Any]] = {}
        self._links: dict[str, dict[str, Any]] = {}

    def add(self, items: Iterable[Any]) -> str | None:
        """The id that the list is read by. An empty list has none."""
        head = None
        for item in items:
            # A chat template shows keys in their order, so the order is part of the content.
            content = digest(item, sort_keys=False)
            previous, head = head, digest([head, content])
            self._contents[content] = {"id": content, "value": item}
            self._links[head] = {"id": head, "previous": previous, "content": content}
        return head

    def add_within(self, value: Any) -> Any:
        """An encoded value, with each of its lists of messages and the like put aside under an id."""
        if isinstance(value, Mapping) and value.get("$") != "message":
            return {key: self.add_within(item) for key, item in value.items()}
        if isinstance(value, list):
            if len(value) >= _LEAST_SHARED and isinstance(value[0], Mapping | str):
                return {"$": "list", "id": self.add(value)}
            return [self.add_within(item) for item in value]
        return value

    def write(self, connection: Connection) -> None:
        insert_new(connection, contents, self._contents)
        insert_new(connection, links, self._links)


class ListReader:
    def __init__(self, connection: Connection, heads: Iterable[str | None]) -> None:
        self._links: dict[str, tuple[str | None, Any]] = {}
        wanted = list({head for head in heads if head})
        for start in range(0, len(wanted), _HEADS_PER_QUERY):
            chain = (
                select(links)
                .where(links.c.id.in_(wanted[start : start + _HEADS_PER_QUERY]))
                .cte(recursive=True)
            )
            chain = chain.union(select(links).join(chain, links.c.id == chain.c.previous))
            query = select(chain.c.id, chain.c.previous, contents.c.value).join(
                contents, contents.c.id == chain.c.content
            )
            self._links |= {row.id: (row.previous, row.value) for row in connection.execute(query)}

    def get(self, head: str | None) -> tuple[Any, ...]:
        items = []
        while head:
            head, item = self._links[head]
            items.append(item)
        return tuple(reversed(items))

    def get_within(self, value: Any) -> Any:
        """The value that `add_within` was given."""
        if isinstance(value, Mapping) and value.get("$") != "message":
            if value.get("$") == "list":
                return list(self.get(value["id"]))
            return {key: self.get_within(item) for key, item in value.items()}
        return [self.get_within(item) for item in value] if isinstance(value, list) else value


def heads_within(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if value.get("$") == "list":
            yield value["id"]
        elif value.get("$") != "message":
            yield from heads_within(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from heads_within(item)
