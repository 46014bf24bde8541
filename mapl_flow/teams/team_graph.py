"""`team.graph`: a compiled graph like any other, whose runs are runs of its team."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import cache
from typing import Any

from langchain_core.runnables import RunnableConfig

from mapl_flow.teams.graph_io import Graph
from mapl_flow.teams.live_version import VersionedTeam

# What an app or a server gives a graph after it was compiled.
_GIVEN_LATER = ("checkpointer", "store", "cache", "config")


class _OfTeam:
    """Every other way to run a graph goes through `stream` or `astream`."""

    __slots__ = ()
    of_team: VersionedTeam
    of_plain: Graph

    def copy(self, update: dict[str, Any] | None = None) -> Graph:
        return as_graph_of(self.of_team, self.of_plain.copy(update))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_graph_of, (self.of_team, self.of_plain)

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        team = self.of_team.for_run(input, config, self.of_plain)
        with team.scope(config) as own:
            yield from self._as_in(team).stream(input, own, **options)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        team = await self.of_team.afor_run(input, config, self.of_plain)
        with team.scope(config) as own:
            chunks: Any = self._as_in(team).astream(input, own, **options)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    def _as_in(self, team: VersionedTeam) -> Graph:
        """A version may have been trained in another structure."""
        graph = team.plain
        if getattr(graph, "builder", None) is getattr(self.of_plain, "builder", None):
            return self.of_plain
        return graph.copy({key: getattr(self.of_plain, key) for key in _GIVEN_LATER})


@cache
def _class_for(kind: type) -> type:
    return type(kind.__name__, (_OfTeam, kind), {"__slots__": ("of_team", "of_plain")})


def as_graph_of(team: VersionedTeam, graph: Graph) -> Graph:
    """It shares the graph's attributes, so that setting its checkpointer sets the team's."""
    own: Any = object.__new__(_class_for(type(graph)))
    own.__dict__, own.of_team, own.of_plain = vars(graph), team, graph
    return own  # type: ignore[no-any-return]


def plain_graph(graph: Graph) -> Graph:
    return graph.of_plain if isinstance(graph, _OfTeam) else graph
