"""Whose items wait in the lists that a graph can reach, in case one of its runs starts a worker on them."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakSet

from mapl_flow.runtime.effects.polling_code import may_start_polling
from mapl_flow.runtime.effects.reach import within_reach
from mapl_flow.runtime.job_scope import LiveRuns
from mapl_flow.runtime.scopes import RunningTeam


class Backlogs:
    """Its owner holds a lock around each use."""

    def __init__(self) -> None:
        # By a list's id, while guarded runs go on: the list, and the items that are live work.
        self.live: dict[int, tuple[Any, list[Any]]] = {}
        # Between such runs: the list, and what they have left in it.
        self._left: dict[int, tuple[Any, list[Any]]] = {}
        self._open: list[RunningTeam] = []
        self._without_workers: WeakSet[RunningTeam] = WeakSet()

    def open(self, team: RunningTeam) -> None:
        if team in self._without_workers or team in self._open:
            return
        if not may_start_polling(reached := list(within_reach([team]))):
            self._without_workers.add(team)
            return
        self._open.append(team)
        for items in reached:
            if issubclass(type(items), list | deque) and id(items) not in self.live:
                _, left = self._left.pop(id(items), (items, []))
                self.live[id(items)] = items, _without(items, left) if LiveRuns.last_began else []

    def close(self) -> None:
        for key, (items, live) in self.live.items():
            if left := _without(items, live):
                self._left[key] = items, left
        self.live.clear()
        self._open.clear()

    def split(self, lists: Iterable[Any]) -> tuple[bool, list[Any]]:
        """Whether live work waits in these lists, and the items there that guarded runs have added."""
        known = [self.live[id(items)] for items in lists if id(items) in self.live]
        has_live = any(set(map(id, live)).intersection(map(id, list(items))) for items, live in known)
        return has_live, [one for items, live in known for one in _without(items, live)]


def _without(items: Iterable[Any], others: Sequence[Any]) -> list[Any]:
    """By identity. A small number or a constant may be there for a live run and again for a replay."""
    spare = Counter(map(id, others))

    def is_own(one: Any) -> bool:
        spare[id(one)] -= 1
        return spare[id(one)] < 0

    return list(filter(is_own, list(items)))
