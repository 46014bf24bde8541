"""Threads that poll for their work, and so cannot tell whose work it is.

Only while one polls a list or a deque are the methods that add to a list or a deque replaced.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from traceback import walk_stack
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from mapl_flow.runtime.effects.callers import guarding, is_apps, judge
from mapl_flow.runtime.effects.polling_code import ADDING, Polling, polling_of
from mapl_flow.runtime.job_scope import LiveRuns, before_asking, sandbox_of
from mapl_flow.runtime.revival import revive_if_blocked
from mapl_flow.runtime.run_threads import has_taken_from_a_queue, leave_run
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.scopes import thread_origin
from mapl_flow.runtime.wrapping import Method, set_method

_ORIGINALS = {
    (kind, name): getattr(kind, name) for kind in (list, deque) for name in ADDING if hasattr(kind, name)
}

_lock = threading.RLock()
_pollers: WeakKeyDictionary[threading.Thread, "_Poller | None"] = WeakKeyDictionary()
# Each list that is polled: where it is kept, under which key, and for whom. A worker may swap it for another.
_places: list[tuple[Any, Any, "_Poller"]] = []


class _Poller:
    """One that a guarded run has started is that run's, until live code gives it work.

    If it polls no list, that cannot be seen. It is then the run's until that ends and a live one begins.
    """

    def __init__(self, polling: Polling, sandbox: Sandbox | None = None) -> None:
        self.polling, self.sandbox = polling, sandbox
        # If it was busy, perhaps with an item of its run: the first live one. It is free once it takes that.
        self.next_up: list[Any] = []
        self._ident, self._made_at = 0, time.monotonic()

    def is_resting(self) -> bool:
        top = sys._current_frames().get(self._ident)  # noqa: SLF001
        lines = {(frame.f_code, line) for frame, line in (walk_stack(top) if top else ()) if is_apps(frame)}
        return not lines or bool(lines & self.polling.rests)

    def run(self, body: Callable[[], None]) -> None:
        def is_free() -> bool:
            if is_needed := self._is_needed():
                leave_run()
            return is_needed

        self._ident = threading.get_ident()
        before_asking.set(self._leave_if_free)
        revive_if_blocked(is_free)
        body()

    def _leave_if_free(self) -> None:
        if threading.get_ident() == self._ident:
            with _lock:
                waiting = (one for holder, key in self.polling.places for one in list(holder.get(key) or ()))
                if self._is_needed() and set(map(id, self.next_up)).isdisjoint(map(id, waiting)):
                    leave_run()

    def _is_needed(self) -> bool:
        if self.polling.places:
            return not self.sandbox
        # A queue's worker belongs to whoever sent its item.
        if has_taken_from_a_queue():
            return False
        has_ended = not ((origin := thread_origin.get()) and origin.goes_on)
        return LiveRuns.last_began > self._made_at and has_ended and any(on() for on in self.polling.endless)


def watch_pollers() -> None:
    with _lock:
        for thread in threading.enumerate():
            if thread not in _pollers:
                _pollers[thread] = _Poller(polling) if (polling := polling_of(thread)) else None
        going = [
            one for thread, one in list(_pollers.items()) if one and (thread.is_alive() or not thread.ident)
        ]
        had, _places[:] = bool(_places), [(*place, one) for one in going for place in one.polling.places]
        if had != bool(_places):
            for (kind, name), original in _ORIGINALS.items():
                set_method(kind, name, _watched(original) if _places else original)


def _watched(original: Method) -> Method:
    places = _places

    def add(items: Any, first: Any, /, *more: Any) -> Any:
        for holder, key, _ in places:
            if holder.get(key) is items:
                return _hand_over(original, items, (first, *more))
        # Every list in the process comes here, and unpacking is slow.
        return original(items, first, *more) if more else original(items, first)

    return add


def _hand_over(original: Method, items: Any, arguments: tuple[Any, ...]) -> None:
    pollers = [one for holder, key, one in _places if holder.get(key) is items]
    if (sandbox := guarding()) and any(one.sandbox is not sandbox for one in pollers):
        judge("hand work to a worker that polls a list")
    if sandbox_of() or not any(one.sandbox for one in pollers):
        original(items, *arguments)
        return
    with _lock:
        # No live code has added to it since they began, so what is there is a guarded run's.
        if all(one.sandbox for one in pollers):
            items.clear()
        busy = {one: not one.is_resting() for one in pollers if one.sandbox}
        original(items, *arguments)
        for one, is_busy in busy.items():
            one.next_up, one.sandbox = list(items)[:is_busy], None


def _start(original: Method, thread: threading.Thread) -> None:
    if (sandbox := sandbox_of()) and not thread.ident and (polling := polling_of(thread)):
        poller, body = _Poller(polling, sandbox), thread.run
        vars(thread)["run"] = MethodType(lambda _: poller.run(body), thread)
        with _lock:
            _pollers[thread] = poller
            watch_pollers()
    original(thread)


WRAPPERS: dict[str, Method] = {"threading: Thread: start": _start}
