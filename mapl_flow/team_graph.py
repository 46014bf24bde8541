"""`team.graph`: a compiled graph like any other, whose runs are runs of its team."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import cache
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig

from mapl_flow.graph_ends import Graph

if TYPE_CHECKING:
    from mapl_flow.team import Team

# What an app or a server gives a graph after it was compiled.
_GIVEN_LATER = ("checkpointer", "store", "cache", "config")


class _OfTeam:
    """Every other way to run a graph goes through `stream` or `astream`."""

    __slots__ = ()
    _team: "Team"
    _plain: Graph

    def copy(self, update: dict[str, Any] | None = None) -> Graph:
        return as_graph_of(self._team, self._plain.copy(update))

    def __reduce__(self) -> tuple[Any, ...]:
        return as_graph_of, (self._team, self._plain)

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        team = self._team._for_run(input, config, self._plain)
        with team._scope(config) as own:
            yield from self._as_in(team).stream(input, own, **options)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        team = await self._team._afor_run(input, config, self._plain)
        with team._scope(config) as own:
            chunks: Any = self._as_in(team).astream(input, own, **options)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    def _as_in(self, team: "Team") -> Graph:
        """A version may have been trained in another structure."""
        graph = plain_graph(team.graph)
        if getattr(graph, "builder", None) is getattr(self._plain, "builder", None):
            return self._plain
        return graph.copy({key: getattr(self._plain, key) for key in _GIVEN_LATER})


@cache
def _class_for(kind: type) -> type:
    return type(kind.__name__, (_OfTeam, kind), {"__slots__": ("_team", "_plain")})


def as_graph_of(team: "Team", graph: Graph) -> Graph:
    """It shares the graph's attributes, so that setting its checkpointer sets the team's."""
    own: Any = object.__new__(_class_for(type(graph)))
    own.__dict__, own._team, own._plain = vars(graph), team, graph
    return own  # type: ignore[no-any-return]


def plain_graph(graph: Graph) -> Graph:
    return graph._plain if isinstance(graph, _OfTeam) else graph
