"""What the names in one of the app's functions stand for, found without running any of its code."""

import ast
import inspect
import threading
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from mapl_flow.runtime.effects.reach import is_apps_function

Names = dict[str, dict[str, Any]]


def work_of(thread: Any) -> tuple[Any, Any, Any]:
    if isinstance(thread, threading.Timer):
        return thread.function, thread.args, thread.kwargs
    # A thread keeps its target under no public name.
    if (own := vars(thread).copy()).get("_target") is not None:
        return own["_target"], own.get("_args", ()), own.get("_kwargs", {})
    return MethodType(type(thread).run, thread), (), {}


def function_of(work: Any) -> FunctionType | None:
    """If it is the app's own."""
    function = work.__func__ if type(work) is MethodType else work
    return function if is_apps_function(function) else None


def enter(work: Any, arguments: Any, options: Any) -> tuple[CodeType, Names] | None:
    """Its code, and for each name in that the dictionary which holds its value."""
    while type(work) is partial:
        work, arguments, options = work.func, (*work.args, *arguments), {**work.keywords, **options}
    if not (function := function_of(work)):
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


def place_of(node: ast.AST | None, names: Names) -> tuple[dict[str, Any], str] | None:
    match node:
        case ast.Name(name) if name in names:
            return names[name], name
        case ast.Attribute(holder, name) if (owner := value_of(holder, names)) is not None:
            with suppress(AttributeError):
                if name in (held := object.__getattribute__(owner, "__dict__")):
                    return held, name
            found = inspect.getattr_static(owner, name, None)
            is_bound = type(found) is FunctionType or inspect.ismemberdescriptor(found)
            return {name: getattr(owner, name, None) if is_bound else found}, name
    return None


def value_of(node: ast.AST, names: Names) -> Any:
    return place[0].get(place[1]) if (place := place_of(node, names)) else None


def last_name(node: ast.AST) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))
