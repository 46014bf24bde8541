"""A block is an exception, so a lock that only the lines after it release would stay taken."""

import ast
import asyncio
import threading
from collections.abc import Iterable, Iterator
from types import CodeType

from mapl_flow.runtime.effects.changes import names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.usage import Usage
from mapl_flow.runtime.effects.worker_code import is_harmless

_LOCKS = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Semaphore, threading.Condition),
    *(asyncio.Lock, asyncio.Semaphore, asyncio.Condition),
)
_OF_TEXT = set(dir(str)) - {"replace"}


def exposed_locks(graph: Usage) -> Iterator[tuple[CodeType, str]]:
    """Each function that takes a shared one and may then be blocked, with the lock's name."""
    for code, nodes in graph.nodes.items():
        for taking in _uses(nodes, "acquire"):
            name = last_name(taking.value)
            values = graph.values_of(names_of(taking.value, code))
            releases = (one.lineno for one in _uses(nodes, "release") if last_name(one.value) == name)
            held = range(taking.lineno, max(releases, default=0) + 1)
            calls = (one for one in nodes if isinstance(one, ast.Call) and one.lineno in held)
            calls = (one for one in calls if last_name(one.func) not in _OF_TEXT)
            if held:
                may_end = not all(is_harmless(one, {}) for one in calls)
            else:
                # A semaphore that another function releases is a signal.
                values = [one for one in values if "Semaphore" not in type(one).__name__]
                may_end = name in _released_in(one for _, one in graph.all_nodes())
            if may_end and any(issubclass(type(one), _LOCKS) for one in values) and name not in _sure(graph):
                yield code, name


def _sure(graph: Usage) -> set[str]:
    """The locks that are released after an error too."""
    parts: list[ast.AST] = []
    for _, node in graph.all_nodes():
        match node:
            case ast.Try(finalbody=last):
                parts += last
            case ast.ExceptHandler(None | ast.Name("Exception" | "BaseException")):
                parts.append(node)
            case ast.Call(ast.Attribute(_, "add_done_callback" | "callback")):
                parts.append(node)
            case ast.FunctionDef("__exit__") | ast.AsyncFunctionDef("__aexit__"):
                parts.append(node)
    nodes = [one for part in parts for one in ast.walk(part)]
    called = {last_name(one.func) for one in nodes if isinstance(one, ast.Call)}
    nodes += (one for code, one in graph.all_nodes() if code.co_name in called)
    return _released_in(nodes)


def _released_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {last_name(one.value) for one in _uses(nodes, "release")}


def _uses(nodes: Iterable[ast.AST], method: str) -> Iterator[ast.Attribute]:
    return (one for one in nodes if isinstance(one, ast.Attribute) and one.attr == method)
