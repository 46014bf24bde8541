"""In a command that does no live work, holding back the workers that its runs may feed."""

import threading
from collections.abc import Sequence
from types import MethodType
from typing import Any

from mapl_flow.core.variables import holding
from mapl_flow.runtime.effects.code_values import Work, function_in, name_of, work_of
from mapl_flow.runtime.job_scope import held_code, held_threads, held_work, sandbox_of
from mapl_flow.runtime.run_threads import is_apps_own
from mapl_flow.runtime.sandbox.guard import Sandbox
from mapl_flow.runtime.scopes import RunningTeam
from mapl_flow.runtime.wrapping import Method


class Held(Sandbox):
    """The worker counts as a node."""

    def __init__(self, name: str, team: RunningTeam) -> None:
        super().__init__()
        self._name, self._team = name, team

    def for_effect(self, effect: str, nodes: Sequence[str], teams: Sequence[RunningTeam]) -> None:
        super().for_effect(effect, [self._name], [self._team])


def hold(work: Work, team: RunningTeam) -> None:
    """A thread goes by itself, as another may run the same function."""
    held = Held(name_of(work[0]), team)
    threads = [one for one in threading.enumerate() if _is_same(work_of(one), work)]
    for thread in threads:
        held_threads.setdefault(thread, held)
    # A timer may have started the next one already.
    if (function := function_in(work)) and all(isinstance(one, threading.Timer) for one in threads):
        held_code.setdefault(id(function.__code__), (function.__code__, held))


def _is_same(one: Work, other: Work) -> bool:
    is_alike = one[0] is other[0] or (type(one[0]) is type(other[0]) is MethodType and one[0] == other[0])
    return is_alike and one[1] is other[1] and (one[2] is other[2] or not (one[2] or other[2]))


def _held_here() -> Held | None:
    return sandbox if (held_code or held_threads) and isinstance(sandbox := sandbox_of(), Held) else None


def _start(original: Method, thread: threading.Thread) -> None:
    if (sandbox := _held_here()) and is_apps_own(thread):
        for ended in [one for one in list(held_threads) if one.ident and not one.is_alive()]:
            held_threads.pop(ended, None)
        held_threads[thread] = sandbox
    original(thread)


def _pass_on(original: Method, /, *arguments: Any, **options: Any) -> Any:
    if not (sandbox := _held_here()):
        return original(*arguments, **options)
    with holding(held_work, sandbox):
        return original(*arguments, **options)


WRAPPERS: dict[str, Method] = {
    "threading: Thread: start": _start,
    "concurrent.futures.thread: ThreadPoolExecutor: submit": _pass_on,
    "asyncio: BaseEventLoop: create_task call_soon_threadsafe": _pass_on,
}
