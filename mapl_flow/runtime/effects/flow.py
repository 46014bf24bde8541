"""Where the values in a graph's code come from, and which shared variables they may be."""

import ast
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from types import CodeType

from mapl_flow.runtime.effects.changes import PARTS, Name, bindings, names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.usage import MAKING, Usage
from mapl_flow.runtime.effects.writes import Write, is_cached, writes_in

# Says something of a part of a function.
Test = Callable[[ast.AST, CodeType], bool]
# What goes through these reaches no later answer.
_DEAD_ENDS = ("len", "count", "usage", "usage_metadata", "response_metadata")
_LOGGING = ("print", "debug", "info", "warning", "error", "exception", "log")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMBINING = (ast.BinOp, ast.JoinedStr, ast.Subscript, ast.Starred, ast.UnaryOp)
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
        writes = (one for code, node in graph.all_nodes() for one in writes_in(node, code))
        self.writes = [
            one for one in writes if not one.is_in_place or self._is_container(one.place, one.code)
        ]
        self._assigned = {last_name(one.place) for one in self.writes if one.is_variable}
        self._cached = {code.co_name for code in graph.nodes if is_cached(code) and not graph.classes[code]}
        self._in_state = dict(self._put_in_state())
        self._known: dict[Hashable, set[Name]] = {}
        # The classes of which an object that a run makes is kept for later runs.
        self._kept = set(graph.self_keeping)
        while new := self._classes_kept() - self._kept:
            self._kept |= new
            self._known.clear()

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

    def shared(self, node: ast.AST, code: CodeType) -> set[Name]:
        """The names outside any run of what this may be, or be a part of."""
        return self._once(("shared", node, code), lambda: self._shared(node, code))

    def _shared(self, node: ast.AST, code: CodeType) -> set[Name]:
        match node:
            case ast.Subscript(_, ast.Slice()):
                return set()
            case ast.Subscript(ast.Name() as whole, ast.Constant(key)):
                return self.shared(whole, code) or self._held_at(whole, key, code)
            case ast.Subscript(whole) | ast.Await(whole) | ast.NamedExpr(_, whole):
                return self.shared(whole, code)
            case ast.IfExp(_, first, second) | ast.BoolOp(_, [first, second]):
                return self.shared(first, code) | self.shared(second, code)
            case ast.Call(ast.Name("getattr"), [whole, ast.Constant(str(name)), *_]):
                return self.shared(ast.Attribute(whole, name), code)
            case ast.Call(ast.Name(function), wholes) if function in _PARTS_OF:
                return {name for one in wholes for name in self.shared(one, code)}
            case ast.Call(ast.Attribute(whole, method)) if method in PARTS:
                return self.shared(whole, code)
            case ast.Attribute(ast.Name("self"), name):
                is_the_classes = name in self._graph.class_containers[code] and name not in self._assigned
                is_shared = is_the_classes or (code.co_name not in MAKING and self._has_shared_self(code))
                return {(None, name)} if is_shared else set()
            # The second is a name that the function imports.
            case ast.Attribute(ast.Name("cls") | ast.Constant(None), name):
                return {(None, name)}
            case ast.Attribute(whole, name):
                # An attribute of a function's own variable is most often the run's state.
                return owners | {(None, name)} if (owners := self.shared(whole, code)) else set()
            case ast.Call(function) if (name := last_name(function)) in self._kept or name in self._cached:
                return {(None, name)}
            case ast.Call(ast.Attribute(whole)) if last_name(whole) != "self" and not self.shared(
                whole, code
            ):
                # Another class may have a method of that name.
                return set()
            case ast.Name() | ast.Call():
                (name_,) = names_of(node, code) or [(None, "")]
                if given := self._last_given(name_, node):
                    return self._handed(given)
                if isinstance(node, ast.Name) and self._graph.values_of([name_]):
                    return {name_}
                return self._once(("given", name_), lambda: self._handed(self.given.get(name_, [])))
        return set()

    def uses(self, node: ast.AST, code: CodeType, names: set[Name]) -> bool:
        return any(names & self.shared(one, code) for one in ast.walk(node))

    def _handed(self, given: Iterable[tuple[ast.AST, CodeType]]) -> set[Name]:
        """A class that is handed on is to be called or compared."""
        names = {name for one in given for name in self.shared(*one)}
        idle = (one for one in names if one[0] and one[1] not in self._assigned)
        return names - {one for one in idle if issubclass(type(self._graph.values_of([one])[0]), type | None)}

    def measured(self, node: ast.AST, code: CodeType) -> set[Name]:
        """The shared names from which this number may be worked out."""
        match node:
            case ast.BinOp(first, _, second):
                return self.measured(first, code) | self.measured(second, code)
            case ast.Call(ast.Name("len" | "sum"), [whole, *_]) | ast.Call(
                ast.Attribute(whole, "find" | "index" | "count" | "qsize")
            ):
                return self.shared(whole, code)
        return self.shared(node, code).union(*map(self._measured_as, names_of(node, code)))

    def _measured_as(self, name: Name) -> set[Name]:
        found = (one for given in self.given.get(name, ()) for one in self.measured(*given))
        return self._once(("measured", name), lambda: set(found))

    def _once(self, key: Hashable, find: Callable[[], set[Name]]) -> set[Name]:
        """Within a circle of calls, what is still being looked for has no names."""
        if key not in self._known:
            self._known[key] = set()
            with suppress(RecursionError):
                self._known[key] = find()
        return self._known[key]

    def is_step(self, write: Write) -> bool:
        """Whether what it stores, or where, is worked out from what was there."""
        own = self.shared(write.place, write.code)
        keys = (one.slice for one in ast.walk(write.statement) if isinstance(one, ast.Subscript))
        within = ast.walk(write.value or ast.Pass())
        sums = (
            one
            for one in within
            if isinstance(one, _COMBINING) or last_name(getattr(one, "func", one)) == "get"
        )
        parts = (one for part in (*sums, *keys) for one in ast.walk(part))
        return any(own <= self.measured(one, write.code) for one in parts)

    def results_of(self, code: CodeType) -> list[ast.AST]:
        """Not those of a function within it that it returns, or builds a graph of."""
        outer, *nodes = self._graph.nodes.get(code) or [ast.Pass()]
        if isinstance(outer, ast.Lambda):
            return [outer.body]
        handed = {last_name(one.value) for one in nodes if isinstance(one, ast.Return) and one.value}
        builds = "compile" in map(last_name, nodes)
        made = (one for one in nodes if isinstance(one, _FUNCTIONS) and (builds or one.name in handed))
        inner = {it for one in made for it in ast.walk(one)}
        return [one.value for one in nodes if isinstance(one, ast.Return) and one.value and one not in inner]

    def _is_container(self, node: ast.AST, code: CodeType) -> bool:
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
                        and self._is_container(value, code)
                    ):
                        yield key.value, {(code, value.id)}

    def _has_shared_self(self, code: CodeType) -> bool:
        """If a run makes objects of that class for itself, `self` may be one of those."""
        if self._kept & self._graph.classes[code]:
            return True
        return code in self._graph.methods and type(self._graph.methods[code]).__name__ not in self.called

    def _classes_kept(self) -> set[str]:
        """Each of whose objects is kept for later runs to use."""
        cached = (code for code in self._graph.nodes if is_cached(code))
        values = [
            (one, code)
            for code in cached
            if code.co_name in self._cached or self._has_shared_self(code)
            for one in self.results_of(code)
        ]
        for write in self.writes:
            is_a_part = write.code.co_name in MAKING and self._kept & self._graph.classes[write.code]
            if write.value and (is_a_part or self._is_fetched(write)):
                values.append((write.value, write.code))
        seen = set[Name]()
        # The list grows meanwhile.
        for value, code in values:
            values += [(one, code) for one in getattr(value, "values", ()) if isinstance(value, ast.BoolOp)]
            for name in set(names_of(value, code)) - seen if isinstance(value, ast.Name | ast.Call) else ():
                seen.add(name)
                values += self.given.get(name, ())
        kept = {value for value, _ in values}
        calls = [one for _, one in self._graph.all_nodes() if isinstance(one, ast.Call)]
        classes = self.called.intersection(set().union(*self._graph.classes.values()))
        return classes - {last_name(one.func) for one in calls if one not in kept}

    def _is_fetched(self, write: Write) -> bool:
        """Whether its function looks for the value first, so as to use that again."""
        own, nodes = self.shared(write.place, write.code), self._graph.nodes[write.code]
        tests = [one.test for one in nodes if isinstance(one, ast.If | ast.IfExp)]
        tests += (one.values[0] for one in nodes if isinstance(one, ast.BoolOp))
        asks = (self.uses(one, write.code, own) for one in tests)
        return bool(own) and (write.method == "setdefault" or any(asks))

    def _held_at(self, whole: ast.Name, key: object, code: CodeType) -> set[Name]:
        """What is shared within a run's own dictionary: its state, or a shallow copy."""
        match self._last_given((code, whole.id), whole):
            case [] if key in self._in_state:
                return self._in_state[key]
            case [
                (ast.Call(ast.Attribute(source, "copy"), []) | ast.Call(ast.Name("dict"), [source], []), _)
            ]:
                names = names_of(source, code)
                items = (one.get(key) for one in self._graph.values_of(names) if type(one) is dict)
                is_replaced = any(
                    one.code is code and last_name(one.place) == whole.id for one in self.writes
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


def is_logging(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) in _LOGGING


def parts_of(node: ast.AST) -> Iterator[ast.AST]:
    if not is_logging(node) and last_name(getattr(node, "func", node)) not in _DEAD_ENDS:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from parts_of(child)
