"""The statements that give a module's names their values, and which of those differ in each process."""

import ast
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any

from mapl_flow.core.process.code_text import FILLS, Text, hash_of, nodes_within, parsed, path_of


class Varies(IntEnum):
    NOT = 0
    IN_ORDER = 1
    BY_CHANCE = 2


_CALLS = dict.fromkeys(("set", "frozenset", "shuffle"), Varies.IN_ORDER) | dict.fromkeys(
    (
        *("time", "time_ns", "monotonic", "perf_counter", "now", "utcnow", "today", "strftime", "getpid"),
        *("uuid1", "uuid4", "token_hex", "token_urlsafe", "urandom", "random", "randint", "getrandbits"),
        *("mkdtemp", "mkstemp", "TemporaryDirectory", "NamedTemporaryFile"),
    ),
    Varies.BY_CHANCE,
)
_Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_OfModule = Callable[[ModuleType], "Assignments | None"]


@dataclass(eq=False)
class Assignment:
    """What a file gives one name: a hash of each expression, and the globals that those read."""

    namespace: dict[str, Any]
    hashes: list[str] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    varies: Varies = Varies.NOT
    values: list[Any] = field(default_factory=list)

    @cached_property
    def as_function(self) -> tuple[FunctionType, Text]:
        """The expressions, as a function that keeps what it has read. It is never called."""
        (node,) = parsed("@cache\ndef assignment(): pass").body
        node.body = self.values
        function = FunctionType(compile("", self.namespace["__file__"], "exec"), self.namespace)
        return function, Text("", frozenset(self.reads), (), frozenset(), node=node)


class Assignments:
    """A name is known by the top-level function or class that it is assigned in, or by "" for a global."""

    def __init__(self, namespace: dict[str, Any], ignored: frozenset[str]) -> None:
        self.found: dict[tuple[str, str], Assignment] = {}
        # Of each global, and as "name()" of what each function returns.
        self.varies = {f"{name}()": varies for name, varies in _CALLS.items()}
        self._namespace, self._ignored = namespace, ignored

    def read(self, of_module: _OfModule) -> None:
        # Where there is no source, each value counts as it is.
        with suppress(SyntaxError, ValueError, RecursionError, ImportError):
            tree = parsed("".join(linecache.getlines(self._namespace.get("__file__") or "")))
            for node in ast.walk(tree):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    self._import(node, of_module)
            self._scope(tree.body, "", self.varies, keeps_names=True)

    def _import(self, node: ast.Import | ast.ImportFrom, of_module: _OfModule) -> None:
        for alias in node.names:
            own = alias.asname or alias.name
            if isinstance(module := self._namespace.get(own), ModuleType):
                if other := of_module(module):
                    self.varies |= {f"{own}.{name}": varies for name, varies in other.varies.items()}
            elif isinstance(node, ast.ImportFrom) and own in self._namespace:
                whole = resolve_name(
                    "." * node.level + (node.module or ""), self._namespace.get("__package__")
                )
                if whole in sys.modules and (other := of_module(sys.modules[whole])):
                    self.varies |= {
                        own + end: other.varies.get(alias.name + end, Varies.NOT) for end in ("", "()")
                    }
                    if theirs := other.found.get(("", alias.name)):
                        self.found["", own] = theirs

    def _scope(self, body: list[Any], top: str, varies: dict[str, Varies], *, keeps_names: bool) -> None:
        """A function's own names matter only if it `keeps_names` for a closure."""
        for target, value in bindings(body):
            if isinstance(value, _Scope):
                inner = varies | {"return": Varies.NOT}
                self._scope(_parameters(value), top or value.name, inner, keeps_names=True)
                makes = [one for one in ast.walk(value) if isinstance(one, _Scope | ast.Lambda)][1:]
                keeps = bool(makes) or isinstance(value, ast.ClassDef)
                self._scope(value.body, top or value.name, inner, keeps_names=keeps)
                varies[f"{value.name}()"] = inner["return"]
            elif path := path_of(target):
                name = path[-1] if top and path[0] in ("self", "cls") else path[0]
                level = max((varies.get(word, Varies.NOT) for word in _words(value)), default=Varies.NOT)
                is_whole = isinstance(target, ast.Name) and not isinstance(value, ast.Expr | ast.AugAssign)
                varies[name] = level if is_whole else max(level, varies.get(name, Varies.NOT))
                if keeps_names or name != path[0]:
                    own = self.found.setdefault((top, name), Assignment(self._namespace))
                    own.values.append(value)
                    own.hashes.append(hash_of(value, self._ignored))
                    own.reads |= {
                        one.id
                        for one in nodes_within(value, self._ignored)
                        if isinstance(one, ast.Name) and not one.id.endswith("__")
                    }
                    own.varies = max(own.varies, level)


def _parameters(node: _Scope) -> list[ast.Assign]:
    """As if each were assigned its default."""
    if isinstance(node, ast.ClassDef):
        return []
    given = node.args
    names = [*given.posonlyargs, *given.args, *given.kwonlyargs]
    defaults = [*[None] * len(names), *given.defaults, *given.kw_defaults][-len(names) :]
    pairs = zip(names, defaults, strict=False)
    return [ast.Assign([ast.Name(name.arg)], value or ast.Constant(None)) for name, value in pairs]


def bindings(nodes: Any) -> Iterator[tuple[Any, Any]]:
    """Each target with what it is given, in order. A function or a class comes whole, with no target."""
    for node in nodes:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield None, node
                continue
            case ast.Assign(targets, value):
                yield from (pair for target in targets for pair in _unpacked(target, value))
            case ast.AnnAssign(target, _, given) | ast.For(target, given) | ast.withitem(given, target) if (
                given and target
            ):
                yield from _unpacked(target, given)
            case ast.AugAssign(target):
                yield target, node
            case ast.Return(given) if given:
                yield ast.Attribute(ast.Name("return"), ""), given
            case ast.Expr(ast.Call(called, [first, *_])) if path_of(called)[-1:] == ("shuffle",):
                yield first, node
            case ast.Expr(ast.Call(ast.Attribute(receiver, method))) if method in FILLS:
                yield receiver, node
        yield from bindings(one for one in ast.iter_child_nodes(node) if not isinstance(one, ast.expr))


def _unpacked(target: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(target, ast.Tuple):
        yield target, value
        return
    is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
    for index, one in enumerate(target.elts):
        yield from _unpacked(one, value.elts[index] if is_paired else value)


def _words(node: ast.AST) -> Iterator[str]:
    """What an expression's value comes from. What is called ends in "()"."""
    match node:
        case ast.Compare() | ast.Lambda() | ast.Call(ast.Name("sorted" | "len")):
            return
        case ast.Set() | ast.SetComp():
            yield "set()"
        case ast.Call(called) | ast.keyword("default_factory", called):
            yield from (f"{'.'.join(path_of(called))}()", f"{getattr(called, 'attr', '.')}()")
        case ast.Name() | ast.Attribute():
            yield ".".join(path_of(node)).removeprefix("self.")
    for child in ast.iter_child_nodes(node):
        yield from _words(child)
