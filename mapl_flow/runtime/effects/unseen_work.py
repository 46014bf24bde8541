"""Refusing a job that could leave work for live code in a way of which Python gives no sign."""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import partial
from queue import Queue
from typing import Any, NoReturn, TypeGuard

from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.effects.changes import Change
from mapl_flow.runtime.effects.code_values import (
    Names,
    Work,
    calls_from,
    function_of,
    last_name,
    name_of,
    value_of,
)
from mapl_flow.runtime.effects.polling_code import Polling, emptied_by, polling_in
from mapl_flow.runtime.effects.reach import is_apps_function, within_reach
from mapl_flow.runtime.effects.usage import Usage, containers_in
from mapl_flow.runtime.effects.workers import running, unmade_owners, unstarted
from mapl_flow.runtime.sandbox.guard import line_to_paste
from mapl_flow.runtime.scopes import RunningTeam

# All that a cache's cleaner calls, or a thread that logs some figures.
_OF_CONTAINERS = ("append", "pop", "popleft", "popitem", "clear", "remove", "discard")
_HARMLESS = re.compile(
    r"get|items|keys|values|copy|next|iter|is_\w+|\w*expired"
    r"|list|tuple|dict|str|int|float|len|range|sorted|min|max|sum|mean|median|round|format"
    r"|sleep|wait|acquire|release|Timer|start|time|monotonic|now|utcnow|timedelta|total_seconds"
    r"|print|getLogger|debug|info|warning|error|exception"
)


def refuse_unseen_work(team: RunningTeam, watched: Sequence[Polling]) -> list[tuple[dict[str, Any], str]]:
    """Returns where the lists are kept that a worker will poll, once it has been started."""
    starts = [team.plain, team.factory, team.input, team.output]
    reached = list(within_reach(starts))
    if not any(map(is_apps_function, reached)):
        return []
    unmade = list(unmade_owners(reached))
    waiting = list(unstarted([*reached, *unmade]))
    places = [place for work in waiting for place in _lists_of(work, team)]
    workers, buffers = [*running(), *waiting], list(_buffers(reached))
    if not (buffers or any(map(_may_act, workers))):
        return places
    lists = {id(holder.get(key)) for holder, key in (*places, *(one for it in watched for one in it.places))}
    # A worker takes from its own list, also if the graph starts it.
    but = [*_vouched_for(reached, team), team, *(_unbound(work[0]) for work in workers)]
    graph = Usage([*starts, *unmade], but, is_live=False)
    graphs = [one for one in reached if issubclass(type(one), Pregel)]
    for work in (one for one in workers if name_of(one[0]) not in team.safe_nodes and _may_act(one)):
        for name in _handed_over(graph, Usage(work, [*graphs, team], is_live=True), work, lists):
            _refuse(team, name, name_of(work[0]), "uses outside any run", "Or give it a `queue.Queue`. ")
    filled = {name for it, name, how in graph.changed(graph.nodes) if how is Change.ADDED and it not in lists}
    for name, function in buffers:
        if name in filled and function not in team.safe_nodes:
            _refuse(team, name, function, "empties when it is full")
    return places


def _refuse(team: RunningTeam, thing: str, user: str, does: str, remedy: str = "") -> NoReturn:
    raise InputError(
        f'The graph may change "{thing}", which "{user}" {does}. What a replay or an evaluation leaves there '
        f"cannot be told from live work, and would be done. Change it only if is_live(). {remedy}"
        "Or use a command such as `mapl-flow replay`, which does no live work. "
        f'Or, if that change is harmless, list "{user}": {line_to_paste("safe_nodes", user, team.safe_nodes)}'
    )


def _lists_of(work: Work, team: RunningTeam) -> list[tuple[dict[str, Any], str]]:
    """A thread with an order of its own could only be blocked as it starts, which may leave a lock taken."""
    if not ((polling := polling_in(*work)) and polling.places):
        return []
    is_everyones = polling.endless or polling.given <= {id(getattr(work[0], "__self__", None))}
    if not (is_everyones or name_of(work[0]) in team.safe_nodes):
        _refuse(team, polling.places[0][1], name_of(work[0]), "empties beside work of its own")
    return polling.places


def _handed_over(graph: Usage, worker: Usage, work: Work, watched: set[int]) -> Iterator[str]:
    """What only the code that both run has to do with, such as a cache, is no work."""
    own_use = worker.used(worker.nodes.keys() - graph.nodes.keys())
    own_use |= set(map(id, containers_in([*work[1], *work[2].values()])))
    own_changes = graph.changed(graph.nodes.keys() - worker.nodes.keys())
    for changes, used in ((own_changes, worker.used()), (graph.changed(graph.nodes), own_use)):
        for thing, name, change in changes:
            if thing in used and not (change is Change.ADDED and thing in watched):
                yield name


def _vouched_for(reached: Sequence[Any], team: RunningTeam) -> list[Any]:
    """The safe nodes, and the tools, which run only if they are safe."""
    graphs = (one for one in reached if issubclass(type(one), Pregel))
    nodes = [node.bound for graph in graphs for name, node in graph.nodes.items() if name in team.safe_nodes]
    # A node that calls `tool.func` goes around the guard.
    reads = {name for one in filter(is_apps_function, reached) for name in text_of(one.__code__).reads}
    tools = [
        one for one in reached if issubclass(type(one), BaseTool) and not reads & {".func", ".coroutine"}
    ]
    return [*nodes, *tools, *(vars(one).get(name) for one in tools for name in ("func", "coroutine"))]


def _unbound(work: Any) -> Any:
    return _unbound(work.func) if type(work) is partial else function_of(work)


def _calls_in(work: Work) -> Iterator[tuple[ast.Call, Names]]:
    for _, names, nodes in calls_from(work):
        yield from ((one, names) for one in nodes if isinstance(one, ast.Call))


def _may_act(work: Work) -> bool:
    return not (all(_is_harmless(*one) for one in _calls_in(work)) or _is_queues_worker(work))


def _is_harmless(call: ast.Call, names: Names) -> bool:
    if function_of(value_of(call.func, names)):
        return True
    if isinstance(call.func, ast.Attribute) and call.func.attr in _OF_CONTAINERS:
        return (owner := value_of(call.func.value, names)) is None or bool(list(containers_in([owner])))
    return bool(_HARMLESS.fullmatch(last_name(call.func))) and all(one.arg != "file" for one in call.keywords)


def _is_queues_worker(work: Work) -> bool:
    """It wakes only when it is sent an item, and then belongs to the sender."""
    for call, names in _calls_in(work):
        match call:
            case ast.Call(ast.Attribute(queue, "get"), [], []) | ast.Call(
                _, [ast.Attribute(queue, "get"), _]
            ):
                if issubclass(type(value_of(queue, names)), Queue):
                    return True
    return False


def _buffers(reached: Sequence[Any]) -> Iterator[tuple[str, str]]:
    """Each list that runs fill until one finds it long enough, with the function that then passes it on."""
    codes = {one.__code__ for one in filter(is_apps_function, reached)}
    nodes = [(code, node) for code in codes for node in text_of(code).nodes()]
    compared = (one for _, node in nodes if isinstance(node, ast.Compare) for one in ast.walk(node))
    measured = {last_name(one.args[0]) for one in compared if _is_length(one)}
    for code, node in nodes:
        for name in measured.intersection(map(last_name, emptied_by(node, code))):
            if any(name in map(last_name, _passed_on(one)) for one in text_of(code).nodes()):
                yield name, code.co_name


def _is_length(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and last_name(node.func) == "len" and bool(node.args)


def _passed_on(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.Call(_, arguments, options) if not _is_length(node):
            return [*arguments, *(one.value for one in options)]
        case ast.For(_, items) | ast.comprehension(_, items) | ast.While(items):
            return [items]
        case ast.Assign(_, value):
            return [part for part in ast.walk(value) if isinstance(part, ast.Name | ast.Attribute)]
    return []
