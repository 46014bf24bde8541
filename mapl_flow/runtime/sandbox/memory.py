"""Throwaway checkpoints and long-term memory, which leave the real ones untouched."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from typing import Any

from langgraph.cache.base import BaseCache
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from mapl_flow.core.credentials import HIDDEN
from mapl_flow.core.errors import BlockedError
from mapl_flow.core.variables import holding
from mapl_flow.runtime.recording.memory_uses import asked_by, found_in, seconds
from mapl_flow.runtime.state_codec import Decoder

_Place = tuple[tuple[str, ...], str]
_LOADED = time.time()
# About when this process began, as an app may be imported before this module. SQLite rounds a time down.
_BEGAN = _LOADED - time.process_time() - 1

# Whatever a real store does for a read is let through: it may set up its tables, or work on another loop.
reading_through: ContextVar[bool] = ContextVar("mapl_flow_reading_through", default=False)


class Past:
    """The long-term store as a logged run found it `at` its start. Without that time, the rest is as today.

    Times alone would not do, as most stores give an item that is overwritten the times of a new one.
    """

    def __init__(self, uses: Sequence[Mapping[str, Any]], at: float | None, decode: Decoder) -> None:
        # Why the run cannot go as it would have gone then.
        self.unknown: str | None = None
        self._at, self._decode = at, decode
        # By what a read asked: its use, and the places that the run had written to by then.
        self._reads: dict[str, tuple[Mapping[str, Any], set[_Place]]] = {}
        self._items: dict[_Place, Item | None] = {}
        self._whole: list[tuple[str, ...]] = []
        written: set[_Place] = set()
        for use in uses:
            kind, namespace, *asked = use["input"]
            if kind == "PutOp":
                written.add((tuple(namespace), asked[0]))
                continue
            found = {_place(one): one for one in found_in(use, decode) if isinstance(one, Item)}
            own = set[_Place]()
            if kind == "GetOp":
                place = (tuple(namespace), asked[0])
                own, found = written & {place}, {place: None} | found  # type: ignore[assignment]
            elif kind == "SearchOp":
                own = {place for place in written if _is_under(place, tuple(namespace))}
                filter, limit, offset, _ = asked
                self._whole += [tuple(namespace)] * (not (own or filter or offset) and len(found) < limit)
            self._reads[str(use["input"])] = use, own
            self._items = {place: one for place, one in found.items() if place not in own} | self._items

    def read(self, op: Op, today: list[Any], written: set[_Place], real: BaseStore) -> list[Any]:
        """What it would have found. Whatever is at a place that this run has `written` is replaced later."""
        use, own = self._reads.get(str(asked_by(op)), (None, written))
        if use and own <= written:
            return found_in(use, self._decode)
        if isinstance(op, GetOp) and (op.namespace, op.key) in self._items:
            return [*filter(None, [self._items[op.namespace, op.key]])]
        # No run that was logged by an earlier process has written to this one's memory.
        is_seeded = type(real) is InMemoryStore and (self._at or 0) < _LOADED
        if is_seeded or not isinstance(op, GetOp | SearchOp):
            return today
        return [*filter(None, (one if _place(one) in written else self._as_then(one) for one in today))]

    def _as_then(self, item: Item) -> Item | None:
        # SQLite drops the fraction of a second.
        if not self._at or seconds(item.updated_at) + (not item.updated_at.microsecond) <= self._at:
            return item
        if _place(item) in self._items or any(_is_under(_place(item), one) for one in self._whole):
            if not (old := self._items.get(_place(item))):
                return None
            item = copy(item)
            item.value = old.value
            return item
        # An app may fill a lasting store anew whenever it is imported.
        if self._at < _LOADED and seconds(item.updated_at) >= _BEGAN:
            return item
        self.unknown = (
            f'It read "{item.key}" from the long-term store. That has been written since the logged run, '
            "which does not show what it was then. Use runs that were logged later."
        )
        raise BlockedError(self.unknown)


def _place(item: Item) -> _Place:
    return item.namespace, item.key


def _is_under(place: _Place, prefix: tuple[str, ...]) -> bool:
    return place[0][: len(prefix)] == prefix


class Memory:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._saver: _Throwaway | None = None
        self._stores: dict[int, _Overlay] = {}
        self.past: Past | None = None

    def saver(self, like: Any = None) -> InMemorySaver:
        with self._lock:
            self._saver = self._saver or _Throwaway(serde=getattr(like, "serde", None))
            return self._saver

    def swap(self, part: Any) -> Any:
        """What a graph uses in place of a checkpointer, a store or a cache. Anything else stays."""
        if isinstance(part, BaseCheckpointSaver) and not isinstance(part, _Throwaway):
            return self.saver(part)
        if isinstance(part, BaseStore) and not isinstance(part, _Overlay):
            return self._stores.setdefault(id(part), _Overlay(part, self.past))
        return None if isinstance(part, BaseCache) else part

    def restore(self, saved: Mapping[str, Any], values: dict[str, Any]) -> None:
        """Make a checkpoint from a run's start the latest of its thread."""

        def spelt(versions: Mapping[str, int]) -> dict[str, Any]:
            return {name: f"{version:032}.0" for name, version in versions.items()}

        if saved["versions"]:
            thread, namespace = saved["memory"]
            checkpoint = empty_checkpoint()
            checkpoint["channel_values"], checkpoint["channel_versions"] = values, spelt(saved["versions"])
            checkpoint["versions_seen"] = {node: spelt(own) for node, own in saved["seen"].items()}
            self.saver().put(
                {"configurable": {"thread_id": thread, "checkpoint_ns": namespace}},
                checkpoint,
                {"source": "update", "step": saved["step"], "parents": {}},
                checkpoint["channel_versions"],
            )


class _Throwaway(InMemorySaver):
    pass


class _Overlay(BaseStore):
    """Reads the real store, and keeps its own writes on top."""

    supports_ttl = True

    def __init__(self, real: BaseStore, past: Past | None) -> None:
        self._real, self._past, self._own = real, past, InMemoryStore()
        self._written: set[_Place] = set()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        reads = _reads(listed := list(ops))
        with holding(reading_through, True):
            # An async store would wait for its loop, which may be blocked or closed.
            return self._apply(listed, self._real.batch(reads) if reads else [])

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        reads = _reads(listed := list(ops))
        with holding(reading_through, True):
            return self._apply(listed, await self._real.abatch(reads) if reads else [])

    def note_write(self, op: Op) -> None:
        """One that goes to the real store, if the run is allowed that."""
        self._apply([op], [])

    def _apply(self, ops: list[Op], read: list[Result]) -> list[Result]:
        results: list[Result] = []
        for op in ops:
            own: Any = self._own.batch([op])[0]
            if isinstance(op, PutOp):
                self._written.add((op.namespace, op.key))
                results.append(None)
                continue
            real: Any = [*filter(None, [read.pop(0)])] if isinstance(op, GetOp) else read.pop(0)
            if self._past:
                today = {_place(one): one.value for one in real if isinstance(one, Item)}
                real = self._past.read(op, real, self._written, self._real)
                real, own = _with_secrets(real, today), _with_secrets(own, today)
            if isinstance(op, GetOp):
                results.append(own if (op.namespace, op.key) in self._written else next(iter(real), None))
            elif isinstance(op, SearchOp):
                new = {_place(one): one for one in own}
                kept = [new.pop(_place(one), None) if _place(one) in self._written else one for one in real]
                results.append([*filter(None, kept), *new.values()][: op.limit])
            else:
                results.append(sorted({*real, *own}))
        return results


def _with_secrets(found: Any, today: Mapping[_Place, Any]) -> Any:
    """What the log hides of an item is taken from the item as it is today."""
    if isinstance(found, list):
        return [_with_secrets(one, today) for one in found]
    if isinstance(found, Item) and _place(found) in today:
        found = copy(found)
        found.value = _unhidden(found.value, today[_place(found)])
    return found


def _unhidden(logged: Any, today: Any) -> Any:
    if type(logged) is dict and isinstance(today, dict):
        return {key: _unhidden(one, today.get(key, one)) for key, one in logged.items()}
    if type(logged) is list and isinstance(today, list):
        return [*map(_unhidden, logged, today), *logged[len(today) :]]
    return today if isinstance(logged, str) and logged == HIDDEN else logged


def _reads(ops: list[Op]) -> list[Op]:
    """Even a read would extend an item's life."""
    reads = (op for op in ops if not isinstance(op, PutOp))
    return [op._replace(refresh_ttl=False) if isinstance(op, GetOp | SearchOp) else op for op in reads]
