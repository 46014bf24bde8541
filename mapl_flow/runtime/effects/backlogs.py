"""Whose work waits where a worker would find it, while that worker has not been started."""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from mapl_flow.runtime.effects.code_values import Place
from mapl_flow.runtime.effects.polling_code import polled_names
from mapl_flow.runtime.effects.reach import dictionaries_of, is_apps_function, within_reach
from mapl_flow.runtime.job_scope import LiveRuns
from mapl_flow.runtime.scopes import RunningTeam

_KINDS = (list, deque, dict, set)
# The id of what holds a container, and its name there. A worker may swap the container itself.
_Key = tuple[int, str]


@dataclass(eq=False)
class _Awaited:
    """During a job, a container whose worker has not been started. Live code may put another in its place."""

    place: Place
    # What was there, or live code was seen to add.
    others: list[Any]
    # What earlier guarded code had left there.
    stale: list[Any]
    # Whether the graph's source shows no change to it but what can be watched. All others are live code's.
    is_only_added_to: bool
    # What guarded code was seen to add.
    added: list[Any] = field(default_factory=list)

    @property
    def items(self) -> Any:
        return self.place[0].get(self.place[1])

    def added_among(self, waiting: Sequence[Any]) -> list[Any]:
        """What guarded code was seen to add, but not in the place of something that it took out."""
        if self.is_only_added_to:
            return _within(waiting, self.added)
        return _within(_without(waiting, self.others), self.added)[: max(len(waiting) - len(self.others), 0)]


class Backlogs:
    """Its owner holds a lock around each use."""

    def __init__(self) -> None:
        # By a container's id, while guarded code may run: the container, and the items that are live work.
        self.live: dict[int, tuple[Any, list[Any]]] = {}
        # Between such times: what guarded code has left there.
        self._left: dict[_Key, list[Any]] = {}
        self.awaited: list[_Awaited] = []
        # The ids of the containers that guarded code could reach while they were not watched.
        self._unwatched: set[int] = set()
        self._open: list[RunningTeam] = []
        self._places: dict[_Key, Any] = {}
        # The last live run's start when they were opened, or None once live code has added to one since.
        self._quiet_since: float | None = None
        # Graphs, with the number of modules that were loaded then, as a node may import its worker.
        self._without_workers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def open(self, team: RunningTeam) -> None:
        # Each replay has a copy of the team.
        is_open = any(one.plain is team.plain for one in self._open)
        if is_open or self._without_workers.get(team.plain) == len(sys.modules):
            return
        reached = list(within_reach([team]))
        if not (names := polled_names(reached)):
            self._without_workers[team.plain] = len(sys.modules)
            self._unwatched.update(id(one) for one in reached if type(one) in (list, deque))
            return
        if not self._open:
            self._quiet_since = LiveRuns.last_began
        self._open.append(team)
        for place, items in _containers(reached, names):
            # One that has taken another's place since they were opened is judged as `close` would judge it.
            is_new = self._places.get(place, items) is not items
            is_known = LiveRuns.last_began and id(items) not in self._unwatched and not is_new
            live = _without(_items_in(items), self._left.get(place, [])) if is_known else []
            self.live.setdefault(id(items), (items, live))
            self._places[place] = items

    def close(self) -> None:
        """They are looked for again, as a run may have made one."""
        reached = list(within_reach(self._open))
        self._places.update(_containers(reached, polled_names(reached)))
        for place, items in self._places.items():
            self._left.pop(place, None)
            if left := self._not_live_in(items, _items_in(items)):
                self._left[place] = left
        self.live.clear()
        self._open.clear()
        self._places.clear()

    def note_live(self, items: Any, added: Sequence[Any]) -> None:
        if id(items) in self.live:
            _, live = self.live[id(items)]
            if len(live) > 2 * len(items):
                live[:] = self.live_in(items)
            live += added
            self._quiet_since = None
        if awaited := self.awaited_as(items):
            awaited.others += added

    def held_before(self, ids: Set[int]) -> bool:
        """Whether each of these objects held a backlog before the runs that are going began."""
        return ids <= {holder for holder, _ in self._places}

    def await_worker(self, place: Place, *, is_only_added_to: bool) -> None:
        if awaited := self.awaited_as(items := place[0].get(place[1])):
            awaited.is_only_added_to &= is_only_added_to
        elif issubclass(type(items), _KINDS):
            waiting = _items_in(items)
            self.awaited.append(_Awaited(place, waiting, self._not_live_in(items, waiting), is_only_added_to))

    def awaited_as(self, items: Any) -> _Awaited | None:
        return next((one for one in self.awaited if one.items is items), None)

    def note_guarded(self, items: Any, added: Sequence[Any]) -> None:
        if awaited := self.awaited_as(items):
            awaited.added += added

    def note_start(self, places: Iterable[Place], *, is_live: bool) -> None:
        """Of the worker that takes from these."""
        for holder, key in places:
            if awaited := self.awaited_as(holder.get(key)):
                self._stop_awaiting(awaited, take_back=is_live)

    def end_job(self) -> None:
        while self.awaited:
            self._stop_awaiting(self.awaited[0], take_back=True)

    def _stop_awaiting(self, awaited: _Awaited, *, take_back: bool) -> None:
        if issubclass(type(items := awaited.items), _KINDS):
            if self._open:
                self.live[id(items)] = items, self.live_in(items)
            _remove(items, awaited.added_among(_items_in(items)) if take_back else ())
        self.awaited.remove(awaited)

    def live_in(self, items: Any) -> list[Any]:
        waiting = _items_in(items)
        return _without(waiting, self._not_live_in(items, waiting))

    def _not_live_in(self, items: Any, waiting: Sequence[Any]) -> list[Any]:
        if (awaited := self.awaited_as(items)) and awaited.is_only_added_to:
            return _within(waiting, awaited.stale + awaited.added)
        _, live = self.live.get(id(items), (items, []))
        return _without(waiting, live)

    def drop_the_rest(self, items: Any) -> None:
        """Nothing takes from it meanwhile, as its worker has not begun."""
        # What live code has put into a dictionary or a set was not seen, and must stay.
        is_known = isinstance(items, list | deque) or self._quiet_since == LiveRuns.last_began
        awaited = self.awaited_as(items)
        if (id(items) in self.live and is_known) or (awaited and awaited.is_only_added_to):
            _remove(items, self._not_live_in(items, _items_in(items)))


def _remove(items: Any, unwanted: Sequence[Any]) -> None:
    for one in unwanted:
        if isinstance(items, dict):
            items.pop(one, None)
        elif isinstance(items, set):
            items.discard(one)
        else:
            # Live code may change it meanwhile.
            while id(one) in (ids := [*map(id, _items_in(items))]):
                at = ids.index(id(one))
                if at < len(items) and items[at] is one:
                    del items[at]
                    break


def _containers(reached: Iterable[Any], names: set[str]) -> Iterator[tuple[_Key, Any]]:
    for one in reached:
        found: list[tuple[Any, str, Any]] = []
        with suppress(AttributeError, ValueError):
            if is_apps_function(one):
                found += [(one.__globals__, name, one.__globals__.get(name)) for name in names]
                cells = zip(one.__code__.co_freevars, one.__closure__ or (), strict=True)
                found += [(cell, name, cell.cell_contents) for name, cell in cells if name in names]
            else:
                found += [(one, name, own.get(name)) for own in dictionaries_of(one) for name in names]
                for base in type(one).__mro__:
                    slots = names.intersection(vars(base)) if "__slots__" in vars(base) else ()
                    found += [(one, name, object.__getattribute__(one, name)) for name in slots]
        yield from (((id(at), name), items) for at, name, items in found if issubclass(type(items), _KINDS))


def _items_in(container: Any) -> list[Any]:
    """None of the app's code is run for it."""
    kind: Any = next(kind for kind in _KINDS if issubclass(type(container), kind))
    return list(kind.__iter__(container))


def _within(items: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return _without(items, _without(items, others))


def _without(items: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """By identity. A small number or a constant may be there for a live run and again for a replay."""
    spare = Counter(map(id, others))

    def is_own(one: Any) -> bool:
        spare[id(one)] -= 1
        return spare[id(one)] < 0

    return list(filter(is_own, items))
