"""Lists stored by content, so that a long conversation costs its length and not its square."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, select

from mapl_flow.records import digest
from mapl_flow.store.database import insert_new
from mapl_flow.store.tables import contents, links

# Under SQLite's limit on a statement's parameters.
_HEADS_PER_QUERY = 5000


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
