"""The variables and containers outside any run that a graph's code changes, and those that it reads."""

import ast
import threading
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from queue import Queue
from types import CodeType

from mapl_flow.runtime.effects.changes import Name, names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.flow import Flow, is_logging, parts_of
from mapl_flow.runtime.effects.usage import Thing, Usage
from mapl_flow.runtime.effects.worker_code import drained
from mapl_flow.runtime.effects.writes import Write, is_container_made, writes_in

_LIMITS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_MADE = (ast.Call, ast.List, ast.Dict)


class SharedThings:
    """Only what the functions among `readers` read counts."""

    def __init__(self, graph: Usage, flow: Flow, readers: Collection[CodeType]) -> None:
        self._graph, self._flow = graph, flow
        self._readers = {code: nodes for code, nodes in graph.nodes.items() if code in readers}

    def changed_by(self, write: Write) -> dict[Thing, str]:
        """Each with its name."""
        names = sorted(self._flow.shared(write.place, write.code), key=lambda name: name[1])
        if not write.is_variable:
            return {one: name[1] for name in names for one in self._containers(name)}
        if any(issubclass(type(one), threading.local) for one in self._graph.values_of(names)):
            return {}
        own = [name for name in names if name in names_of(write.place, write.code)]
        variables = {place: name[1] for name in own for place in self._graph.places_of([name]) or [name]}
        # It may be an attribute of an item.
        others = (name for name in names if name not in own)
        return variables | {one: name[1] for name in others for one in self._graph.containers_of([name])}

    def _containers(self, name: Name) -> Iterator[Thing]:
        """One that has not been made yet goes by its variable, or by its name."""
        yield from self._graph.containers_of([name])
        if all(one is None for one in self._graph.values_of([name])) and self._will_hold_items(name):
            yield from self._graph.places_of([name]) or [name]

    def _will_hold_items(self, name: Name) -> bool:
        values = [one for one, _ in self._flow.given.get(name, ())]
        values += (
            one.value
            for one in self._flow.writes
            if one.is_variable and one.value and last_name(one.place) == name[1]
        )
        return any(map(is_container_made, values)) or name[1] in self._graph.fields

    def _named(self, names: Collection[Name]) -> set[Thing]:
        return {*names, *self._graph.places_of(names), *self._graph.containers_of(names)}

    @cached_property
    def read(self) -> set[Thing]:
        names = set[Name]()
        for code, nodes in self._readers.items():
            parts = set(parts_of(nodes[0]) if nodes else ())
            for node in nodes:
                match node:
                    # An item's length, as in `len(hits[user])`, is no mere count of runs.
                    case ast.Call(ast.Name("len"), [item]):
                        is_item = isinstance(item, ast.Subscript) or len(self._flow.shared(item, code)) > 1
                        parts.update(ast.walk(item) if is_item else ())
            for one in parts.intersection(nodes) - self._aside:
                is_loaded = not isinstance(getattr(one, "ctx", None), ast.Store | ast.Del)
                if isinstance(one, ast.Name | ast.Attribute | ast.Call) and is_loaded:
                    names |= self._flow.shared(one, code)
        # An outbox or a queue is emptied as it is read.
        sent = self._graph.named(drained(self._graph.nodes)).union(map(id, self._graph.objects(Queue)))
        return self._named(names) - sent

    @cached_property
    def _aside(self) -> set[ast.AST]:
        return set(self._not_reading())

    def _not_reading(self) -> Iterable[ast.AST]:
        """The uses that change a thing, ask if it has been made, or hand it to code whose own use counts."""
        for (holder, name), values in self._flow.given.items():
            if holder or name in self._flow.called:
                yield from (one for one, _ in values if isinstance(one, ast.Name | ast.Call))
        made = set[tuple[CodeType, str]]()
        for write in self._flow.writes:
            own = self._flow.shared(write.place, write.code)
            if own and write.method != "setdefault":
                yield from (it for it in ast.walk(write.statement) if self._flow.shared(it, write.code) & own)
            if write.is_variable and isinstance(write.value, _MADE):
                made.add((write.code, last_name(write.place)))
        for code, node in self._graph.all_nodes():
            match node:
                case ast.If(ast.Compare(one, [ast.Is()], [ast.Constant(None)])) if (
                    code,
                    last_name(one),
                ) in made:
                    yield one
            if self._is_upkeep(node, code):
                yield from ast.walk(node)

    def _is_upkeep(self, node: ast.AST, code: CodeType) -> bool:
        """A choice that only logs, trims what it looks at, or keeps the largest so far."""
        if not isinstance(node, ast.If | ast.While) or node.orelse:
            return False
        steps = [one.value if isinstance(one, ast.Expr) else one for one in node.body]
        looked_at = set[Name]().union(*(self._flow.measured(one, code) for one in ast.walk(node.test)))

        def trims(step: ast.AST) -> bool:
            cuts = (
                one for one in writes_in(step, code) if not one.value or isinstance(one.value, ast.Subscript)
            )
            return any(self._flow.shared(one.place, code) & looked_at for one in cuts)

        def is_record(step: ast.AST) -> bool:
            match node.test, step:
                case ast.Compare(left, [test], [right]), ast.Assign([place], value) if isinstance(
                    test, _LIMITS
                ):
                    return {*map(ast.unparse, (left, right))} == {*map(ast.unparse, (place, value))}
            return False

        return all(is_logging(one) or trims(one) or is_record(one) for one in steps)

    @cached_property
    def limited(self) -> set[Thing]:
        """Those whose value or size is set against a limit."""
        names = set[Name]()
        for code, nodes in self._readers.items():
            for node in (one for one in nodes if one not in self._aside):
                match node:
                    # This guards a division, most often.
                    case ast.Compare(_, [ast.Gt()], [ast.Constant(0)]):
                        pass
                    case ast.Compare(left, tests, right) if any(isinstance(one, _LIMITS) for one in tests):
                        names.update(*(self._flow.measured(one, code) for one in (left, *right)))
        return self._named(names)
