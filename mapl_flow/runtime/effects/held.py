"""In a command that does no live work, holding back the workers that its runs may feed."""

from collections.abc import Sequence
from typing import Any

from mapl_flow.core.variables import holding
from mapl_flow.runtime.effects.code_values import Work, function_in, name_of
from mapl_flow.runtime.job_scope import held_code, held_work, sandbox_of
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
    if function := function_in(work):
        held_code.setdefault(id(function.__code__), (function.__code__, Held(name_of(work[0]), team)))


def is_held(work: Work) -> bool:
    return id(getattr(function_in(work), "__code__", None)) in held_code


def let_go(work: Work) -> None:
    if function := function_in(work):
        held_code.pop(id(function.__code__), None)


def _pass_on(original: Method, /, *arguments: Any, **options: Any) -> Any:
    if not (held_code and isinstance(sandbox := sandbox_of(), Held)):
        return original(*arguments, **options)
    with holding(held_work, sandbox):
        return original(*arguments, **options)


WRAPPERS: dict[str, Method] = {
    "threading: Thread: start": _pass_on,
    "concurrent.futures.thread: ThreadPoolExecutor: submit": _pass_on,
    "asyncio: BaseEventLoop: create_task call_soon_threadsafe": _pass_on,
}
