"""Reading from a thread's code whether it is a worker that polls, and which lists it takes its work from."""

import ast
import inspect
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any, NamedTuple

from pydantic import BaseModel

from mapl_flow.core.process.code_text import path_of, text_of
from mapl_flow.core.process.own_code import workers_files
from mapl_flow.runtime.effects.changes import ADDING
from mapl_flow.runtime.effects.clients import is_unknown_library
from mapl_flow.runtime.effects.code_values import (
    Names,
    Place,
    Work,
    calls_from,
    enter,
    function_of,
    last_name,
    place_of,
    value_of,
    work_of,
)
from mapl_flow.runtime.effects.reach import dictionaries_of, is_apps_function

FILLING = (*ADDING, "add", "update", "setdefault")
TAKING = ("pop", "popleft", "popitem", "clear", "remove", "discard")
THREADS = ("Thread", "Timer")
_SIGNALS = (threading.Event, threading.Condition, type(threading.Lock()), type(threading.RLock()))


class Polling(NamedTuple):
    # Of the lists that it takes from.
    places: list[Place]
    # The lines at which the thread waits between two looks.
    rests: set[tuple[CodeType, int]]
    # For each loop that waits and has no end of its own: whether nobody has stopped it yet.
    endless: list[Callable[[], bool]]
    # As `places`, with the dictionaries and sets that it takes from.
    takes: tuple[Place, ...] = ()
    # Whether its function was given something that may be one run's, such as an order's id.
    has_data: bool = False
    # The ids of all that it was given, except what it takes from, signals and settings.
    given: frozenset[int] = frozenset()


def polling_of(thread: threading.Thread) -> Polling | None:
    _adopt_if_polling(work := work_of(thread))
    return polling_in(*work)


def _adopt_if_polling(work: Work) -> None:
    """A library's file is read as the app's from now on, if this takes work from something there."""
    code = getattr(work[0], "__code__", None)
    if code and code.co_filename not in workers_files and is_unknown_library(str(work[0].__module__)):
        workers_files.add(code.co_filename)
        if not getattr(polling_in(*work), "takes", None):
            workers_files.discard(code.co_filename)


def polling_in(*work: Any) -> Polling | None:
    """A thread polls a list if it takes from that, and sleeps in a `while` loop or sets a timer.

    One that it also adds to is a pool or a window of recent calls, unless it only does so after an error.
    """
    repeats = False
    if not (first := enter(*work)):
        return None
    found = Polling([], set(), [])
    filled: list[Any] = []
    waited: set[str] = set()
    for code, names, nodes in calls_from(work):
        on_error = {one for node in nodes if isinstance(node, ast.ExceptHandler) for one in ast.walk(node)}
        for node in nodes:
            match node:
                case ast.While():
                    waits = [one for one in ast.walk(node) if isinstance(one, ast.Call) and _waits(one)]
                    found.rests.update((code, one.lineno) for one in waits)
                    waited |= {one.id for call in waits for one in call.args if isinstance(one, ast.Name)}
                    if waits and (goes_on := _if_endless(node, names)):
                        found.endless.append(goes_on)
                case ast.Attribute(items, name) if name in FILLING and node not in on_error:
                    filled.append(value_of(items.value if isinstance(items, ast.Subscript) else items, names))
                case ast.For():
                    filled += [value_of(one, names) for one in _gone_through(node, FILLING, on_error)]
                case ast.Subscript(items, key, ast.Store()) if node not in on_error:
                    filled += [] if isinstance(key, ast.Slice) else [value_of(items, names)]
                case ast.Call(function):
                    repeats |= value_of(function, names) is threading.Timer
            found.places.extend(filter(None, (place_of(one, names) for one in taken_from(node, code))))
    taken = [
        (holder, key)
        for holder, key in found.places
        if issubclass(type(holder.get(key)), list | deque | dict | set)
        and id(holder.get(key)) not in map(id, filled)
    ]
    lists = [(holder, key) for holder, key in taken if issubclass(type(holder.get(key)), list | deque)]
    named = first[1].keys() & {*first[0].co_varnames, *first[0].co_freevars}
    own = {name: first[1][name].get(name) for name in named}
    given = [own[name] for name in named - waited - _settings_of(first[0])] + _not_named(*work)
    # A model that holds its list is no order.
    holders = {id(holder) for holder, _ in taken}
    data = {
        name
        for name, one in own.items()
        if _is_data(one) and holders.isdisjoint(map(id, dictionaries_of(one)))
    }
    found = found._replace(
        places=lists,
        takes=tuple(taken),
        has_data=bool(data - waited),
        given=frozenset(id(one) for one in given if not _is_everyones(one, taken)),
    )
    return found if found.endless or (taken and (found.rests or repeats)) else None


def polled_names(reached: Sequence[Any]) -> set[str]:
    """If the app's functions among these may start a thread that polls: what they take from, or give one."""
    functions = [one for one in reached if is_apps_function(one)]
    texts = {one.__code__: text_of(one.__code__) for one in functions}
    reads = {name for text in texts.values() for name in text.reads}
    kinds = [one if type(one) is type else type(one) for one in reached]
    if not (reads & {".Thread", ".Timer"} or any(issubclass(kind, threading.Thread) for kind in kinds)):
        return set()
    nodes = [(one, code) for code, text in texts.items() for one in text.nodes()]
    has_timers = ".Timer" in reads or any(kind is threading.Timer for kind in kinds)
    if not (has_timers or any(map(loops_and_waits, texts))):
        return set()
    taken = [one for node, code in nodes if code.co_name != "__init__" for one in taken_from(node, code)]
    names = set(map(last_name, taken))
    for node, _ in nodes:
        match node:
            case ast.Call(function) if last_name(function) in THREADS:
                names.update(map(last_name, ast.walk(node)))
            case ast.Assign([target], value) if last_name(target) in names - {""}:
                names.add(last_name(value))
    return names - {""}


def goes_on(work: Work) -> bool:
    """A thread that neither loops nor waits does only what it was started for."""
    return any(
        isinstance(node, ast.While) or (isinstance(node, ast.Call) and (_waits(node) or is_timer(node)))
        for *_, nodes in calls_from(work)
        for node in nodes
    )


def loops_and_waits(code: CodeType) -> bool:
    loops = (one for one in text_of(code).nodes() if isinstance(one, ast.While))
    return any(isinstance(one, ast.Call) and _waits(one) for loop in loops for one in ast.walk(loop))


def is_timer(call: ast.Call) -> bool:
    return last_name(call.func) == "Timer"


def _settings_of(code: CodeType) -> set[str]:
    """The parameters that it uses only once for each item that waits, as `host` in a loop `while batch`."""
    nodes = list(text_of(code).nodes())
    within: set[ast.AST] = set()
    for loop in (one for one in nodes if isinstance(one, ast.While)):
        body = [one for statement in loop.body for one in ast.walk(statement)]
        taken = {last_name(one) for node in body for one in taken_from(node, code)} - {""}
        if not taken.isdisjoint(map(last_name, ast.walk(loop.test))):
            within.update(body)
    outside = {one.id for one in nodes if isinstance(one, ast.Name) and one not in within}
    return set(code.co_varnames[: code.co_argcount]) - outside


def _not_named(work: Any, *given: Any) -> list[Any]:
    """What may hold values that `enter` has no name for, such as the default in `def send(order=order)`."""
    if not (function := function_of(work)):
        return [work]
    is_inner = "<locals>" in function.__qualname__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()] * is_inner
    takes_more = function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return [*defaults, *(filter(None, given) if takes_more else ())]


def _is_everyones(value: Any, taken: Sequence[Place]) -> bool:
    if function := function_of(value):
        return function is value and not function.__closure__ and not _not_named(function)
    return value is None or type(value) in (bool, *_SIGNALS) or any(value is at.get(key) for at, key in taken)


def _is_data(value: Any) -> bool:
    return type(value) is not bool and issubclass(type(value), str | int | dict | BaseModel)


def _if_endless(loop: ast.While, names: Names) -> Callable[[], bool] | None:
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
            if path_of(flag) not in changed and isinstance(event := value_of(flag, names), threading.Event):
                return lambda: not event.is_set()
        case ast.UnaryOp(ast.Not(), flag) | flag if path_of(flag) not in changed and place_of(flag, names):
            if not issubclass(type(value_of(flag, names)), list | deque | dict | set):
                return lambda: value_of(flag, names) is (flag is loop.test)
    return None


def taken_from(node: ast.AST, code: CodeType) -> list[ast.AST]:
    match node:
        case ast.Attribute(ast.Subscript(items) | items, name) if name in TAKING:
            return [items]
        case ast.Call(called, [items]) if last_name(called) == "heappop":
            return [items]
        case ast.For():
            return _gone_through(node, TAKING)
        case ast.Subscript(items, _, ast.Del()):
            return [items]
        # As in `batch, self.items = self.items, []`.
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            pairs = zip(targets, values, strict=False)
            return [one for target, value in pairs for one in _emptied(target, value, code)]
        case ast.Assign([target], value):
            return _emptied(target, value, code)
    return []


def _gone_through(loop: ast.For, methods: Sequence[str], but: Collection[ast.AST] = ()) -> list[ast.AST]:
    """The dictionary, if the loop calls one of these methods on each of its values."""
    parts = (one for one in ast.walk(loop) if isinstance(one, ast.Attribute) and one not in but)
    used = {last_name(one.value) for one in parts if one.attr in methods} - {""}
    if used.isdisjoint(map(last_name, ast.walk(loop.target))):
        return []
    views = (one for one in ast.walk(loop.iter) if isinstance(one, ast.Attribute))
    return [one.value for one in views if one.attr in ("items", "values")]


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


def _waits(call: ast.Call) -> bool:
    return last_name(call.func) in ("sleep", "wait", "wait_for")
