"""What a run reads from LangGraph's long-term store, which later runs will have changed.

A use is JSON: the operation as its "input", and what it found or wrote as its "values".
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from types import SimpleNamespace
from typing import Any

from langgraph.config import get_store
from langgraph.store.base import BaseStore, Item, ListNamespacesOp, Op, PutOp, SearchItem
from langgraph.store.base.batch import AsyncBatchedBaseStore

from mapl_flow.core.credentials import HIDDEN, names_a_key
from mapl_flow.runtime.recording.starts import PRIVATE
from mapl_flow.runtime.state_codec import Decoder, as_json, encode
from mapl_flow.runtime.wrapping import Method, Wrappers

_METHODS = {name: getattr(BaseStore, name) for name in ("get", "search", "list_namespaces", "put", "delete")}
# Memories have names such as "favourite_cookie" too, so plain words stay.
_NO_WORD = re.compile(r"\S{16}|(?=\S{0,15}\d)\S{6}")


def store_wrappers(sync: Method, asynchronous: Method) -> Wrappers:
    """Each is given the method's name first. A `batch` may be done in a task that belongs to no run."""
    return {
        (owner, name): partial(wrapper, name)
        for owner in (BaseStore, AsyncBatchedBaseStore)
        for plain in _METHODS
        for name, wrapper in ((plain, sync), (f"a{plain}", asynchronous))
    }


def operation(method: str, /, *arguments: Any, **options: Any) -> Op:
    made: list[Op] = []

    def batch(ops: list[Op]) -> list[None]:
        made.extend(ops)
        return [None]

    store = SimpleNamespace(batch=batch, supports_ttl=True, ttl_config=None)
    _METHODS[method.removeprefix("a")](store, *arguments, **options)
    return made[0]


def asked_by(op: Op) -> list[Any]:
    """Without what does not bear on a read's result."""
    own = op[:2] if isinstance(op, PutOp) else op if isinstance(op, ListNamespacesOp) else op[:-1]
    return [type(op).__name__, *as_json(encode(list(own)))]


def use_of(op: Op, result: Any) -> dict[str, Any]:
    if isinstance(op, PutOp):
        return {"input": asked_by(op), "values": [[_value_of(op)]]}
    found = result if isinstance(result, list) else [result] * bool(result)
    return {"input": asked_by(op), "values": [*map(_encoded, found)]}


def _encoded(found: Item | tuple[str, ...]) -> list[Any]:
    """With no keys and no dates, which redaction might change."""
    if not isinstance(found, Item):
        return [list(found)]
    offsets = ((one, one.utcoffset()) for one in (found.created_at, found.updated_at))
    times = [[seconds(one), None if offset is None else offset.total_seconds()] for one, offset in offsets]
    return [
        list(found.namespace),
        found.key,
        _value_of(found),
        times,
        encode(getattr(found, "score", None)),
    ]


def _value_of(item: Item | PutOp) -> Any:
    """Without what may be a credential. A key that is a file's path or a sentence is no name for one."""
    names = (name for name in (*item.namespace, item.key) if re.fullmatch(r"[\w:-]+", name))
    return _hidden(encode(item.value), [*filter(PRIVATE.search, names)])


def _hidden(encoded: Any, hints: list[str]) -> Any:
    """`hints` are the names around it that hint at a credential."""
    if isinstance(encoded, list):
        return [_hidden(one, hints) for one in encoded]
    if isinstance(encoded, dict):
        keys = encoded.keys() & {"of", "fields"} if "$" in encoded else encoded
        return encoded | {
            key: _hidden(encoded[key], [*hints, *filter(PRIVATE.search, [key])]) for key in keys
        }
    if hints and isinstance(encoded, str) and (any(map(names_a_key, hints)) or _NO_WORD.search(encoded)):
        return HIDDEN
    return encoded


def found_in(use: Mapping[str, Any], decode: Decoder) -> list[Any]:
    def item(namespace: tuple[str, ...], key: str, value: Any, times: list[Any], score: Any) -> Item:
        created, updated = (_time(*one) for one in times)
        if use["input"][0] == "GetOp":
            return Item(
                value=decode(value), key=key, namespace=namespace, created_at=created, updated_at=updated
            )
        return SearchItem(namespace, key, decode(value), created, updated, score)

    return [item(tuple(path), *rest) if rest else tuple(path) for path, *rest in use["values"]]


def write_again(uses: Sequence[Mapping[str, Any]], decode: Decoder) -> None:
    """For a tool that is answered from the log. The graph's store is then one that throws writes away."""
    if uses and (store := get_store()):
        for use in uses:
            _, namespace, key = use["input"]
            store.put(tuple(namespace), key, decode(use["values"][0][0]))


def _time(since: float, offset: float | None) -> datetime:
    time = datetime.fromtimestamp(since, timezone(timedelta(seconds=offset or 0)))
    return time.replace(tzinfo=None) if offset is None else time


def seconds(time: datetime) -> float:
    """SQLite's times are in UTC, and do not say so."""
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def telling(listeners: Callable[[], list[Callable[[dict[str, Any]], None]]]) -> Wrappers:
    """Wrappers that give each use to whoever is listening then."""

    def tell(result: Any, method: str, arguments: Any, options: Any) -> Any:
        for listener in listeners():
            # A fault here breaks no app. The read then counts as one that was not logged.
            with suppress(Exception):
                listener(use_of(operation(method, *arguments[1:], **options), result))
        return result

    def use(method: str, original: Method, /, *arguments: Any, **options: Any) -> Any:
        return tell(original(*arguments, **options), method, arguments, options)

    async def ause(method: str, original: Method, /, *arguments: Any, **options: Any) -> Any:
        return tell(await original(*arguments, **options), method, arguments, options)

    return store_wrappers(use, ause)
