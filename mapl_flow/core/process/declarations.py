"""The functions and classes that become tools or schemas, so that a model sees their docstrings and types."""

import ast
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from types import FunctionType, GenericAlias, ModuleType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from mapl_flow.core.process.assignments import bindings
from mapl_flow.core.process.code_text import hash_of, path_of
from mapl_flow.core.process.outside_reads import OutsideReads, callee

# The calls, and the arguments of any call, that make a tool or a schema of what they are given.
_CALLS = re.compile(
    r"bind_tools|with_structured_output|create_\w*(agent|supervisor)|tool|from_function|ToolNode"
    r"|convert_to_\w+|(Tool|Provider)Strategy|TypeAdapter|getdoc|getsource|signature|get_type_hints"
)
_KEYWORDS = re.compile(r"tools|functions|subagents|(\w+_)?schema|response_(format|model)|text_format")
_TYPING = ("typing", "typing_extensions")
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def shown_by(code: OutsideReads) -> tuple[set[str], list[tuple[FunctionType, _Definition]]]:
    """The names of the globals and attributes that may hold them, and those defined within a function."""
    left = [(own, one) for own, node in code.nodes for one in _shown_in(node)]
    given = defaultdict(list, {key: list(found) for key, found in code.given.items()} if left else {})
    for own, node in code.nodes if left else ():
        for target, value in bindings(node.body) if isinstance(node, _Definition) else ():
            path = path_of(target) if target else (value.name,)
            is_local = len(path) == 1 and path[0] not in own.__globals__
            given[own if is_local else None, "".join(path[-1:])].append((own, value))
    names: set[str] = set()
    defined, seen = [], set()
    # The list grows meanwhile.
    for own, node in left:
        if (own, node) in seen:
            continue
        seen.add((own, node))
        inner = list(ast.iter_child_nodes(node))
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                defined.append((own, node))
                inner = _types_in(node)
            case ast.Name(name) | ast.Attribute(_, name):
                names.add(name)
                left += [*given[own, name], *given[None, name]]
            case ast.Call(called, arguments, keywords):
                left += given[None, f"{callee(node)}()"]
                inner = [*arguments, *keywords, *([called.value] if type(called) is ast.Attribute else ())]
            case ast.Subscript(holder):
                inner = [holder]
        left += [(own, one) for one in inner]
    return names, defined


def _shown_in(node: ast.AST) -> list[Any]:
    match node:
        case ast.Call(_, arguments, keywords) if _CALLS.fullmatch(callee(node)):
            return [*arguments, *(one for one in keywords if one.arg in (None, "func", "coroutine"))]
        case ast.keyword(str(name), value) if _KEYWORDS.fullmatch(name) and name != "state_schema":
            return [value]
        case ast.Attribute(value, "__doc__" | "__annotations__"):
            return [value]
        # As a pydantic model outside a function always counts by its schema.
        case ast.ClassDef(_, bases) if ("BaseModel",) in (path_of(base)[-1:] for base in bases):
            return [node]
    return []


def _annotations(node: _Definition) -> list[ast.expr]:
    fields = node.body if isinstance(node, ast.ClassDef) else ast.walk(node.args)
    return [found for one in fields if (found := getattr(one, "annotation", None))]


def _types_in(node: _Definition) -> list[ast.AST]:
    within = (one for whole in (*_annotations(node), *getattr(node, "bases", ())) for one in ast.walk(whole))
    return [one for one in within if isinstance(one, ast.Name | ast.Attribute)]


def as_written(node: _Definition, namespace: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What a definition within a function declares, and the globals that its annotations name."""
    named: dict[str, Any] = {}
    for path in map(path_of, _types_in(node)):
        scope = namespace
        for name in path[:-1]:
            scope = vars(scope[name]) if isinstance(scope.get(name), ModuleType) else {}
        named |= {name: scope[name] for name in path[-1:] if name in scope}
    return [(ast.get_docstring(node) or "").split(), hash_of(_annotations(node), frozenset())], named


def as_declared(value: Any) -> tuple[Any, ...]:
    """Nothing for a class with no fields."""
    hints: dict[str, Any] = {}
    # A type may have been imported only for a checker.
    with suppress(Exception):
        hints = value.__annotations__
        hints = get_type_hints(value, include_extras=True)
    if isinstance(value, type) and not (hints or issubclass(value, Enum)):
        return ()
    # Python gives a dataclass its signature for a docstring, in words that vary by version.
    said = "" if (text := str(value.__doc__ or "")).startswith(f"{value.__name__}(") else text
    fields = tuple((name, hint) for name, hint in hints.items() if name != "return")
    return value.__name__, " ".join(said.split()), fields, getattr(value, "__required_keys__", None)


def parts_of_type(value: Any) -> list[Any]:
    """Of a type such as `Literal["a"] | None`, whose class varies by version. Nothing for other values."""
    kind = type(value)
    module = value.__module__ if kind is FunctionType else kind.__module__
    if module not in _TYPING and not issubclass(kind, GenericAlias | UnionType):
        return []
    origin = get_origin(value) or value
    parts = [getattr(origin, "__name__", "").replace("UnionType", "Union"), *get_args(value)]
    # What a `type` statement stands for is evaluated only now.
    with suppress(Exception):
        parts.append(origin.__value__)
    return parts
