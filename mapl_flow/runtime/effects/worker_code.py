"""What a worker's code says of it: whether it can have an effect, and what it takes all its work from."""

import ast
import asyncio
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from queue import Queue
from types import CodeType
from typing import TypeGuard

from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.effects.code_values import Names, Work, calls_from, function_of, last_name, value_of
from mapl_flow.runtime.effects.polling_code import taken_from
from mapl_flow.runtime.effects.usage import Usage, containers_in

# All that a cache's cleaner calls, a thread that logs some figures, or a handler that reloads or shuts down.
_OF_CONTAINERS = ("append", "pop", "popleft", "popitem", "clear", "remove", "discard")
_HARMLESS = re.compile(
    r"get|items|keys|values|copy|next|iter|is_\w+|\w*expired|collect|a?close|shutdown|dispose"
    r"|list|tuple|dict|str|int|float|len|range|sorted|min|max|sum|mean|median|round|any|all|enumerate|zip"
    r"|format|dumps|join|split|strip|lower|upper|startswith|endswith|isoformat|strftime"
    r"|sleep|wait|acquire|release|Timer|start|time|monotonic|now|utcnow|timedelta|total_seconds"
    r"|Path|read_text|loads|exit|SystemExit|KeyboardInterrupt"
    r"|print|getLogger|debug|info|warning|error|exception"
)


def may_act(work: Work, codes: Iterable[CodeType]) -> bool:
    """`codes` are the app's functions that it may run. One of those may have a harmless name."""
    methods = ((code, one) for code in codes if code.co_argcount for one in text_of(code).nodes())
    own = {code.co_name for code, one in methods if isinstance(one, ast.Call) and not is_harmless(one, {})}
    calls = (one for one in _calls_in(work) if not function_of(value_of(one[0].func, one[1])))
    return any(last_name(call.func) in own or not is_harmless(call, names) for call, names in calls)


def _calls_in(work: Work) -> Iterator[tuple[ast.Call, Names]]:
    for _, names, nodes in calls_from(work):
        yield from ((one, names) for one in nodes if isinstance(one, ast.Call))


def is_harmless(call: ast.Call, names: Names) -> bool:
    if isinstance(call.func, ast.Attribute) and last_name(call.func.value) in ("stdout", "stderr"):
        return True
    if isinstance(call.func, ast.Attribute) and call.func.attr in _OF_CONTAINERS:
        return (owner := value_of(call.func.value, names)) is None or bool(list(containers_in([owner])))
    if isinstance(call.func, ast.Attribute) and call.func.attr in ("set", "update"):
        return type(value_of(call.func.value, names)) in (dict, threading.Event, asyncio.Event)
    return bool(_HARMLESS.fullmatch(last_name(call.func))) and all(one.arg != "file" for one in call.keywords)


def is_queues_worker(work: Work) -> bool:
    """It wakes only when it is sent an item, and then belongs to the sender."""
    for call, names in _calls_in(work):
        match call:
            case ast.Call(ast.Attribute(queue, "get"), [], []) | ast.Call(
                _, [ast.Attribute(queue, "get"), _]
            ):
                if issubclass(type(value_of(queue, names)), Queue):
                    return True
    return False


def buffers(codes: Collection[CodeType], not_live: Callable[[], Usage]) -> Iterator[tuple[CodeType, str]]:
    """What is drained, if that may be left to a later run: one that finds it long enough, or is live."""
    if not (found := list(_drains(codes))):
        return
    nodes = [node for code in codes for node in text_of(code).nodes()]
    compared = (one for node in nodes if isinstance(node, ast.Compare) for one in ast.walk(node))
    measured = {last_name(one.args[0]) for one in compared if _is_length(one)}
    asks = "is_live" in map(last_name, nodes)
    for code, name, drain in found:
        # A loop may put back what it does not send.
        may_wait = asks and (
            isinstance(drain, ast.For | ast.While) or drain not in not_live().nodes.get(code, ())
        )
        if name in measured or may_wait:
            yield code, name


def drained(codes: Iterable[CodeType]) -> list[tuple[CodeType, str]]:
    """Each function that passes something on and empties it, with that thing's name."""
    return [(code, name) for code, name, _ in _drains(codes)]


def _drains(codes: Iterable[CodeType]) -> Iterator[tuple[CodeType, str, ast.AST]]:
    for code in codes:
        nodes = list(text_of(code).nodes())
        for node in nodes:
            for name in filter(None, map(last_name, _emptied_by(node, code))):
                if any(name == last_name(it) for one in nodes for it in _passed_on(one)):
                    yield code, name, node


def woken_by(codes: Iterable[CodeType]) -> Iterator[tuple[CodeType, str]]:
    """Each function with a loop that takes a turn only on a signal, with that signal's name."""
    for code in codes:
        loops = (one for one in text_of(code).nodes() if isinstance(one, ast.While))
        for node in (one for loop in loops for one in ast.walk(loop)):
            match node:
                case ast.Call(ast.Attribute(signal, "wait"), [], []):
                    yield code, last_name(signal)


def _emptied_by(node: ast.AST, code: CodeType) -> list[ast.AST]:
    """As a whole, and not by one item, as a pool is, or down to its newest ones."""
    match node:
        case ast.Attribute(items, "clear") | ast.Subscript(items, ast.Slice(None, None), ast.Del()):
            return [items]
        case ast.While(ast.Name() | ast.Attribute() as items):
            return [] if any(isinstance(one, ast.Return | ast.Break) for one in ast.walk(node)) else [items]
        case ast.For(_, items, body):
            steps = (one for step in body if not isinstance(step, ast.If) for one in ast.walk(step))
            gone_through = set(map(last_name, ast.walk(items)))
            return [it for one in steps for it in taken_from(one, code) if last_name(it) in gone_through]
        case ast.Assign(_, value) if not isinstance(value, ast.Subscript | ast.ListComp | ast.BinOp):
            return taken_from(node, code)
    return []


def _is_length(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and last_name(node.func) == "len" and bool(node.args)


def _passed_on(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.Call(_, arguments, options) if not _is_length(node):
            return [*arguments, *(one.value for one in options)]
        case ast.For(_, items) | ast.comprehension(_, items) | ast.While(items):
            return list(ast.walk(items))
        case ast.Assign(_, value):
            return [part for part in ast.walk(value) if isinstance(part, ast.Name | ast.Attribute)]
    return []
