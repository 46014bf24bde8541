"""Lists stored by content, so that a long conversation costs its length and not its square."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Executable, bindparam, select

from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.records import digest
from mapl_flow.store.database import insert_new, pages, rows_in
from mapl_flow.store.tables import contents, links

_LEAST_SHARED = 4


class Link(NamedTuple):
    id: str
    previous: str | None
    content: str


def link_id(previous: str | None, item: Any) -> str:
    """The id that `ListWriter` gives a list, from that of the list without its last item."""
    return digest((previous, digest(item, sort_keys=False)))


class ListWriter:
    """For one transaction. `seen` outlives it, and saves hashing and sending a conversation at every turn."""

    def __init__(self, seen: Prefixes[Link] | None = None) -> None:
        self._seen = seen or Prefixes()
        self._lists: list[tuple[list[Any], list[Link], int]] = []
        # By the item's identity, which lasts because `_lists` holds the item.
        self._contents: dict[int, str] = {}
        self._links: dict[tuple[str | None, str], Link] = {}

    def add(self, items: Iterable[Any]) -> str | None:
        """The id that the list is read by. An empty list has none."""
        if not (listed := list(items)):
            return None
        chain, known = self._seen.fold(listed, self._link)
        self._lists.append((listed, chain, known))
        return chain[-1].id

    def _link(self, previous: Link | None, item: Any) -> Link:
        if not (content := self._contents.get(id(item))):
            # A chat template shows keys in their order, so the order is part of the content.
            content = self._contents[id(item)] = digest(item, sort_keys=False)
        key = (previous.id if previous else None, content)
        if not (link := self._links.get(key)):
            link = self._links[key] = Link(digest(key), *key)
        return link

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
        # What was seen may not have been committed. A link that is there has all before it.
        ends = {chain[known - 1].id for _, chain, known in self._lists if known}
        stored = {row.id for row in rows_in(connection, select(links.c.id), links.c.id, ends)}
        new: dict[str, tuple[Link, Any]] = {}
        for items, chain, known in self._lists:
            there = known and (chain[known - 1].id in stored or chain[known - 1].id in new)
            start = known if there else 0
            new |= {link.id: (link, item) for link, item in zip(chain[start:], items[start:], strict=True)}
        values = {link.content: {"id": link.content, "value": item} for link, item in new.values()}
        insert_new(connection, contents, values)
        insert_new(connection, links, {link.id: link._asdict() for link, _ in new.values()})


@cache
def _chains() -> Executable:
    """Every link that leads up to some heads, with its value."""
    chain = select(links).where(links.c.id.in_(bindparam("heads", expanding=True))).cte(recursive=True)
    chain = chain.union(select(links).join(chain, links.c.id == chain.c.previous))
    return select(chain.c.id, chain.c.previous, contents.c.value).join(
        contents, contents.c.id == chain.c.content
    )


class ListReader:
    def __init__(self, connection: Connection, heads: Iterable[str | None]) -> None:
        self._links: dict[str, tuple[str | None, Any]] = {}
        for some in pages({head for head in heads if head}):
            rows = connection.execute(_chains(), {"heads": some})
            self._links |= {link: (previous, value) for link, previous, value in rows}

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
            if type(item) is not dict or item.get("$") != "message":
                yield from heads_within(item)
