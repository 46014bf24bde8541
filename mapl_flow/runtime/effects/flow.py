"""Where the values in a graph's code come from, and which shared variables they may be."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType

from mapl_flow.runtime.effects.changes import ADDING, PARTS, Name, bindings, names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.usage import MAKING, Usage
from mapl_flow.runtime.effects.writes import is_cached, writes_in

# Says something of a part of a function.
Test = Callable[[ast.AST, CodeType], bool]
# What goes through these reaches no later answer.
_DEAD_ENDS = ("len", "count", "print", "debug", "info", "usage", "usage_metadata", "response_metadata")
_PLAIN = (list, dict, set)
# These give parts of their arguments.
_PARTS_OF = ("min", "max", "enumerate", "reversed", "zip")


class Flow:
    def __init__(self, graph: Usage) -> None:
        self._graph = graph
        self.given: dict[Name, list[tuple[ast.AST, CodeType]]] = defaultdict(list)
        for name, value, code in bindings(graph.nodes):
            self.given[name].append((value, code))
        self.called = {last_name(one.func) for _, one in graph.all_nodes() if type(one) is ast.Call}
        self.writes = [one for code, node in graph.all_nodes() for one in writes_in(node, code)]
        self.writes = [
            one for one in self.writes if not one.is_in_place or self.is_container(one.place, one.code)
        ]
        self._assigned = {last_name(one.place) for one in self.writes if one.is_variable}
        self._cached = {code.co_name for code in graph.nodes if is_cached(code)}
        self._in_state = dict(self._put_in_state())
        # The classes of which an object that a run makes is kept for later runs.
        self.kept = set(graph.self_keeping)
        while new := set(self._classes_kept()) - self.kept:
            self.kept |= new

    @property
    def keeping(self) -> set[str]:
        """The functions and classes whose call gives something that other runs get too."""
        return self.kept | self._cached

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
            case ast.Subscript(_, ast.Slice()):
                return set()
            case ast.Subscript(whole, ast.Constant(key)) if names := self._copied(whole, key, code):
                return names
            case ast.Subscript(ast.Name(name), ast.Constant(key)) if (
                code,
                name,
            ) not in self.given and key in self._in_state:
                return self._in_state[key] | self.shared(node.value, code, seen)
            case ast.Subscript(whole) | ast.Await(whole) | ast.NamedExpr(_, whole):
                return self.shared(whole, code, seen)
            case ast.IfExp(_, first, second) | ast.BoolOp(_, [first, second]):
                return self.shared(first, code, seen) | self.shared(second, code, seen)
            case ast.Call(ast.Name("getattr"), [whole, ast.Constant(str(name)), *_]):
                return self.shared(ast.Attribute(whole, name), code, seen)
            case ast.Call(ast.Name(function), wholes) if function in _PARTS_OF:
                return set().union(*(self.shared(one, code, seen) for one in wholes))
            case ast.Call(ast.Attribute(whole, method)) if method in PARTS:
                return self.shared(whole, code, seen)
            case ast.Attribute(ast.Name("self"), name):
                is_the_classes = name in self._graph.class_containers and name not in self._assigned
                is_shared = is_the_classes or (code.co_name not in MAKING and self._has_shared_self(code))
                return {(None, name)} if is_shared else set()
            # The second is a name that the function imports.
            case ast.Attribute(ast.Name("cls") | ast.Constant(None), name):
                return {(None, name)}
            case ast.Attribute(whole, name):
                # An attribute of a function's own variable is most often the run's state.
                return owners | {(None, name)} if (owners := self.shared(whole, code, seen)) else set()
            case ast.Call(function) if last_name(function) in self.keeping:
                return {(None, last_name(function))}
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
                    is_idle = isinstance(values[0], type | None) and node.id not in self._assigned
                    return set() if seen and is_idle else {name_}
                given = [] if name_ in seen else given or self.given.get(name_, [])
                seen.add(name_)
                return set().union(*(self.shared(*one, seen) for one in given))
        return set()

    def measured(self, node: ast.AST, code: CodeType, seen: set[Name] | None = None) -> set[Name]:
        """The shared names from which this number may be worked out."""
        seen = set() if seen is None else seen
        match node:
            case ast.BinOp(first, _, second):
                return self.measured(first, code, seen) | self.measured(second, code, seen)
            case ast.Call(ast.Name("len" | "sum" | "next"), [whole, *_]) | ast.Call(
                ast.Attribute(whole, "find" | "index" | "count" | "qsize")
            ):
                return self.shared(whole, code)
        names = set(names_of(node, code)) - seen
        seen |= names
        given = (one for name in names for one in self.given.get(name, ()))
        return self.shared(node, code).union(*(self.measured(*one, seen) for one in given))

    def results_of(self, code: CodeType) -> list[ast.AST]:
        """Not those of the functions within it."""
        outer, *nodes = self._graph.nodes.get(code) or [ast.Pass()]
        if isinstance(outer, ast.Lambda):
            return [outer.body]
        inner = {
            it
            for one in nodes
            if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef)
            for it in ast.walk(one)
        }
        return [one.value for one in nodes if isinstance(one, ast.Return) and one.value and one not in inner]

    def is_container(self, node: ast.AST, code: CodeType) -> bool:
        """Whether it is a shared one itself, and not an item or a copy of one."""
        given = [one for one, _ in self._last_given((code, last_name(node)), node)] or [node]
        names = names_of(given[0], code) if isinstance(given[0], ast.Name | ast.Attribute) else []
        return any(type(one) in _PLAIN for one in self._graph.values_of(names))

    def _put_in_state(self) -> Iterator[tuple[object, set[Name]]]:
        """The keys under which a node hands on a shared container, as in `return {"todo": STEPS}`."""
        for code in self._graph.nodes:
            for result in (one for one in self.results_of(code) if isinstance(one, ast.Dict)):
                for key, value in zip(result.keys, result.values, strict=True):
                    if (
                        isinstance(key, ast.Constant)
                        and isinstance(value, ast.Name)
                        and self.is_container(value, code)
                    ):
                        yield key.value, {(code, value.id)}

    def _has_shared_self(self, code: CodeType) -> bool:
        """If a run makes objects of that class for itself, `self` may be one of those."""
        if self.kept & self._graph.classes.get(code, set()):
            return True
        return code in self._graph.methods and type(self._graph.methods[code]).__name__ not in self.called

    def _classes_kept(self) -> Iterator[str]:
        """Not in a list, which is most often a log. A lambda that makes an object is a factory."""
        values = [one for name in self._cached for one in self.given.get((None, name), ())]
        values += [(one.body, code) for code, one in self._graph.all_nodes() if type(one) is ast.Lambda]
        for write in self.writes:
            is_kept = self.shared(write.place, write.code) or (
                write.code.co_name in MAKING and self.kept & self._graph.classes.get(write.code, set())
            )
            values += (
                [(write.value, write.code)] if write.value and is_kept and write.method not in ADDING else []
            )
        classes, seen = set().union(*self._graph.classes.values()), set[Name]()
        # The list grows meanwhile.
        for value, code in values:
            for name in set(names_of(value, code)) - seen if type(value) is not ast.Attribute else ():
                seen.add(name)
                values += self.given.get(name, ())
                yield from classes & {name[1]} if type(value) is ast.Call else ()

    def _copied(self, whole: ast.AST, key: object, code: CodeType) -> set[Name]:
        """A shallow copy of a dictionary has the same items, until it is given others."""
        given = self._last_given((code, last_name(whole)), whole) if type(whole) is ast.Name else []
        match given:
            case [
                (ast.Call(ast.Attribute(source, "copy"), []) | ast.Call(ast.Name("dict"), [source], []), _)
            ]:
                names = names_of(source, code)
                items = (one.get(key) for one in self._graph.values_of(names) if type(one) is dict)
                is_replaced = any(
                    one.code is code and last_name(one.place) == last_name(whole) for one in self.writes
                )
                if not is_replaced and any(type(one) in _PLAIN for one in items):
                    return set(names)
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
