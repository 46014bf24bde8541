"""What a graph keeps in the process's memory, where its later runs find it."""

import ast
import itertools
from collections.abc import Collection, Iterator
from enum import Enum, auto
from functools import cached_property
from types import CodeType

from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables.history import RunnableWithMessageHistory

from mapl_flow.runtime.effects.changes import names_of
from mapl_flow.runtime.effects.code_values import function_of, last_name
from mapl_flow.runtime.effects.flow import Flow, Test
from mapl_flow.runtime.effects.harmless_writes import HarmlessWrites
from mapl_flow.runtime.effects.shared_things import SharedThings
from mapl_flow.runtime.effects.usage import MAKING, Thing, Usage
from mapl_flow.runtime.effects.writes import Write, is_cached
from mapl_flow.runtime.scopes import VERSION_KEY

_ASKING = ("invoke", "ainvoke", "batch", "abatch", "completion", "acompletion")
_OF_AN_SDK = ("completions", "messages", "responses")
_OF_THE_RUN = ("get_config", "get_runtime", "interrupt")
# A number or a turn that is passed over does no harm.
_SERIALS = {itertools.count, itertools.cycle}


class Kept(Enum):
    STATE = auto()
    # By user or by task.
    COUNT = auto()
    # All runs add to it or take from it alike, until it is reached.
    LIMIT = auto()


class KeptState:
    def __init__(self, graph: Usage) -> None:
        self._graph, self._flow = graph, Flow(graph)
        self._things = SharedThings(graph, self._flow, graph.nodes)
        made = {code for code, classes in graph.classes.items() if classes & self._flow.called}
        writes = (one for one in self._flow.writes if one.code.co_name not in MAKING or one.code in made)
        self._writes = {one: things for one in writes if (things := self._things.changed_by(one))}
        self._harmless = HarmlessWrites(graph, self._flow, self._writes)

    def answers(self) -> Iterator[tuple[CodeType, str]]:
        """Each function that keeps a model's answers, with the name of their place."""
        is_answer = self._flow.spread(self._asks)
        for code in filter(is_cached, self._graph.nodes):
            if any(is_answer(one, code) for one in self._flow.results_of(code)):
                yield code, "@cache"
        for write, things in self._writes.items():
            if write.value and not write.is_variable and is_answer(write.value, write.code):
                read = (one for one in things if one in self._things.read)
                yield from (
                    (write.code, things[one]) for one in read if not self._harmless.is_passing(write, one)
                )
        for chain in self._graph.objects(RunnableWithMessageHistory):
            if getter := function_of(chain.get_session_history):
                results = self._flow.results_of(code := getter.__code__)
                yield from ((code, name) for one in results for _, name in self._flow.shared(one, code))

    def changes(
        self, readers: Collection[CodeType] | None = None
    ) -> Iterator[tuple[Write, Thing, str, Kept]]:
        """What a run says, counts or uses up. With `readers`, only what those functions read."""
        shared = self._things if readers is None else SharedThings(self._graph, self._flow, readers)
        for write, things in self._writes.items():
            is_own = self._is_of_run(write.statement, write.code) or self._is_decided(write)
            if self._harmless.is_cache(write, is_own=is_own) or (
                not is_own and self._harmless.is_pacing(write)
            ):
                continue
            for thing, name in things.items():
                if not self._harmless.is_passing(write, thing) and (
                    kind := self._kind(write, thing, shared, is_own=is_own)
                ):
                    yield write, thing, name, kind

    def _kind(self, write: Write, thing: Thing, shared: SharedThings, *, is_own: bool) -> Kept | None:
        """`is_own` says that it depends on what the run was given or told."""
        is_read, is_limited = thing in shared.read, thing in shared.limited
        others = [one for one, things in self._writes.items() if thing in things and one is not write]
        if is_own and (is_read or (is_limited and write.is_adding)):
            return Kept.COUNT if write.is_count else Kept.STATE if is_read else Kept.LIMIT
        if write.method in ("next", "anext"):
            kinds = map(type, self._graph.values_of(names_of(write.place, write.code)))
            return None if _SERIALS.intersection(kinds) else Kept.LIMIT
        if write.direction < 0 and not any(one.direction >= 0 for one in others):
            is_used = bool(write.method) and write.statement not in self._unused
            return Kept.STATE if is_read or is_used else None
        if write.is_count or write.is_adding or isinstance(write.statement, ast.AugAssign):
            # A count that starts over is a turn, or of failures in a row.
            starts_over = write.is_variable and any(one.direction == 0 and not one.is_count for one in others)
            return Kept.LIMIT if is_limited and not starts_over else None
        return (
            Kept.STATE if is_read and (self._flow.is_step(write) or self._harmless.is_notice(write)) else None
        )

    def is_by_version(self, write: Write) -> bool:
        """Whether the run's version chooses its place."""
        parts = (one for one in ast.iter_child_nodes(write.statement) if one is not write.value)
        return any(self._is_of_version(one, write.code) for one in parts)

    @cached_property
    def _is_of_version(self) -> Test:
        def is_key(node: ast.AST, code: CodeType) -> bool:
            named = self._graph.values_of(names_of(node, code)) if isinstance(node, ast.Name) else []
            return any(type(one) is str and one == VERSION_KEY for one in [getattr(node, "value", 0), *named])

        sources = set[ast.AST]()
        for code, node in self._graph.all_nodes():
            if any(is_key(one, code) for one in ast.iter_child_nodes(node)):
                sources.update(ast.walk(node))
        return self._flow.spread(lambda node, _: node in sources)

    @cached_property
    def _is_of_run(self) -> Test:
        return self._flow.spread(lambda *given: self._asks(*given) or self._is_given(*given))

    @cached_property
    def _unused(self) -> set[ast.AST]:
        return {one.value for _, one in self._graph.all_nodes() if isinstance(one, ast.Expr)}

    def _asks(self, node: ast.AST, code: CodeType) -> bool:
        match node:
            case ast.Call(ast.Attribute(asked, "create" | "parse")):
                return last_name(asked) in _OF_AN_SDK
            case ast.Call(function) if last_name(function) in _ASKING:
                asked = getattr(function, "value", function)
                kinds = [type(one) for one in self._graph.values_of(names_of(asked, code)) if one is not None]
                if not kinds:
                    # One that has not been made yet is known only by its name.
                    return not last_name(asked).lower().endswith("retriever")
                return not any(issubclass(one, BaseRetriever) for one in kinds)
        return False

    def _is_given(self, node: ast.AST, code: CodeType) -> bool:
        """A parameter that none of the app's own calls fills is filled by the graph."""
        match node:
            case ast.Name(name) if name not in ("self", "cls") and (code, name) not in self._flow.given:
                parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                return name in parameters and not self._graph.values_of([(code, name)])
        return isinstance(node, ast.Call) and last_name(node.func) in _OF_THE_RUN

    def _is_decided(self, write: Write) -> bool:
        """As in `if state["stop"]: paused = True`."""
        choices = (one for one in self._graph.nodes[write.code] if isinstance(one, ast.If))
        around = (one for one in choices if write.statement in ast.walk(one))
        return isinstance(write.statement, ast.Assign) and any(
            self._is_of_run(one.test, write.code) for one in around
        )
