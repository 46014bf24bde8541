"""Throwaway checkpoints and long-term memory, which leave the real ones untouched."""

import threading
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from langgraph.cache.base import BaseCache
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.base import BaseStore, GetOp, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from mapl_flow.core.variables import holding

# Whatever a real store does for a read is let through: it may set up its tables, or work on another loop.
reading_through: ContextVar[bool] = ContextVar("mapl_flow_reading_through", default=False)


class Memory:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._saver: _Throwaway | None = None
        self._stores: dict[int, _Overlay] = {}

    def saver(self, like: Any = None) -> InMemorySaver:
        with self._lock:
            self._saver = self._saver or _Throwaway(serde=getattr(like, "serde", None))
            return self._saver

    def swap(self, part: Any) -> Any:
        """What a graph uses in place of a checkpointer, a store or a cache. Anything else stays."""
        if isinstance(part, BaseCheckpointSaver) and not isinstance(part, _Throwaway):
            return self.saver(part)
        if isinstance(part, BaseStore) and not isinstance(part, _Overlay):
            return self._stores.setdefault(id(part), _Overlay(part))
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

    def __init__(self, real: BaseStore) -> None:
        self._real, self._own = real, InMemoryStore()
        self._written: set[tuple[tuple[str, ...], str]] = set()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        listed = list(ops)
        with holding(reading_through, True):
            return self._apply(listed, self._real.batch(_reads(listed)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        listed = list(ops)
        with holding(reading_through, True):
            return self._apply(listed, await self._real.abatch(_reads(listed)))

    def _apply(self, ops: list[Op], read: list[Result]) -> list[Result]:
        results: list[Result] = []
        for op in ops:
            real: Any = None if isinstance(op, PutOp) else read.pop(0)
            own: Any = self._own.batch([op])[0]
            if isinstance(op, PutOp):
                self._written.add((op.namespace, op.key))
                results.append(None)
            elif isinstance(op, GetOp):
                results.append(own if (op.namespace, op.key) in self._written else real)
            elif isinstance(op, SearchOp):
                kept = [item for item in real if (item.namespace, item.key) not in self._written]
                results.append([*kept, *own][: op.limit])
            else:
                results.append(sorted({*real, *own}))
        return results


def _reads(ops: list[Op]) -> list[Op]:
    """Even a read would extend an item's life."""
    reads = (op for op in ops if not isinstance(op, PutOp))
    return [op._replace(refresh_ttl=False) if isinstance(op, GetOp | SearchOp) else op for op in reads]
