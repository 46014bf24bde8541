"""What makes a `Team`, and `team.graph`, a compiled graph like any other, whose runs are the team's."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import cache
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from mapl_flow.runtime.run_streams import bind_streams_of
from mapl_flow.teams.graph_io import Graph
from mapl_flow.teams.live_version import VersionedTeam

# What an app or a server gives a graph after it was compiled.
GIVEN_LATER = ("checkpointer", "store", "cache", "config")


class _Threads:
    """Reads and edits a thread with the graph that would run it. `update_state` comes here too."""

    __slots__ = ()
    if TYPE_CHECKING:

        @property
        def of_team(self) -> VersionedTeam: ...
        @property
        def of_plain(self) -> Graph: ...

    def get_state(self, config: RunnableConfig, **options: Any) -> StateSnapshot:
        with self.of_team.opened(self.of_plain, config) as graph:
            return graph.get_state(config, **options)

    async def aget_state(self, config: RunnableConfig, **options: Any) -> StateSnapshot:
        async with self.of_team.aopened(self.of_plain, config) as graph:
            return await graph.aget_state(config, **options)

    def get_state_history(self, config: RunnableConfig, **options: Any) -> Iterator[StateSnapshot]:
        with self.of_team.opened(self.of_plain, config) as graph:
            states = list(graph.get_state_history(config, **options))
        yield from states

    async def aget_state_history(
        self, config: RunnableConfig, **options: Any
    ) -> AsyncIterator[StateSnapshot]:
        async with self.of_team.aopened(self.of_plain, config) as graph:
            states = [state async for state in graph.aget_state_history(config, **options)]
        for state in states:
            yield state

    def bulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        """An update follows a node's edges, and those may ask an agent."""
        team = self.of_team.for_run(None, config, self.of_plain)
        with team.scope(config) as own, team.opened(self.of_plain, config) as graph:
            return graph.bulk_update_state({**config, "callbacks": own["callbacks"]}, supersteps)

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        team = await self.of_team.afor_run(None, config, self.of_plain)
        with team.scope(config) as own:
            async with team.aopened(self.of_plain, config) as graph:
                return await graph.abulk_update_state({**config, "callbacks": own["callbacks"]}, supersteps)


class LikeItsGraph(_Threads, Pregel[Any, Any, Any, Any]):
    """LangGraph and its server take nothing but a `Pregel`. This one's parts are those of `plain`."""

    plain: Graph

    @property
    def of_team(self) -> Any:
        return self

    @property
    def of_plain(self) -> Graph:
        return self.plain

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """LangGraph's would have a web service draw it."""
        return {"text/plain": repr(self)}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__") or "plain" not in vars(self) or not hasattr(self.plain, name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self.plain, name)


def _from_plain(name: str) -> property:
    return property(lambda self: getattr(self.plain, name), lambda self, new: setattr(self.plain, name, new))


# `__getattr__` is not asked for what is set, nor for what `Pregel` has a default or a method for.
_SCHEMAS = (name for name in vars(Pregel) if name.endswith(("_schema", "_jsonschema", "Type")))
for _name in {*Pregel.__annotations__, *_SCHEMAS} - {"name"}:
    setattr(LikeItsGraph, _name, _from_plain(_name))


class _OfTeam(_Threads):
    """Every other way to run a graph goes through `stream` or `astream`."""

    __slots__ = ()

    def copy(self, update: dict[str, Any] | None = None) -> Graph:
        return as_graph_of(self.of_team, self.of_plain.copy(update))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_graph_of, (self.of_team, self.of_plain)

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        team = self.of_team.for_run(input, config, self.of_plain)
        with team.scope(config) as own, team.opened(self._as_in(team), own, options) as graph:
            yield from graph.stream(input, own, **options)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        team = await self.of_team.afor_run(input, config, self.of_plain)
        with team.scope(config) as own:
            async with team.aopened(self._as_in(team), own, options) as graph:
                chunks: Any = graph.astream(input, own, **options)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        yield chunk

    def _as_in(self, team: VersionedTeam) -> Graph:
        """A version may have been trained in another structure."""
        graph = team.plain
        if getattr(graph, "builder", None) is getattr(self.of_plain, "builder", None):
            return self.of_plain
        return graph.copy({key: getattr(self.of_plain, key) for key in GIVEN_LATER})


bind_streams_of(_OfTeam)


@cache
def _class_for(kind: type) -> type:
    return type(kind.__name__, (_OfTeam, kind), {"__slots__": ("of_team", "of_plain")})


def as_graph_of(team: VersionedTeam, graph: Graph) -> Graph:
    """It shares the graph's attributes, so that setting its checkpointer sets the team's."""
    own: Any = object.__new__(_class_for(type(graph)))
    own.__dict__, own.of_team, own.of_plain = vars(graph), team, graph
    return own  # type: ignore[no-any-return]


def plain_graph(graph: Graph) -> Graph:
    return graph.of_plain if isinstance(graph, _Threads) else graph


def team_of(graph: Any) -> Any:
    """The team that a graph is, or is that of."""
    return graph.of_team if isinstance(graph, _Threads) else None
