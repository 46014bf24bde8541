"""What a graph keeps in the process's memory, where its later runs find it."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from types import CodeType
from typing import NamedTuple

from langchain_core.retrievers import BaseRetriever

from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.effects.changes import Name, names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.flow import Flow, Test, parts_of
from mapl_flow.runtime.effects.polling_code import FILLING, TAKING
from mapl_flow.runtime.effects.usage import MAKING, Thing, Usage
from mapl_flow.runtime.effects.worker_code import drained

_ASKING = ("invoke", "ainvoke", "batch", "abatch", "completion", "acompletion")
_OF_AN_SDK = ("completions", "messages", "responses")
_OF_THE_RUN = ("get_config", "get_runtime", "interrupt")
_STORING = re.compile(rf"{'|'.join(FILLING)}|a?add_\w+")
_CACHE = re.compile(r"(?i)cache|memo(?!r)")
# A function, and the name of the place that it changes.
Finding = tuple[CodeType, str]


class _Write(NamedTuple):
    code: CodeType
    statement: ast.AST
    # The container, or the variable that gets another value.
    place: ast.AST
    is_variable: bool = False
    # None if something is taken away.
    value: ast.AST | None = None


class KeptState:
    def __init__(self, graph: Usage) -> None:
        self._graph, self._flow = graph, Flow(graph)
        found = (one for code, node in graph.all_nodes() for one in _writes(node, code))
        self._writes = [one for one in found if one.code.co_name not in MAKING]

    def answers(self) -> Iterator[Finding]:
        """Those of models, with which one version would answer for another."""
        is_answer = self._flow.spread(self._asks)
        for code, nodes in self._graph.nodes.items():
            decorators = getattr(nodes and nodes[0], "decorator_list", ())
            is_cached = any("cache" in last_name(getattr(one, "func", one)) for one in decorators)
            if is_cached and is_answer(ast.Call(ast.Name(code.co_name), [], []), code):
                yield code, "@cache"
        for write in self._writes:
            if write.value and not write.is_variable and is_answer(write.value, write.code):
                yield from self._if_read(write)

    def changes(self, *, with_counts: bool) -> Iterator[Finding]:
        """What a run says or uses up, and perhaps its counts by user. Not what any run works out alike."""
        is_of_run = self._flow.spread(lambda *given: self._asks(*given) or self._is_given(*given))
        refilled = {thing for one in self._writes if one.value for _, thing in self._things(one)}
        for write in self._writes:
            if not (things := self._things(write)) or self._is_cached(write):
                continue
            if _is_set_anew(write) or (_is_count(write) and not with_counts):
                continue
            if is_of_run(write.statement, write.code) or self._is_decided(write, is_of_run):
                yield from self._if_read(write)
            if not write.value:
                is_used = isinstance(write.statement, ast.Call) and write.statement not in self._unused
                for name, thing in things:
                    if thing not in refilled and (is_used or thing in self._read):
                        yield write.code, name

    def _if_read(self, write: _Write) -> Iterator[Finding]:
        return ((write.code, name) for name, thing in self._things(write) if thing in self._read)

    def _things(self, write: _Write) -> list[tuple[str, Thing]]:
        names = sorted(self._flow.shared(write.place, write.code), key=lambda name: name[1])
        if write.is_variable:
            own = set(names_of(write.place, write.code)).intersection(names)
            variables = [(name[1], place) for name in own for place in self._graph.places_of([name])]
            # It may be an attribute of an item.
            return [*variables, *self._containers([name for name in names if name not in own])]
        return self._containers(names)

    def _containers(self, names: list[Name]) -> list[tuple[str, Thing]]:
        return [(name[1], one) for name in names for one in self._graph.containers_of([name])]

    @cached_property
    def _read(self) -> set[Thing]:
        """Other than to store, to count, to take out or to hand to a helper, whose own use counts."""
        aside: set[ast.AST] = {
            one for values in self._flow.given.values() for one, _ in values if type(one) is ast.Name
        }
        aside -= {one.value for _, one in self._graph.all_nodes() if isinstance(one, ast.Return)}
        for code, statement, place, *_ in self._writes:
            if last_name(getattr(statement, "func", statement)) != "setdefault":
                own = self._flow.shared(place, code)
                aside.update(one for one in ast.walk(statement) if self._flow.shared(one, code) & own)
        names = set[Name]()
        for code, nodes in self._graph.nodes.items():
            parts = set(parts_of(nodes[0]) if nodes else ())
            # An item's length, as in `len(hits[user]) > 9`, is no mere count of runs.
            compared = (one for node in parts if isinstance(node, ast.Compare) for one in ast.walk(node))
            parts.update([one.value for one in compared if isinstance(one, ast.Subscript)])
            for one in parts.intersection(nodes) - aside:
                if isinstance(one, ast.Name | ast.Attribute | ast.Call) and _is_loaded(one):
                    names |= self._flow.shared(one, code)
        # An outbox is emptied as it is read.
        sent = self._graph.named(drained(self._graph.nodes))
        return {*self._graph.places_of(names), *self._graph.containers_of(names)} - sent

    @cached_property
    def _unused(self) -> set[ast.AST]:
        return {one.value for _, one in self._graph.all_nodes() if isinstance(one, ast.Expr)}

    def _asks(self, node: ast.AST, code: CodeType) -> bool:
        match node:
            case ast.Call(ast.Attribute(asked, "create" | "parse")):
                return last_name(asked) in _OF_AN_SDK
            case ast.Call(function) if last_name(function) in _ASKING:
                values = self._graph.values_of(names_of(getattr(function, "value", function), code))
                return not any(issubclass(type(one), BaseRetriever) for one in values)
        return False

    def _is_given(self, node: ast.AST, code: CodeType) -> bool:
        """A parameter that none of the app's own calls fills is filled by the graph."""
        match node:
            case ast.Name(name) if name not in ("self", "cls") and (code, name) not in self._flow.given:
                parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                return name in parameters and not self._graph.values_of([(code, name)])
        return isinstance(node, ast.Call) and last_name(node.func) in _OF_THE_RUN

    def _is_cached(self, write: _Write) -> bool:
        """It is named so, or is filled where it lacks a value, after which the run goes on as with a hit."""
        code, statement = write.code, write.statement
        if _CACHE.search(" ".join([code.co_qualname, *(name for name, _ in self._things(write))])):
            return True
        if not write.value or isinstance(write.value, ast.Constant):
            return False
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            return last_name(getattr(statement, "func", statement)) == "setdefault"
        own = self._flow.shared(write.place, code)

        def is_own(node: ast.AST | None) -> bool:
            return bool(node and self._flow.shared(node, code) & own)

        for node in self._graph.nodes[code]:
            match node:
                case ast.ExceptHandler(ast.Name("KeyError")) if statement in ast.walk(node):
                    return True
                case ast.If(test, body, []) if any(map(is_own, ast.walk(test))):
                    ends = [one.value for one in body if isinstance(one, ast.Return)]
                    if all(map(is_own, ends)) and (ends or statement in ast.walk(node)):
                        return True
        return False

    def _is_decided(self, write: _Write, is_of_run: Test) -> bool:
        """As in `if state["stop"]: paused = True`."""
        choices = (one for one in self._graph.nodes[write.code] if isinstance(one, ast.If))
        around = (one for one in choices if write.statement in ast.walk(one))
        return isinstance(write.statement, ast.Assign) and any(
            is_of_run(one.test, write.code) for one in around
        )


def _writes(node: ast.AST, code: CodeType) -> Iterator[_Write]:
    targets: list[ast.AST] = []
    value: ast.AST | None = None
    match node:
        case ast.Call(ast.Attribute(place, method), arguments, options) if _STORING.fullmatch(method):
            yield from (_Write(code, node, place, value=one) for one in [*arguments, *options][-1:])
        case ast.Call(ast.Attribute(place, method)) if method in TAKING:
            yield _Write(code, node, place)
        case ast.AugAssign(place, ast.Add(), ast.List() as more):
            yield _Write(code, node, place, value=more)
        case ast.Delete(gone):
            targets += gone
        case ast.AugAssign(less, ast.Sub()):
            targets.append(less)
        case ast.Assign(several, value):
            targets += several
        case ast.AugAssign(single, _, value) | ast.AnnAssign(single, _, ast.AST() as value):
            targets.append(single)
    # The list grows meanwhile.
    for target in targets:
        match target:
            case ast.Tuple(parts):
                targets += parts
            case ast.Subscript(place):
                yield _Write(code, node, place, value=value)
            case ast.Attribute():
                yield _Write(code, node, target, is_variable=True, value=value)
            case ast.Name(name) if (name,) in text_of(code).assigns:
                yield _Write(code, node, target, is_variable=True, value=value)


def _is_set_anew(write: _Write) -> bool:
    """A variable that a function always sets before it reads it holds nothing for that one's next call."""
    statements = getattr(text_of(write.code).node, "body", None)
    if not (write.is_variable and isinstance(statements, list) and write.statement in statements):
        return False
    name = last_name(write.place)
    reading = [
        one for one in statements if any(last_name(it) == name and _is_loaded(it) for it in ast.walk(one))
    ]
    is_first = reading and statements.index(write.statement) < statements.index(reading[0])
    return bool(is_first and isinstance(write.statement, ast.Assign))


def _is_count(write: _Write) -> bool:
    match write.statement:
        case ast.AugAssign(_, ast.Add(), ast.Constant(1)) | ast.Assign(
            _, ast.BinOp(_, ast.Add(), ast.Constant(1))
        ):
            return True
    return False


def _is_loaded(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
