"""The changes to shared memory after which a run goes on as it would have without them."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import CodeType

from mapl_flow.runtime.effects.changes import Name, names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.flow import Flow
from mapl_flow.runtime.effects.usage import MAKING, Thing, Usage
from mapl_flow.runtime.effects.writes import Write, is_cached

_CACHE = re.compile(r"(?i)cache|memo(?!r)")
_EXITS = ("__exit__", "__aexit__")


class HarmlessWrites:
    def __init__(self, graph: Usage, flow: Flow, writes: Mapping[Write, Mapping[Thing, str]]) -> None:
        self._graph, self._flow, self._writes = graph, flow, writes

    def is_cache(self, write: Write, *, is_own: bool) -> bool:
        """It is named so, or is filled where it lacks a value, after which the run goes on as with a hit."""
        code, statement, own = write.code, write.statement, self._flow.shared(write.place, write.code)
        if code in self._run_once or _CACHE.search(
            " ".join([code.co_qualname, *self._writes[write].values()])
        ):
            return True
        if not write.value or isinstance(statement, ast.AugAssign) or write.is_count:
            return False
        if is_own and (write.method or isinstance(write.value, ast.Constant)):
            return write.method == "setdefault" and not isinstance(write.value, ast.Constant)
        for node in self._graph.nodes[code]:
            match node:
                case ast.ExceptHandler(ast.Name("KeyError")) if statement in ast.walk(node):
                    return True
        match write.value:
            case ast.BoolOp(ast.Or(), [first, *_]) | ast.IfExp(first) if not is_own:
                return self._uses(first, code, own)
        guards = (one for one in self._guards(write) if not is_own or self._uses(one.test, code, own))
        return (bool(write.method) or not self._flow.builds_up(write)) and any(
            not (one.orelse or self._shows(one, write, is_own=is_own)) for one in guards
        )

    def is_notice(self, write: Write) -> bool:
        """A switch that makes the first run go another way, though it is set as a cache is."""
        code, own = write.code, self._flow.shared(write.place, write.code)
        tests = (one.test for one in self._graph.nodes[code] if isinstance(one, ast.IfExp))
        return any(self._uses(one, code, own) for one in tests) or any(
            self._shows(one, write, is_own=False) for one in self._guards(write)
        )

    def is_passing(self, write: Write, thing: Thing) -> bool:
        """Whether a run gives it back at its end, or this function sets it anew before it uses it."""
        return thing in self._given_back or (write.code, thing) in self._set_anew

    def is_throttle(self, write: Write) -> bool:
        """Its function or its class waits by what it holds, as a job's calls must too."""
        is_on_self = last_name(getattr(write.place, "value", write.place)) == "self"
        return any(
            code is write.code or (is_on_self and self._graph.classes[code] & self._graph.classes[write.code])
            for code in self._waiting
        )

    @cached_property
    def _waiting(self) -> set[CodeType]:
        found = set[CodeType]()
        for code, node in self._graph.all_nodes():
            if isinstance(node, ast.If | ast.While) and "sleep" in map(last_name, ast.walk(node)):
                changed = self._changed_in(code)
                leaves = any(isinstance(one, ast.Return | ast.Raise) for one in ast.walk(node))
                limits = (one for one in ast.walk(node) if isinstance(one, ast.Compare))
                measures = (self._flow.measured(one.left, code) for one in limits)
                if not (leaves and isinstance(node, ast.If)) and any(changed & one for one in measures):
                    found.add(code)
        return found

    @cached_property
    def _run_once(self) -> set[CodeType]:
        """The cached functions, and the methods that only those and constructors call."""
        callers: dict[str, set[CodeType]] = defaultdict(set)
        for code, node in self._graph.all_nodes():
            if isinstance(node, ast.Attribute):
                callers[node.attr].add(code)
        found = set(filter(is_cached, self._graph.nodes))
        making = {code for code in self._graph.nodes if code.co_name in MAKING}
        methods = {
            code for code in self._graph.nodes if callers[code.co_name] - {code} and self._graph.classes[code]
        }
        while new := {code for code in methods - found if callers[code.co_name] - {code} <= found | making}:
            found |= new
        return found

    @cached_property
    def _given_back(self) -> set[Thing]:
        """Whatever happens, and by the opposite change."""
        last: list[ast.AST] = []
        for code, nodes in self._graph.nodes.items():
            last += (one for node in nodes for one in getattr(node, "finalbody", ()))
            last += getattr(nodes[0], "body", ()) if nodes and code.co_name in _EXITS else ()
        # The list grows meanwhile.
        for one in last:
            last += one.body if isinstance(one, ast.With | ast.AsyncWith) else ()
            last += ast.walk(one.value) if isinstance(one, ast.Expr) else ()
        made: dict[Thing, set[int]] = defaultdict(set)
        undone: dict[Thing, set[int]] = defaultdict(set)
        for write, things in self._writes.items():
            trims = any(isinstance(one, ast.Slice) for one in ast.walk(write.statement))
            for thing in things:
                if write.statement in last and not trims:
                    undone[thing].add(-write.direction)
                else:
                    made[thing].add(write.direction)
        return {thing for thing, ways in undone.items() if ways & made[thing]}

    @cached_property
    def _set_anew(self) -> set[tuple[CodeType, Thing]]:
        found = set[tuple[CodeType, Thing]]()
        for write, things in self._writes.items():
            body = getattr(self._graph.nodes[write.code][0], "body", None)
            resets = write.method == "clear" or (write.is_variable and not self._flow.builds_up(write))
            if resets and isinstance(body, list):
                using = [one for one in body if last_name(write.place) in map(last_name, ast.walk(one))]
                if len(using) > 1 and write.statement in (using[0], getattr(using[0], "value", None)):
                    held = self._graph.containers_of(names_of(write.place, write.code))
                    found.update((write.code, one) for one in (*things, *held))
        return found

    def _changed_in(self, code: CodeType) -> set[Name]:
        return {
            name for one in self._writes if one.code is code for name in self._flow.shared(one.place, code)
        }

    def _uses(self, node: ast.AST, code: CodeType, names: set[Name]) -> bool:
        return any(names & self._flow.shared(one, code) for one in ast.walk(node))

    def _guards(self, write: Write) -> Iterator[ast.If]:
        """The choices that lead to it, and go by something that its function changes."""
        code, line = write.code, getattr(write.statement, "lineno", 0)
        for node in (one for one in self._graph.nodes[code] if isinstance(one, ast.If)):
            ends_before = isinstance(node.body[-1], ast.Return) and node.lineno < line
            if (ends_before or write.statement in ast.walk(node)) and self._uses(
                node.test, code, self._changed_in(code)
            ):
                yield node

    def _shows(self, choice: ast.If, write: Write, *, is_own: bool) -> bool:
        """Whether the run goes on in another way for it, as in `if not shown: text += notice`."""
        code, inside = write.code, set(ast.walk(choice))
        own = self._flow.shared(write.place, code)
        for end in (one.value for one in inside if isinstance(one, ast.Return) and one.value):
            if not self._flow.shared(end, code) & own and (is_own or not isinstance(end, ast.Constant)):
                return True
        bound = {one.id for one in inside if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
        used = {one.id for one in self._graph.nodes[code] if isinstance(one, ast.Name) and one not in inside}
        return bool(
            (bound & used)
            .intersection(code.co_varnames)
            .difference(map(last_name, ast.walk(write.statement)))
        )
