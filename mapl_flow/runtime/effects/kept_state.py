"""What a graph keeps in the process's memory, where its later runs find it."""

import ast
import itertools
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import cached_property
from types import CodeType

from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables.history import RunnableWithMessageHistory

from mapl_flow.runtime.effects.changes import ADDING, names_of
from mapl_flow.runtime.effects.code_values import function_of, last_name
from mapl_flow.runtime.effects.flow import Flow, Test
from mapl_flow.runtime.effects.harmless_writes import HarmlessWrites
from mapl_flow.runtime.effects.shared_things import SharedThings
from mapl_flow.runtime.effects.usage import MAKING, Thing, Usage
from mapl_flow.runtime.effects.writes import Write, is_cached

_ASKING = ("invoke", "ainvoke", "batch", "abatch", "completion", "acompletion")
_OF_AN_SDK = ("completions", "messages", "responses")
_OF_THE_RUN = ("get_config", "get_runtime", "interrupt")
# A number, a turn or a clock's tick that is passed over does no harm.
_SERIALS = {itertools.count, itertools.cycle, datetime}


class KeptState:
    """Only what the functions among `readers` read counts."""

    def __init__(self, graph: Usage, readers: Collection[CodeType]) -> None:
        self._graph, self._flow = graph, Flow(graph)
        self._things = SharedThings(graph, self._flow, readers)
        made = {code for code, classes in graph.classes.items() if classes & self._flow.called}
        writes = (one for one in self._flow.writes if one.code.co_name not in MAKING or one.code in made)
        self.writes = {one: things for one in writes if (things := self._things.changed_by(one))}
        self._harmless = HarmlessWrites(graph, self._flow, self.writes)

    def answers(self) -> Iterator[tuple[CodeType, str]]:
        """Each function that keeps a model's answers, with the name of their place."""
        is_answer = self._flow.spread(self._asks)
        for code in filter(is_cached, self._graph.nodes):
            if any(is_answer(one, code) for one in self._flow.results_of(code)):
                yield code, "@cache"
        for write, things in self.writes.items():
            if write.value and not write.is_variable and is_answer(write.value, write.code):
                read = (one for one in things if one in self._things.read)
                yield from (
                    (write.code, things[one]) for one in read if not self._harmless.is_passing(write, one)
                )
        for chain in self._graph.objects(RunnableWithMessageHistory):
            if getter := function_of(chain.get_session_history):
                results = self._flow.results_of(code := getter.__code__)
                yield from ((code, name) for one in results for _, name in self._flow.shared(one, code))

    def changes(self) -> Iterator[tuple[Write, dict[Thing, str]]]:
        """What a run says, counts or uses up. Each write comes with the things that matter, by name."""
        is_of_run = self._flow.spread(lambda *given: self._asks(*given) or self._is_given(*given))
        for write, things in self.writes.items():
            parts = filter(None, [write.statement, write.value])
            is_own = any(is_of_run(one, write.code) for one in parts) or self._is_decided(write, is_of_run)
            if not (self._harmless.is_cache(write, is_own=is_own) or self._harmless.is_throttle(write)):
                lasting = (one for one in things if not self._harmless.is_passing(write, one))
                if found := {one: things[one] for one in lasting if self._matters(write, one, is_own=is_own)}:
                    yield write, found

    def _matters(self, write: Write, thing: Thing, *, is_own: bool) -> bool:
        is_read, is_limited = thing in self._things.read, thing in self._things.limited
        kinds = map(type, self._graph.values_of(names_of(write.place, write.code)))
        if not is_own and _SERIALS.intersection(kinds):
            return False
        if not is_own and write.is_count:
            return is_limited
        if write.value:
            differs = is_own or self._flow.builds_up(write) or self._harmless.is_notice(write)
            return differs and (is_read or (is_limited and write.method in (*ADDING, "put", "put_nowait")))
        if any(one.value and thing in things for one, things in self.writes.items()):
            return is_own and is_read
        return is_read or (bool(write.method) and write.statement not in self._unused)

    @cached_property
    def _unused(self) -> set[ast.AST]:
        return {one.value for _, one in self._graph.all_nodes() if isinstance(one, ast.Expr)}

    def _asks(self, node: ast.AST, code: CodeType) -> bool:
        match node:
            case ast.Call(ast.Attribute(asked, "create" | "parse")):
                return last_name(asked) in _OF_AN_SDK
            case ast.Call(function) if last_name(function) in _ASKING:
                asked = getattr(function, "value", function)
                kinds = map(type, self._graph.values_of(names_of(asked, code)))
                # One that has not been made yet is known only by its name.
                return not (
                    "retriever" in last_name(asked).lower()
                    or any(issubclass(one, BaseRetriever) for one in kinds)
                )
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
