"""Holding back the app's own threads in a command that does no live work."""

import atexit
import threading
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from itertools import takewhile
from typing import Any
from weakref import WeakSet

from mapl_flow.core.variables import holding
from mapl_flow.runtime.background import NoLiveWork
from mapl_flow.runtime.effects.callers import is_apps, module_of, stack
from mapl_flow.runtime.effects.code_values import name_of, work_of
from mapl_flow.runtime.job_scope import held_threads, sandbox_of
from mapl_flow.runtime.run_threads import is_apps_own
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.scopes import RunningTeam
from mapl_flow.runtime.wrapping import Method

# What lies above these on a stack is one piece of work: a task's step, or all that a thread does.
_BEGINNINGS = ("asyncio.events", "threading")
# A request was judged when it was sent.
_SERVERS = ("socketserver", "uvicorn.", "hypercorn.", "aiohttp.web")

# What these bring is the work of code that may have effects, such as a reward.
_wanted_queues: WeakSet[Hashable] = WeakSet()
_is_wanted: ContextVar[bool] = ContextVar("mapl_flow_is_wanted", default=False)


class Held(Sandbox):
    """The function that the app gave to a thread, a loop or a scheduler counts as a node."""

    def __init__(self, team: RunningTeam, name: str = "") -> None:
        super().__init__()
        self._team, self._name = team, name

    def for_effect(self, effect: str, nodes: Sequence[str], teams: Sequence[RunningTeam]) -> None:
        frames = list(takewhile(lambda frame: module_of(frame) not in _BEGINNINGS, stack()))
        names = [name_of(frame.f_code) for frame in frames if is_apps(frame)]
        is_wanted = _is_wanted.get() or any(module_of(frame).startswith(_SERVERS) for frame in frames)
        if names and not is_wanted and self._team.safe_nodes.isdisjoint([self._name, names[-1]]):
            Sandbox().for_effect(effect, names[-1:], [self._team])


def hold_workers(command: NoLiveWork, team: RunningTeam) -> None:
    """Later threads come from these, from runs, or from code that may have effects, such as a reward."""
    if not command.has_begun:
        command.has_begun = True
        for thread in set(threading.enumerate()) - command.threads:
            if is_apps_own(thread):
                held_threads[thread] = Held(team, name_of(work_of(thread)[0]))
        atexit.register(held_threads.setdefault, threading.main_thread(), Held(team))


def hold_too(thread: threading.Thread, sandbox: Held) -> None:
    for one in list(held_threads):
        if one.ident and not one.is_alive():
            held_threads.pop(one, None)
    if is_apps_own(thread):
        held_threads[thread] = sandbox


def _submit(original: Method, pool: Any, work: Method, /, *arguments: Any, **options: Any) -> Any:
    if not (held_threads and isinstance(sandbox := sandbox_of(), Held)):
        return original(pool, work, *arguments, **options)

    def held() -> Any:
        held_threads[threading.current_thread()] = sandbox
        try:
            return work(*arguments, **options)
        finally:
            del held_threads[threading.current_thread()]

    return original(pool, held)


def _put(original: Method, queue: Any, /, *arguments: Any, **options: Any) -> Any:
    if held_threads and isinstance(queue, Hashable) and not sandbox_of():
        _wanted_queues.add(queue)
    return original(queue, *arguments, **options)


def _take(original: Method, queue: Any) -> Any:
    if _wanted_queues and isinstance(queue, Hashable):
        _is_wanted.set(queue in _wanted_queues)
    return original(queue)


def _schedule(original: Method, /, *arguments: Any, **options: Any) -> Any:
    with holding(_is_wanted, bool(held_threads) and not sandbox_of()):
        return original(*arguments, **options)


WRAPPERS: dict[str, Method] = {
    "concurrent.futures.thread: ThreadPoolExecutor: submit": _submit,
    "queue: Queue: put": _put,
    "queue: Queue PriorityQueue: _get": _take,
    "asyncio: BaseEventLoop: call_soon_threadsafe": _schedule,
}
