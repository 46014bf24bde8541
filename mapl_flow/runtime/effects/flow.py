"""Where the values in a graph's code come from, and which shared variables they may be."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType

from mapl_flow.core.process.code_text import path_of, text_of
from mapl_flow.runtime.effects.changes import PARTS, Name, bindings, names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.usage import Usage

# Says something of a part of a function.
Test = Callable[[ast.AST, CodeType], bool]
# What goes through these reaches no later answer.
_DEAD_ENDS = ("len", "count", "print", "debug", "info", "usage", "usage_metadata", "response_metadata")


class Flow:
    def __init__(self, graph: Usage) -> None:
        self._graph = graph
        self.given: dict[Name, list[tuple[ast.AST, CodeType]]] = defaultdict(list)
        for name, value, code in bindings(graph.nodes):
            self.given[name].append((value, code))
        nodes = [(one, text_of(code)) for code, one in graph.all_nodes()]
        for_all = {
            one.value
            for one, text in nodes
            if isinstance(one, ast.Assign) and path_of(one.targets[0]) in text.assigns
        }
        # The classes of which a run makes objects of its own. `self` may be one of those.
        self._made = {last_name(one.func) for one, _ in nodes if type(one) is ast.Call and one not in for_all}

    def spread(self, is_source: Test) -> Test:
        """Whether a value may be made from a source."""
        reached = set[Name]()

        def holds(value: ast.AST, code: CodeType) -> bool:
            return any(
                is_source(one, code) or reached.intersection(names_of(one, code))
                for one in parts_of(value)
                if isinstance(one, ast.Name | ast.Call)
            )

        left = self.given.keys() - reached
        while new := {name for name in left if any(holds(*one) for one in self.given[name])}:
            reached |= new
            left -= new
        return holds

    def shared(self, node: ast.AST, code: CodeType, seen: set[Name] | None = None) -> set[Name]:
        """The names outside any run of what this may be, or be a part of."""
        seen = set() if seen is None else seen
        match node:
            case ast.Subscript(whole) | ast.Await(whole):
                return self.shared(whole, code, seen)
            case ast.Call(ast.Attribute(whole, method)) if method in PARTS:
                return self.shared(whole, code, seen)
            case ast.Attribute(ast.Name("self" | "cls"), name):
                owner = self._graph.methods.get(code)
                return set() if owner is None or type(owner).__name__ in self._made else {(None, name)}
            case ast.Attribute(whole, name):
                # An attribute of a function's own variable is most often the run's state.
                return owners | {(None, name)} if (owners := self.shared(whole, code, seen)) else set()
            case ast.Call(ast.Attribute(whole)) if last_name(whole) != "self" and not self.shared(
                whole, code, seen
            ):
                # Another class may have a method of that name.
                return set()
            case ast.Name() | ast.Call():
                (name_,) = names_of(node, code) or [(None, "")]
                given = self._last_given(name_, node)
                if not given and isinstance(node, ast.Name) and (values := self._graph.values_of([name_])):
                    # A class that is handed on is to be called or compared.
                    return set() if seen and isinstance(values[0], type | None) else {name_}
                given = [] if name_ in seen else given or self.given.get(name_, [])
                seen.add(name_)
                return set().union(*(self.shared(*one, seen) for one in given))
        return set()

    def _last_given(self, name: Name, use: ast.AST) -> list[tuple[ast.AST, CodeType]]:
        """After `items = list(items)`, that name no longer stands for what it did."""
        code, variable = name
        given = self.given.get(name, []) if code and variable in code.co_varnames else []
        lines = {getattr(one, "end_lineno", 0): (one, at) for one, at in given if at is code}
        before = [line for line in lines if line and line <= getattr(use, "lineno", 0)]
        return [lines[max(before)]] if before else []


def parts_of(node: ast.AST) -> Iterator[ast.AST]:
    if last_name(getattr(node, "func", node)) not in _DEAD_ENDS:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from parts_of(child)
