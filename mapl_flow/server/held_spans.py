"""Spans as they were sent, while the store has them as every team's `redact` left them. Only in memory."""

import threading
from collections.abc import Iterable, Mapping

_MOST_CHARACTERS = 64_000_000


class HeldSpans:
    """Each span's JSON, by its trace's key and its own. The oldest traces give way to new ones."""

    def __init__(self) -> None:
        self._traces: dict[str, dict[str, str]] = {}
        self._size, self._lock = 0, threading.RLock()

    def traces(self) -> list[str]:
        with self._lock:
            return list(self._traces)

    def of(self, trace: str) -> dict[str, str]:
        with self._lock:
            return dict(self._traces.get(trace, {}))

    def add(self, trace: str, spans: Mapping[str, str]) -> None:
        with self._lock:
            for key in spans.keys() - self._traces.get(trace, {}).keys():
                self._traces.setdefault(trace, {})[key] = spans[key]
                self._size += len(spans[key])
            while self._size > _MOST_CHARACTERS:
                self.drop([next(iter(self._traces))])

    def drop(self, traces: Iterable[str]) -> None:
        with self._lock:
            for trace in traces:
                self._size -= sum(map(len, self._traces.pop(trace, {}).values()))
