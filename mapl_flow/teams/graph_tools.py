"""The tools and the code that a graph holds, found without running it."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from mapl_flow.core.process.own_code import count_as_app, is_users_file
from mapl_flow.teams.graph_io import Graph

# The packages whose objects hold an app's tools. Any other library's are left unopened.
_HOLDERS = ("langchain", "langgraph", "deepagents", "mapl_flow.teams")
_MOST_OBJECTS = 1_000_000


def tools_of(graph: Graph) -> list[BaseTool]:
    """Also those of its subgraphs, middleware and sub-agents, and those that a node's code names."""
    seen: dict[int, Any] = {}
    waiting: list[Any] = [graph.nodes]
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            waiting += _held_by(value)
    return [value for value in seen.values() if issubclass(type(value), BaseTool)]


def note_apps_code(graph: Graph, *functions: Any) -> None:
    """What defines its nodes is the app, installed or not. Where it has none of its own, its tools say."""
    graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True) if isinstance(inner, Pregel))]
    nodes = (node.bound for one in graphs for node in one.nodes.values())
    runnables = [step for node in nodes for step in getattr(node, "steps", [node])]
    tools = [tool for one in runnables for tool in getattr(one, "tools_by_name", {}).values()]
    for holders in (runnables, tools):
        held = (vars(one).get(name) for one in holders for name in ("func", "afunc", "coroutine"))
        found = list(filter(None, map(_function_behind, (*functions, *held))))
        for function in found:
            count_as_app(function.__code__.co_filename)
        if any(_is_users(function.__globals__) for function in found):
            return


def _function_behind(value: Any) -> FunctionType | None:
    while type(value) is partial:
        value = value.func
    if callable(value) and not inspect.isroutine(value := inspect.unwrap(value)):
        value = inspect.unwrap(type(value).__call__)
    value = value.__func__ if type(value) is MethodType else value
    return value if type(value) is FunctionType else None


def _held_by(value: Any) -> Iterator[Any]:
    # A proxy may run code when it is asked for its `__class__`.
    kind = type(value)
    if issubclass(kind, dict | list | tuple | set | frozenset):
        held = value.values() if issubclass(kind, dict) else value
        yield from (one for one in held if type(one) not in (str, int, float))
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif kind is partial:
        yield from (value.func, value.args, value.keywords)
    elif kind is FunctionType:
        yield from _used_by(value)
    elif not issubclass(kind, type | ModuleType | BaseLanguageModel):
        is_users = _is_users(vars(sys.modules.get(kind.__module__, sys)))
        if is_users:
            yield dict(vars(kind))
        if is_users or any(str(base.__module__).startswith(_HOLDERS) for base in kind.__mro__):
            yield getattr(value, "__dict__", None)
            yield from (getattr(value, name, None) for name in getattr(kind, "__slots__", ()))


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents
    if _is_users(function.__globals__):
        names = set(_names_in(function.__code__))
        for value in map(function.__globals__.get, names):
            yield value
            if type(value) is ModuleType and _is_users(vars(value)):
                yield from map(vars(value).get, names)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_users(module: dict[str, Any]) -> bool:
    return is_users_file(str(module.get("__name__")).partition(".")[0], module.get("__file__") or "")
