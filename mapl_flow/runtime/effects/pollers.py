"""Threads that poll for their work, and so cannot tell whose work it is.

The methods that add to a list or a deque are replaced only while guarded code may feed or start one.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from traceback import walk_stack
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from mapl_flow.runtime.background import does_no_live_work
from mapl_flow.runtime.effects.backlogs import Backlogs
from mapl_flow.runtime.effects.callers import guarding, is_apps, is_vouched_for, judge
from mapl_flow.runtime.effects.changes import ADDING
from mapl_flow.runtime.effects.code_values import Place, name_of, work_of
from mapl_flow.runtime.effects.held import Held, hold
from mapl_flow.runtime.effects.polling_code import Polling, polling_of
from mapl_flow.runtime.effects.unseen_work import UnseenWork
from mapl_flow.runtime.job_scope import LiveRuns, before_asking, held_threads, sandbox_of
from mapl_flow.runtime.revival import revive_if_blocked
from mapl_flow.runtime.run_threads import guarded_threads, leave_run, on_guarded_work, queues_taken_from
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.scopes import RunningTeam, ThreadOrigin, thread_origin
from mapl_flow.runtime.wrapping import Method, set_methods

_ORIGINALS = {
    kind: {name: getattr(kind, name) for name in ADDING if hasattr(kind, name)} for kind in (list, deque)
}
# Each change of a class empties Python's caches, so the methods are not put back between two runs of a job.
_LIFT_SECONDS = 1.0

_lock = threading.RLock()
_pollers: WeakKeyDictionary[threading.Thread, "_Poller | None"] = WeakKeyDictionary()
# Each list that is watched: where it is kept, under which key, and for whom. A worker may swap it.
_places: list[tuple[Any, Any, "_Poller"]] = []
_runs: set[Sandbox] = set()
_backlogs = Backlogs()
# The graphs that have been looked at for unseen work in the jobs that are going.
_checked: WeakSet[Any] = WeakSet()


class _Poller:
    """One that a guarded run has started is that run's, until it is wanted and has none of that's work."""

    def __init__(self, polling: Polling, sandbox: Sandbox | None = None, live: Sequence[Any] = ()) -> None:
        self.polling, self.sandbox = polling, sandbox
        self.is_trusted = False
        # What was there at its start may be anyone's. Only what a guarded run was seen to add is dropped.
        self._early = self._waiting() if sandbox and not live else []
        self._given: list[Any] = []
        self._not_live = {id(one): one for one in self._early}
        self._live = {id(one): one for one in live}
        self._origin: ThreadOrigin | None = None
        self._queues: Collection[Any] = ()
        self._ident, self._made_at = 0, time.monotonic()

    def run(self, body: Callable[[], None]) -> None:
        self._ident, self._origin, self._queues = (
            threading.get_ident(),
            thread_origin.get(),
            queues_taken_from(),
        )
        if self.sandbox:
            before_asking.set(self._leave_if_free)
            self._allow_revival()
        else:
            leave_run()
        body()

    def note(self, added: Sequence[Any], *, is_live: bool) -> None:
        self._given = _among(self._given, self._waiting())
        if is_live:
            self._live.update({id(one): one for one in added})
            return
        # What the worker itself puts back is no more the run's than it was.
        own = _among(added, [*self._not_live.values()]) if threading.get_ident() == self._ident else added
        self._given += own
        self._not_live.update({id(one): one for one in own})

    def is_free(self) -> bool:
        with _lock:
            if self.sandbox and self._is_wanted():
                self._drop()
                waiting = self._waiting()
                self._live.update({id(one): one for one in waiting if id(one) not in self._not_live})
                has_taken_live = not self._live.keys() <= set(map(id, waiting))
                is_idle = self._is_resting() and not _among(self._early, waiting)
                if has_taken_live or is_idle or not self.polling.places:
                    self.sandbox, self._early, self._live, self._not_live = None, [], {}, {}
            return not self.sandbox

    def _is_wanted(self) -> bool:
        if self._live or not self.sandbox:
            return True
        # A queue's worker belongs to whoever sent its item.
        has_ended = self._origin and not self._origin.goes_on and not self._queues
        is_endless = not self.polling.has_data and any(on() for on in self.polling.endless)
        return bool(LiveRuns.last_began > self._made_at and is_endless and has_ended)

    def _waiting(self) -> list[Any]:
        return [one for holder, key in self.polling.places for one in list(holder.get(key) or ())]

    def _drop(self) -> None:
        given, self._given = self._given, []
        for items in _held_at(self.polling.places):
            for one in given:
                # Not by its index, as the worker may take another meanwhile.
                with suppress(ValueError, IndexError, RuntimeError):
                    if _among([one], items):
                        items.remove(one)

    def _is_resting(self) -> bool:
        top = sys._current_frames().get(self._ident)  # noqa: SLF001
        lines = {(frame.f_code, line) for frame, line in (walk_stack(top) if top else ()) if is_apps(frame)}
        return bool(lines & self.polling.rests) if lines else not self.polling.has_data

    def _leave_if_free(self) -> None:
        if threading.get_ident() == self._ident:
            with _lock:
                self._given = _among(self._given, self._waiting())
            if self.is_free():
                leave_run()

    def _allow_revival(self) -> None:
        """Not for a thread that was given its run's data, as it would start again with that."""
        had = len(_among(self._early, self._waiting()))

        def is_needed() -> bool:
            if not self._is_wanted():
                return False
            # It is held back again only for as long as it gets on with what was there at its start.
            if len(_among(self._early, self._waiting())) >= had:
                self._early = []
            if self.is_free():
                leave_run()
            else:
                self._allow_revival()
            return True

        if (self.polling.places or self.polling.endless) and not self.polling.has_data:
            revive_if_blocked(is_needed)


def _held_at(places: Sequence[Place]) -> Collection[Any]:
    """Each once, though a worker takes from it in two ways."""
    return {id(items): items for holder, key in places if (items := holder.get(key))}.values()


def _among(items: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    ids = set(map(id, others))
    return [one for one in items if id(one) in ids]


@contextmanager
def watching_pollers(sandbox: Sandbox, team: RunningTeam, given: list[Any], reward: object) -> Iterator[None]:
    """Around a run that is not live."""
    _runs.add(sandbox)
    try:
        with _lock:
            if not does_no_live_work.get():
                _backlogs.open(team)
            _watch()
            for thread, one in _going().items() if does_no_live_work.get() else ():
                if one.polling.takes and not (one.sandbox or one.is_trusted):
                    held_threads.setdefault(thread, Held(name_of(work_of(thread)[0]), team))
        if team.plain not in _checked:
            _look_for_unseen_work(team, given, reward)
        yield
    finally:
        with _lock:
            _runs.discard(sandbox)
            if _backlogs.is_open:
                _still_guarded()


def _look_for_unseen_work(team: RunningTeam, given: list[Any], reward: object) -> None:
    unseen = UnseenWork(team, given, reward, [one.polling for one in _all_going()])
    if does_no_live_work.get():
        for work, _ in unseen.fed(unseen.outside_runs):
            hold(work, team)
    else:
        unseen.refuse()
    unseen.refuse_anywhere()
    with _lock:
        _checked.add(team.plain)
        for place in unseen.awaited if _backlogs.is_open else ():
            _backlogs.await_worker(place, is_only_added_to=unseen.is_only_added_to(place))


def end_job() -> None:
    """Not at a run's end, as its reward may look at what the run has added."""
    with _lock:
        _checked.clear()
        if not _runs:
            _backlogs.end_job()


def _going() -> dict[threading.Thread, _Poller]:
    known = list(_pollers.items())
    return {thread: one for thread, one in known if one and (thread.is_alive() or not thread.ident)}


def _all_going() -> Collection[_Poller]:
    with _lock:
        for thread in threading.enumerate():
            if thread not in _pollers:
                _pollers[thread] = _Poller(polling) if (polling := polling_of(thread)) else None
        return _going().values()


def _watch() -> None:
    with _lock:
        _places[:] = [(*place, one) for one in _all_going() for place in one.polling.places]
        if (_places or _backlogs.is_open) and not LiveRuns.on_begin:
            for kind, methods in _ORIGINALS.items():
                set_methods(kind, {name: _watched(original) for name, original in methods.items()})
            LiveRuns.on_begin = _still_guarded
            threading.Thread(target=_lift, name="mapl-flow-pollers", daemon=True).start()


def _still_guarded() -> bool:
    with _lock:
        going = _going()
        free = [thread for thread, one in going.items() if one.is_free()]
        is_running = bool(_runs or guarded_threads().difference(free))
        if _backlogs.is_open and not is_running:
            _backlogs.close()
        is_polled = _backlogs.is_open or any(one.polling.places for one in going.values())
        return is_polled and bool(is_running or held_threads.keys() & going)


def _lift() -> None:
    while True:
        time.sleep(_LIFT_SECONDS)
        with _lock:
            if not _still_guarded():
                for kind, methods in _ORIGINALS.items():
                    set_methods(kind, methods)
                _places.clear()
                LiveRuns.on_begin = None
                return


def _watched(original: Method) -> Method:
    places, backlogs, awaited = _places, _backlogs.live, _backlogs.awaited

    @wraps(original)
    def add(items: Any, first: Any, /, *more: Any) -> Any:
        for holder, key, _ in places:
            if holder.get(key) is items:
                return _hand_over(original, items, [first, *more])
        for one in awaited:
            if one.items is items:
                return _hand_over(original, items, [first, *more])
        if backlogs and id(items) in backlogs:
            return _hand_over(original, items, [first, *more])
        # Every list in the process comes here, and unpacking is slow.
        return original(items, first, *more) if more else original(items, first)

    # Pickle finds it by this.
    add.__module__ = original.__objclass__.__module__  # type: ignore[attr-defined]
    return add


def _hand_over(original: Method, items: Any, arguments: list[Any]) -> None:
    pollers = [one for holder, key, one in _places if holder.get(key) is items]
    sandbox = sandbox_of()
    # In a bounded deque, its item would take the room of a live one.
    is_bounded = isinstance(items, deque) and items.maxlen and _backlogs.awaited_as(items)
    if guarding() and (is_bounded or any(one.sandbox is not sandbox for one in pollers)):
        judge("hand work to a worker that polls a list")
    added = arguments[-1:]
    if original.__name__.startswith("extend"):
        added = arguments[0] = list(arguments[0])
    with _lock:
        if not sandbox:
            _backlogs.note_live(items, added)
        elif not (pollers or is_vouched_for()):
            _backlogs.note_guarded(items, added)
        for one in pollers:
            if one.sandbox:
                one.note(added, is_live=not sandbox)
            elif not isinstance(sandbox, Held):
                # It works for a reward, or for code that the user has vouched for.
                one.is_trusted = True
                for thread in (thread for thread, other in _going().items() if other is one):
                    held_threads.pop(thread, None)
        original(items, *arguments)
        for one in pollers:
            one.is_free()


def _start(original: Method, thread: threading.Thread) -> None:
    sandbox = None if thread.ident or thread.name.startswith("mapl-flow-") else sandbox_of()
    if sandbox and not isinstance(sandbox, Held) and (polling := polling_of(thread)):
        body = thread.run
        with _lock:
            poller = _pollers[thread] = _started_under_guard(polling, sandbox)
            _backlogs.note_start(polling.takes, is_live=False)
            _watch()
        vars(thread)["run"] = MethodType(lambda _: poller.run(body), thread)
    elif not sandbox and (_backlogs.awaited or _backlogs.is_open) and (polling := polling_of(thread)):
        with _lock:
            _backlogs.note_start(polling.takes, is_live=True)
            # A run that is going must not add to its lists from now on.
            _pollers.setdefault(thread, _Poller(polling))
            _watch()
    original(thread)


def _started_under_guard(polling: Polling, sandbox: Sandbox) -> _Poller:
    """It would fail at any live work that waits for it. If there is some, all else is dropped."""
    is_everyones = _backlogs.held_before(polling.given)
    goes_on = is_everyones or polling.endless or not (polling.rests or polling.has_data)
    # A thread that waits for its own order may look for that in a dictionary of everyone's.
    signs = polling.takes if goes_on and not polling.has_data else polling.places
    live = [one for items in _held_at(signs) for one in _backlogs.live_in(items)]
    if not live or is_vouched_for():
        return _Poller(polling, sandbox)
    for items in _held_at(polling.takes):
        _backlogs.drop_the_rest(items)
    if not goes_on:
        judge("start a thread that would take live work from a list")
    # With no order of its own, it has only live work.
    return _Poller(polling) if is_everyones else _Poller(polling, sandbox, live)


on_guarded_work.append(_watch)
WRAPPERS: dict[str, Method] = {"threading: Thread: start": _start}
