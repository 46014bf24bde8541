"""The changes to shared memory after which a run goes on as it would have without them."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import CodeType

from mapl_flow.runtime.effects.changes import Name, names_of
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.flow import Flow
from mapl_flow.runtime.effects.usage import MAKING, Thing, Usage
from mapl_flow.runtime.effects.writes import Write, is_cached

_CACHE = re.compile(r"(?i)cache|memo(?!r)")
_PACING = re.compile(r"(?i)^sleep$|limiter|throttl|bucket|breaker")
_EXITS = ("__exit__", "__aexit__")


class HarmlessWrites:
    def __init__(self, graph: Usage, flow: Flow, writes: Mapping[Write, Mapping[Thing, str]]) -> None:
        self._graph, self._flow, self._writes = graph, flow, writes

    def is_cache(self, write: Write, *, is_own: bool) -> bool:
        """It is named so, or is filled where it lacks a value, after which the run goes on as with a hit."""
        code, statement, own = write.code, write.statement, self._flow.shared(write.place, write.code)
        if code in self._run_once or _CACHE.search(" ".join([code.co_qualname, *(name for _, name in own)])):
            return True
        if not write.value or isinstance(statement, ast.AugAssign) or write.is_count:
            return False
        if not is_own:
            return any(self._guards(write)) and not self.is_notice(write)
        if write.method or isinstance(write.value, ast.Constant):
            return write.method == "setdefault" and not isinstance(write.value, ast.Constant)
        for node in self._graph.nodes[code]:
            match node:
                case ast.ExceptHandler(ast.Name("KeyError")) if statement in ast.walk(node):
                    return True
        guards = (
            one for one in self._guards(write) if self._flow.uses(one.test, code, own) and not one.orelse
        )
        return any(all(self._flow.shared(end, code) & own for end in _ends(one)) for one in guards)

    def is_notice(self, write: Write) -> bool:
        """A switch that makes the first run go another way, as in `if not shown: text += notice`."""
        if not isinstance(write.value, ast.Constant):
            return False
        code, own = write.code, self._flow.shared(write.place, write.code)
        nodes = self._graph.nodes[code]
        for choice in self._guards(write):
            inside = set(ast.walk(choice))
            bound = {one.id for one in inside if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
            used = {one.id for one in nodes if isinstance(one, ast.Name) and one not in inside}
            ends = (one for one in _ends(choice) if not isinstance(one, ast.Constant))
            if (bound & used).intersection(code.co_varnames) or not all(
                self._flow.shared(one, code) for one in ends
            ):
                return True
        return any(self._flow.uses(one.test, code, own) for one in nodes if isinstance(one, ast.IfExp))

    def is_passing(self, write: Write, thing: Thing) -> bool:
        """Whether a run gives it back at its end, or this function sets it anew before it uses it."""
        return thing in self._given_back or (write.code, thing) in self._set_anew

    def is_pacing(self, write: Write) -> bool:
        """A rate limit or a circuit breaker, which must hold for a job's calls too."""
        names = [write.code.co_qualname, *map(last_name, self._graph.nodes[write.code])]
        return any(map(_PACING.search, names))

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
        balance, undone = Counter[Thing](), set[Thing]()
        for write, things in self._writes.items():
            is_last = write.statement in last and ast.Slice not in map(type, ast.walk(write.statement))
            undone.update(things if is_last else ())
            # A variable that is only replaced is given back if the last to replace it is this.
            balance.update(dict.fromkeys(things, write.direction or (-1 if is_last else 1)))
        return {thing for thing in undone if not balance[thing]}

    @cached_property
    def _set_anew(self) -> set[tuple[CodeType, Thing]]:
        found = set[tuple[CodeType, Thing]]()
        for write, things in self._writes.items():
            body = getattr(self._graph.nodes[write.code][0], "body", None)
            resets = write.direction == 0 and not (write.is_count or self._flow.is_step(write))
            if resets and isinstance(body, list):
                using = [one for one in body if last_name(write.place) in map(last_name, ast.walk(one))]
                if len(using) > 1 and write.statement is using[0]:
                    held = self._graph.containers_of(names_of(write.place, write.code))
                    found.update((write.code, one) for one in (*things, *held))
        return found

    def _changed_in(self, code: CodeType) -> set[Name]:
        return {
            name for one in self._writes if one.code is code for name in self._flow.shared(one.place, code)
        }

    def _guards(self, write: Write) -> Iterator[ast.If]:
        """The choices that lead to it, and go by something that its function changes."""
        code, line = write.code, getattr(write.statement, "lineno", 0)
        changed = self._changed_in(code)
        for node in (one for one in self._graph.nodes[code] if isinstance(one, ast.If)):
            ends_before = isinstance(node.body[-1], ast.Return) and node.lineno < line
            if (ends_before or write.statement in ast.walk(node)) and self._flow.uses(
                node.test, code, changed
            ):
                yield node


def _ends(choice: ast.If) -> Iterator[ast.AST]:
    return (one.value for one in ast.walk(choice) if isinstance(one, ast.Return) and one.value)
