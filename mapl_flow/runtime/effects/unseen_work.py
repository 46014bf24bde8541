"""Refusing a job that could hand a worker its work in a way of which Python gives no sign."""

import ast
import inspect
import threading
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from langchain_core.tools import BaseTool

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.background import does_no_live_work
from mapl_flow.runtime.effects.code_values import enter, last_name, value_of, work_of
from mapl_flow.runtime.effects.polling_code import THREADS, Polling, filled_names, polling_in
from mapl_flow.runtime.effects.reach import is_apps_function, within_reach
from mapl_flow.runtime.sandbox.guard import line_to_paste
from mapl_flow.runtime.scopes import RunningTeam


def refuse_unseen_work(team: RunningTeam, running: Sequence[Polling]) -> list[Polling]:
    """Returns the workers that the graph may start."""
    reached = _outside_tools([team.plain, team.factory, team.input, team.output])
    ids, unseen = set(map(id, reached)), _added_to_unseen(reached)
    functions = list(filter(is_apps_function, reached))

    def is_reached(holder: dict[str, Any], key: str) -> bool:
        # By its name too, as the worker may have swapped it meanwhile.
        named = (one.__globals__ is holder and key in text_of(one.__code__).reads for one in functions)
        return id(holder) in ids or id(holder.get(key)) in ids or any(named)

    def refuse(worker: Polling, places: Iterable[tuple[dict[str, Any], str]], remedy: str) -> None:
        for key in (key for holder, key in places if is_reached(holder, key)):
            raise InputError(
                f'The graph can reach "{key}", from which the thread "{worker.name}" takes its work. '
                "What a replay or an evaluation puts there cannot be told from live work, and would be done. "
                f"{remedy} Or, if they put nothing there that matters, list the thread: "
                f"{line_to_paste('safe_nodes', worker.name, team.safe_nodes)}"
            )

    unstarted = list(_startable(reached))
    for worker in (*running, *unstarted):
        if worker.only_tidies or worker.name in team.safe_nodes:
            continue
        if worker.keeps:
            filled = filled_names({one.__code__ for one in functions} - worker.codes)
            refuse(worker, (one for one in worker.keeps if one[1] in filled), "Give it a `queue.Queue`.")
        # A command holds back such a worker as a whole.
        if not does_no_live_work.get():
            watched = {key for _, key in worker.places} - unseen
            others = (one for one in worker.takes if one[1] not in watched)
            refuse(worker, others, "Use a command such as `mapl-flow replay`, which does no live work.")
    return unstarted


def _outside_tools(starts: list[Any]) -> list[Any]:
    """A tool runs only if the user has vouched for it."""
    reached = list(within_reach(starts))
    tools = [one for one in reached if issubclass(type(one), BaseTool)]
    # A node that calls `tool.func` goes around the guard.
    reads = {name for one in filter(is_apps_function, reached) for name in text_of(one.__code__).reads}
    if reads & {".func", ".coroutine"}:
        return reached
    bodies = [vars(one).get(name) for one in tools for name in ("func", "coroutine")]
    return list(within_reach(starts, but=[*tools, *bodies]))


def _startable(reached: Sequence[Any]) -> Iterator[Polling]:
    """The polling threads among these that have not been started, and those that their code makes."""
    works: list[tuple[Any, Any, Any]] = []
    kinds = {id(type(one)): type(one) for one in reached}.items()
    for one in reached:
        if issubclass(type(one), threading.Thread):
            works += [] if one.ident else [work_of(one)]
        elif type(one) is type and issubclass(one, threading.Thread):
            works.append((one.run, (), {}))
        elif is_apps_function(one) and (starts := _starts_in(one.__code__)):
            own = {key for key, kind in kinds if inspect.getattr_static(kind, one.__name__, None) is one}
            owners = (it for it in reached if id(type(it)) in own)
            for starter in (one, *(MethodType(one, owner) for owner in owners)):
                works += [_work_given(start, starter) for start in starts]
    return filter(None, (polling_in(*work) for work in works))


def _starts_in(code: CodeType) -> list[ast.Call]:
    nodes = text_of(code).nodes()
    return [one for one in nodes if isinstance(one, ast.Call) and last_name(one.func) in THREADS]


def _work_given(start: ast.Call, starter: Any) -> tuple[Any, Any, Any]:
    entered, given = enter(starter, (), {}), {one.arg: one.value for one in start.keywords}
    assert entered
    code, names = entered
    target = given.get("target") or given.get("function") or [ast.Pass(), *start.args[1:2]][-1]
    work = value_of(target, names)
    for inner in (one for one in code.co_consts if type(one) is CodeType):
        if inner.co_name == ("<lambda>" if isinstance(target, ast.Lambda) else last_name(target)):
            cells = tuple(CellType(value_of(ast.Name(name), names)) for name in inner.co_freevars)
            work = FunctionType(inner, starter.__globals__, closure=cells)
    return work, [value_of(one, names) for one in getattr(given.get("args"), "elts", ())], {}


def _added_to_unseen(reached: Sequence[Any]) -> set[str]:
    """The names of what the app's functions among these add to by `+=` or `heappush`."""
    names = set()
    for function in filter(is_apps_function, reached):
        for node in text_of(function.__code__).nodes():
            match node:
                case ast.AugAssign(items):
                    names.add(last_name(items))
                case ast.Call(called, [items, _]) if last_name(called) == "heappush":
                    names.add(last_name(items))
    return names
