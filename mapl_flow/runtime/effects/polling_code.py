"""Reading from a thread's code whether it is a worker that polls, and which lists it takes its work from."""

import ast
import inspect
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from pydantic import BaseModel

from mapl_flow.core.process.code_text import path_of, text_of
from mapl_flow.runtime.effects.reach import is_apps_function

ADDING = ("append", "appendleft", "extend", "extendleft", "insert")
_FILLING = (*ADDING, "add", "update", "setdefault")
_TAKING = ("pop", "popleft", "popitem", "clear", "remove", "discard")
_THREADS = ("Thread", "Timer")
_MOST_FUNCTIONS = 50

_Names = dict[str, dict[str, Any]]


class Polling(NamedTuple):
    name: str
    # The dictionary that holds each list, and its key there.
    places: list[tuple[dict[str, Any], str]]
    # The lines at which the thread waits between two looks.
    rests: set[tuple[CodeType, int]]
    # For each loop that waits and has no end of its own: whether nobody has stopped it yet.
    endless: list[Callable[[], bool]]
    # As `places`, with the dictionaries and sets that it takes from.
    takes: tuple[tuple[dict[str, Any], str], ...] = ()
    # Whether its function was given something that may be one run's, such as an order's id.
    has_data: bool = False


def polling_of(thread: threading.Thread) -> Polling | None:
    """A thread polls a list if it takes from that, and sleeps in a `while` loop or sets a timer.

    One that it also adds to is a pool or a window of recent calls, unless it only does so after an error.
    """
    calls, repeats = [_work_of(thread)], False
    if not (first := _enter(*calls[0])):
        return None
    found = Polling(first[0].co_name, [], set(), [])
    filled: list[Any] = []
    own = first[1].keys() & {*first[0].co_varnames, *first[0].co_freevars}
    data = {name for name in own if _is_data(first[1][name][name])}
    # The list grows meanwhile.
    for call in islice(calls, _MOST_FUNCTIONS):
        if not (entered := _enter(*call)):
            continue
        code, names = entered
        nodes = list(ast.walk(text_of(code).node or ast.Pass()))
        on_error = {one for node in nodes if isinstance(node, ast.ExceptHandler) for one in ast.walk(node)}
        for node in nodes:
            match node:
                case ast.While():
                    waits = [one for one in ast.walk(node) if isinstance(one, ast.Call) and _waits(one)]
                    found.rests.update((code, one.lineno) for one in waits)
                    data -= {one.id for call in waits for one in call.args if isinstance(one, ast.Name)}
                    if waits and (goes_on := _if_endless(node, names)):
                        found.endless.append(goes_on)
                case ast.Assign([ast.Name(name)], value) if name in code.co_varnames:
                    names.setdefault(name, {name: _value(value, names)})
                case ast.Attribute(items, name) if name in _FILLING and node not in on_error:
                    filled.append(_value(items, names))
                case ast.Subscript(items, key, ast.Store()) if node not in on_error:
                    filled += [] if isinstance(key, ast.Slice) else [_value(items, names)]
                case ast.Call(function, given):
                    repeats |= (called := _value(function, names)) is threading.Timer
                    if _function_of(called) and not any(called == one[0] for one in calls):
                        calls.append((called, [_value(one, names) for one in given], {}))
            found.places.extend(filter(None, (_place(one, names) for one in _taken_from(node, code))))
    taken = [
        (holder, key)
        for holder, key in found.places
        if issubclass(type(holder.get(key)), list | deque | dict | set)
        and id(holder[key]) not in map(id, filled)
    ]
    lists = [(holder, key) for holder, key in taken if issubclass(type(holder[key]), list | deque)]
    found = found._replace(places=lists, takes=tuple(taken), has_data=bool(data))
    return found if found.endless or (taken and (found.rests or repeats)) else None


def polled_names(reached: Sequence[Any]) -> set[str]:
    """If the app's functions among these may start a thread that polls: what they take from, or give one."""
    functions = [one for one in reached if is_apps_function(one)]
    texts = {one.__code__: text_of(one.__code__) for one in functions}
    reads = {name for text in texts.values() for name in text.reads}
    kinds = [one if type(one) is type else type(one) for one in reached]
    if not (reads & {".Thread", ".Timer"} or any(issubclass(kind, threading.Thread) for kind in kinds)):
        return set()
    nodes = [(one, code) for code, text in texts.items() for one in ast.walk(text.node or ast.Pass())]
    looped = (one for loop, _ in nodes if isinstance(loop, ast.While) for one in ast.walk(loop))
    has_timers = ".Timer" in reads or any(kind is threading.Timer for kind in kinds)
    if not (has_timers or any(isinstance(one, ast.Call) and _waits(one) for one in looped)):
        return set()
    taken = [one for node, code in nodes if code.co_name != "__init__" for one in _taken_from(node, code)]
    names = set(map(_last_name, taken))
    for node, _ in nodes:
        match node:
            case ast.Call(function) if _last_name(function) in _THREADS:
                names.update(map(_last_name, ast.walk(node)))
            case ast.Assign([target], value) if _last_name(target) in names - {""}:
                names.add(_last_name(value))
    return names - {""}


def started_names(reached: Sequence[Any]) -> set[str]:
    """Those of the app's functions among these that one of them gives to a thread."""
    codes = [one.__code__ for one in reached if is_apps_function(one)]
    nodes = [one for code in codes for one in ast.walk(text_of(code).node or ast.Pass())]
    starts = (one for one in nodes if isinstance(one, ast.Call) and _last_name(one.func) in _THREADS)
    given = {_last_name(one) for start in starts for one in ast.walk(start)}
    return given & {one.name for one in nodes if isinstance(one, ast.FunctionDef)}


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))


def _is_data(value: Any) -> bool:
    return type(value) is not bool and issubclass(type(value), str | int | dict | BaseModel)


def _if_endless(loop: ast.While, names: _Names) -> Callable[[], bool] | None:
    """A loop that retries one payment, or waits for one order, ends itself. A worker's never does."""
    body = [one for statement in loop.body for one in ast.walk(statement)]
    inner = {one for node in body if isinstance(node, ast.While | ast.For) for one in ast.walk(node)}
    if any(isinstance(one, ast.Return) or (isinstance(one, ast.Break) and one not in inner) for one in body):
        return None
    changed = {path_of(one) for one in body if isinstance(getattr(one, "ctx", None), ast.Store)}
    changed |= {path_of(one.value) for one in body if isinstance(one, ast.Attribute) and one.attr == "set"}
    match loop.test:
        case ast.Constant(True | 1):
            return lambda: True
        case ast.UnaryOp(ast.Not(), ast.Call(ast.Attribute(flag, "is_set" | "wait"))):
            if path_of(flag) not in changed and isinstance(event := _value(flag, names), threading.Event):
                return lambda: not event.is_set()
        case ast.UnaryOp(ast.Not(), flag) | flag if path_of(flag) not in changed and _place(flag, names):
            return lambda: _value(flag, names) is (flag is loop.test)
    return None


def _work_of(thread: Any) -> tuple[Any, Any, Any]:
    if isinstance(thread, threading.Timer):
        return thread.function, thread.args, thread.kwargs
    # A thread keeps its target under no public name.
    if (own := vars(thread).copy()).get("_target") is not None:
        return own["_target"], own.get("_args", ()), own.get("_kwargs", {})
    return MethodType(type(thread).run, thread), (), {}


def _function_of(work: Any) -> FunctionType | None:
    """If it is the app's own."""
    function = work.__func__ if type(work) is MethodType else work
    return function if is_apps_function(function) else None


def _enter(work: Any, arguments: Any, options: Any) -> tuple[CodeType, _Names] | None:
    """Its code, and for each name in that the dictionary which holds its value."""
    while type(work) is partial:
        work, arguments, options = work.func, (*work.args, *arguments), {**work.keywords, **options}
    if not (function := _function_of(work)):
        return None
    code, own = function.__code__, dict(options)
    given = [work.__self__, *arguments] if type(work) is MethodType else arguments
    own |= zip(code.co_varnames[: code.co_argcount], given, strict=False)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            own[name] = cell.cell_contents
    return code, dict.fromkeys(
        set(code.co_names) - set(code.co_varnames), function.__globals__
    ) | dict.fromkeys(own, own)


def _taken_from(node: ast.AST, code: CodeType) -> list[ast.AST]:
    match node:
        case ast.Attribute(items, name) if name in _TAKING:
            return [items]
        case ast.Subscript(items, _, ast.Del()):
            return [items]
        # As in `batch, self.items = self.items, []`.
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            pairs = zip(targets, values, strict=False)
            return [one for target, value in pairs for one in _emptied(target, value, code)]
        case ast.Assign([target], value):
            return _emptied(target, value, code)
    return []


def _emptied(target: ast.AST, value: ast.AST, code: CodeType) -> list[ast.AST]:
    """A thread that only fetches a list anew takes nothing from it."""
    if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Slice):
        target = target.value
    elif isinstance(target, ast.Name) and target.id in code.co_varnames:
        return []
    match value:
        case ast.List([]) | ast.Dict([]) | ast.Call(ast.Name("list" | "deque" | "dict" | "set"), []):
            return [target]
        case ast.Call(ast.Attribute(_, "deque"), []):
            return [target]
    # What is left of it, as in `items = items[10:]`.
    return [target] if path_of(target) in map(path_of, ast.walk(value)) else []


def _place(node: ast.AST | None, names: _Names) -> tuple[dict[str, Any], str] | None:
    match node:
        case ast.Name(name) if name in names:
            return names[name], name
        case ast.Attribute(holder, name) if (owner := _value(holder, names)) is not None:
            with suppress(AttributeError):
                if name in (held := object.__getattribute__(owner, "__dict__")):
                    return held, name
            found = inspect.getattr_static(owner, name, None)
            is_bound = type(found) is FunctionType or inspect.ismemberdescriptor(found)
            return {name: getattr(owner, name, None) if is_bound else found}, name
    return None


def _value(node: ast.AST, names: _Names) -> Any:
    """None of the app's code is run for it."""
    return place[0].get(place[1]) if (place := _place(node, names)) else None


def _waits(call: ast.Call) -> bool:
    return _last_name(call.func) in ("sleep", "wait", "wait_for")
