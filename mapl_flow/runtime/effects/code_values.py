"""What the names in one of the app's functions stand for, found without running any of its code."""

import ast
import inspect
import threading
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.effects.reach import dictionaries_of, is_apps_function


@dataclass(eq=False)
class _Field:
    """A closure's variable or a slot. It is read anew each time, as from a dictionary with one key."""

    owner: Any
    descriptor: Any

    def get(self, _: str, /) -> Any:
        try:
            return self.descriptor.__get__(self.owner)
        except (AttributeError, ValueError):
            return None


Holder = Mapping[str, Any] | _Field
# What holds a variable, and its name there. Its value may be replaced at any time.
Place = tuple[Holder, str]
Names = dict[str, Holder]
# A function, its arguments and its keyword arguments.
Work = tuple[Any, Any, Any]
_MOST_FUNCTIONS = 50


def work_of(thread: Any) -> Work:
    if isinstance(thread, threading.Timer):
        return thread.function, thread.args, thread.kwargs
    # A thread keeps its target under no public name.
    if (own := vars(thread).copy()).get("_target") is not None:
        return own["_target"], own.get("_args", ()), own.get("_kwargs", {})
    return MethodType(type(thread).run, thread), (), {}


def function_of(work: Any) -> FunctionType | None:
    """If it is the app's own."""
    function = work.__func__ if type(work) is MethodType else work
    if type(function) is FunctionType:
        # From within a library's decorator.
        function = inspect.unwrap(function, stop=is_apps_function)
    return function if is_apps_function(function) else None


def function_in(work: Work) -> FunctionType | None:
    function = work[0]
    while type(function) is partial:
        function = function.func
    return function_of(function)


def name_of(work: Any) -> str:
    """A subclass of `Thread` goes by its own name."""
    while type(work) is partial:
        work = work.func
    *outer, name = work.__qualname__.split(".")
    return str(outer[-1] if name == "run" and outer[-1:] not in ([], ["<locals>"]) else name)


def enter(work: Any, arguments: Any, options: Any) -> tuple[CodeType, Names] | None:
    """Its code, and for each name in that what holds its value."""
    while type(work) is partial:
        work, arguments, options = work.func, (*work.args, *arguments), {**work.keywords, **options}
    if not (function := function_of(work)):
        return None
    code, own = function.__code__, dict(options)
    given = [work.__self__, *arguments] if type(work) is MethodType else arguments
    own |= zip(code.co_varnames[: code.co_argcount], given, strict=False)
    names: Names = dict.fromkeys(set(code.co_names) - set(code.co_varnames), function.__globals__)
    names.update(dict.fromkeys(own, own))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        names[name] = _Field(cell, CellType.cell_contents)
    return code, names


def calls_from(work: Work) -> Iterator[tuple[CodeType, Names, list[ast.AST]]]:
    """It, and the app's functions that it is sure to mean by its calls."""
    calls = [work]
    # The list grows meanwhile.
    for code, names in filter(None, (enter(*call) for call in islice(calls, _MOST_FUNCTIONS))):
        nodes = list(text_of(code).nodes())
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if name in code.co_varnames:
                    names.setdefault(name, {name: value_of(value, names)})
                case ast.Call(function, arguments):
                    called = value_of(function, names)
                    if function_of(called) and not any(called == one[0] for one in calls):
                        calls.append((called, [value_of(one, names) for one in arguments], {}))
        yield code, names, nodes


def place_of(node: ast.AST | None, names: Names) -> Place | None:
    match node:
        case ast.Name(name) if name in names:
            return names[name], name
        case ast.Attribute(holder, name) if (owner := value_of(holder, names)) is not None:
            return _holder_of(owner, name), name
    return None


def _holder_of(owner: Any, name: str) -> Holder:
    """None of the app's code is run to find it, or to read it."""
    kind = owner if issubclass(type(owner), type) else type(owner)
    own = [] if owner is kind else dictionaries_of(owner)
    for held in own:
        if name in held:
            return held
    found = inspect.getattr_static(kind, name, None)
    if type(found) in (classmethod, staticmethod):
        return {name: found.__get__(None, kind)}
    if owner is not kind and type(found) is FunctionType:
        return {name: MethodType(found, owner)}
    if owner is not kind and inspect.ismemberdescriptor(found):
        return _Field(owner, found)
    shared: list[Any] = [vars(base) for base in kind.__mro__]
    return ChainMap(*own, *shared)


def value_of(node: ast.AST, names: Names) -> Any:
    return place[0].get(place[1]) if (place := place_of(node, names)) else None


def last_name(node: ast.AST) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))
