"""What a graph keeps in the process's memory, where its later runs find it."""

import ast
import itertools
import re
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import cached_property
from types import CodeType

from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables.history import RunnableWithMessageHistory

from mapl_flow.runtime.effects.changes import ADDING, Name, names_of
from mapl_flow.runtime.effects.code_values import function_of, last_name
from mapl_flow.runtime.effects.flow import Flow, Test
from mapl_flow.runtime.effects.shared_things import SharedThings
from mapl_flow.runtime.effects.usage import MAKING, Thing, Usage
from mapl_flow.runtime.effects.writes import Write, is_cached

_ASKING = ("invoke", "ainvoke", "batch", "abatch", "completion", "acompletion")
_OF_AN_SDK = ("completions", "messages", "responses")
_OF_THE_RUN = ("get_config", "get_runtime", "interrupt")
_CACHE = re.compile(r"(?i)cache|memo(?!r)")


class KeptState:
    """Only what the functions among `readers` read counts."""

    def __init__(self, graph: Usage, readers: Collection[CodeType]) -> None:
        self._graph, self._flow = graph, Flow(graph)
        self._things = SharedThings(graph, self._flow, readers)
        made = {code for code, classes in graph.classes.items() if classes & self._flow.called}
        writes = (one for one in self._flow.writes if one.code.co_name not in MAKING or one.code in made)
        self._writes = {one: things for one in writes if (things := self._things.changed_by(one))}

    def answers(self) -> Iterator[tuple[CodeType, str]]:
        """Each function that keeps a model's answers, with the name of their place."""
        is_answer = self._flow.spread(self._asks)
        for code in filter(is_cached, self._graph.nodes):
            if any(is_answer(one, code) for one in self._flow.results_of(code)):
                yield code, "@cache"
        for write, things in self._writes.items():
            if write.value and not write.is_variable and is_answer(write.value, write.code):
                kept = (things.keys() & self._things.read) - self._passing
                yield from ((write.code, name) for thing, name in things.items() if thing in kept)
        for chain in self._graph.objects(RunnableWithMessageHistory):
            if getter := function_of(chain.get_session_history):
                results = self._flow.results_of(code := getter.__code__)
                yield from ((code, name) for one in results for _, name in self._flow.shared(one, code))

    def changes(self) -> Iterator[tuple[Write, str, Thing]]:
        """What a run says, counts or uses up. Not what any run works out alike, or gives back."""
        is_of_run = self._flow.spread(lambda *given: self._asks(*given) or self._is_given(*given))
        for write, things in self._writes.items():
            parts = filter(None, [write.statement, write.value])
            is_own = any(is_of_run(one, write.code) for one in parts) or self._is_decided(write, is_of_run)
            if not (self._is_cache(write, is_own=is_own) or self._is_throttle(write)):
                for thing, name in things.items():
                    if thing not in self._passing and self._matters(write, thing, is_own=is_own):
                        yield write, name, thing

    def _matters(self, write: Write, thing: Thing, *, is_own: bool) -> bool:
        is_read, is_limited = thing in self._things.read, thing in self._things.limited
        kinds = map(type, self._graph.values_of(names_of(write.place, write.code)))
        # A serial number or a clock's tick that is passed over does no harm.
        if not is_own and (
            write.is_count or {itertools.count, itertools.cycle, datetime}.intersection(kinds)
        ):
            return is_limited
        if write.value:
            differs = is_own or self._builds_up(write) or self._is_notice(write)
            return differs and (is_read or (is_limited and write.method in (*ADDING, "put", "put_nowait")))
        if any(one.value and thing in things for one, things in self._writes.items()):
            return is_own and is_read
        return is_read or (bool(write.method) and write.statement not in self._unused)

    @cached_property
    def _passing(self) -> set[Thing]:
        """What a run gives back at its end, or sets anew before it uses it."""
        last = (one for _, node in self._graph.all_nodes() for one in getattr(node, "finalbody", ()))
        at_end = {one for statement in last for one in ast.walk(statement)}
        borrowed, returned, anew = set[Thing](), set[Thing](), set[Thing]()
        for write, things in self._writes.items():
            (returned if write.statement in at_end else borrowed).update(things)
            if self._is_set_anew(write):
                anew.update(things, self._graph.containers_of(names_of(write.place, write.code)))
        return anew | (borrowed & returned)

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

    def _is_decided(self, write: Write, is_of_run: Test) -> bool:
        """As in `if state["stop"]: paused = True`."""
        choices = (one for one in self._graph.nodes[write.code] if isinstance(one, ast.If))
        around = (one for one in choices if write.statement in ast.walk(one))
        return isinstance(write.statement, ast.Assign) and any(
            is_of_run(one.test, write.code) for one in around
        )

    def _builds_up(self, write: Write) -> bool:
        """Whether it would leave something else if it were done twice."""
        if isinstance(write.statement, ast.AugAssign) or write.method in (*ADDING, "at"):
            return True
        own = self._flow.shared(write.place, write.code)
        keys = (one.slice for one in ast.walk(write.statement) if isinstance(one, ast.Subscript))
        parts = (one for part in filter(None, [write.value, *keys]) for one in ast.walk(part))
        return any(own <= self._flow.measured(one, write.code) for one in parts)

    def _guards(self, write: Write) -> Iterator[ast.If]:
        """The choices that lead to it, and go by something that its function changes."""
        code, line = write.code, getattr(write.statement, "lineno", 0)
        changed = set[Name]().union(
            *(self._flow.shared(one.place, code) for one in self._writes if one.code is code)
        )
        for node in (one for one in self._graph.nodes[code] if isinstance(one, ast.If)):
            leads = write.statement in ast.walk(node) or (
                type(node.body[-1]) is ast.Return and node.lineno < line
            )
            if leads and any(self._flow.shared(one, code) & changed for one in ast.walk(node.test)):
                yield node

    def _shows(self, choice: ast.If, write: Write) -> bool:
        """Whether the run goes on in another way for it, as in `if not shown: text += notice`."""
        code, inside = write.code, set(ast.walk(choice))
        own = self._flow.shared(write.place, code)
        ends = (one.value for one in inside if isinstance(one, ast.Return) and one.value)
        bound = {one.id for one in inside if isinstance(one, ast.Name) and type(one.ctx) is ast.Store}
        used = {one.id for one in self._graph.nodes[code] if isinstance(one, ast.Name) and one not in inside}
        stored = set(map(last_name, ast.walk(write.statement)))
        return bool((bound & used).intersection(code.co_varnames) - stored) or any(
            not self._flow.shared(one, code) & own for one in ends
        )

    def _is_cache(self, write: Write, *, is_own: bool) -> bool:
        """It is named so, or is filled where it lacks a value, after which the run goes on as with a hit."""
        code, statement = write.code, write.statement
        if is_cached(code) or _CACHE.search(" ".join([code.co_qualname, *self._writes[write].values()])):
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
                own = self._flow.shared(write.place, code)
                return any(own & self._flow.shared(one, code) for one in ast.walk(first))
        return any(not self._shows(one, write) for one in self._guards(write))

    def _is_notice(self, write: Write) -> bool:
        """A switch that makes the first run go another way."""
        code, own = write.code, self._flow.shared(write.place, write.code)
        tests = (one.test for one in self._graph.nodes[code] if isinstance(one, ast.IfExp))
        return any(self._shows(one, write) for one in self._guards(write)) or any(
            own & self._flow.shared(one, code) for test in tests for one in ast.walk(test)
        )

    def _is_throttle(self, write: Write) -> bool:
        """Its function waits for as long as that says. A provider's limit holds for a job's calls too."""
        own = self._flow.shared(write.place, write.code)
        for choice in (one for one in self._graph.nodes[write.code] if isinstance(one, ast.If | ast.While)):
            waits = "sleep" in map(last_name, ast.walk(choice))
            if waits and any(own & self._flow.measured(one, write.code) for one in ast.walk(choice.test)):
                return True
        return False

    def _is_set_anew(self, write: Write) -> bool:
        """What a function always sets or empties before it uses it holds nothing for that one's next call."""
        statements = getattr(self._graph.nodes[write.code][0], "body", None)
        resets = write.method == "clear" or (write.is_variable and not self._builds_up(write))
        if not (resets and isinstance(statements, list)):
            return False
        using = [one for one in statements if last_name(write.place) in map(last_name, ast.walk(one))]
        return len(using) > 1 and write.statement in (using[0], getattr(using[0], "value", None))
