"""A graph that a function makes anew for each run, from its config, as under LangGraph's server."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, get_args, get_origin

from anyio.from_thread import start_blocking_portal
from langchain_core.callbacks import CallbackManager
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import (
    ensure_config,
    get_callback_manager_for_config,
    var_child_runnable_config,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from pydantic import BaseModel

from mapl_flow.core.errors import InputError
from mapl_flow.core.variables import holding
from mapl_flow.runtime.job_scope import job_of, sandbox_of
from mapl_flow.runtime.scopes import TeamScope, handlers_of
from mapl_flow.teams.graph_io import Graph
from mapl_flow.teams.team_graph import plain_graph

_KEPT = ("checkpointer", "store", "cache")


def compiled(graph: Any) -> Graph:
    try:
        graph = graph.compile() if isinstance(graph, StateGraph) else graph
    except ValueError as error:
        raise InputError(f"The graph cannot be compiled: {error}") from error
    if not isinstance(graph, Pregel):
        raise InputError(f"A team needs a LangGraph graph, and not {graph!r:.60}.")
    return plain_graph(graph)


def asks_for(parameter: inspect.Parameter) -> str | None:
    """Of a factory's two arguments, the one that a parameter's annotation or name says it takes."""
    written = str(parameter.annotation)
    if "Runtime" in written or (parameter.name == "runtime" and "RunnableConfig" not in written):
        return "runtime"
    return "config" if "RunnableConfig" in written or parameter.name == "config" else None


def is_deferred(made: Any) -> bool:
    return inspect.isawaitable(made) or isinstance(made, AbstractContextManager | AbstractAsyncContextManager)


@dataclass(frozen=True)
class Factory:
    """A team also keeps one graph of the factory's, which tells its nodes and its state, and never runs."""

    make: Callable[..., Any]
    # What that graph came with and each run gets anew, such as a checkpointer whose connection is closed.
    per_run: Mapping[str, Any] = field(default_factory=dict)

    def first_graph(self, defaults: Mapping[str, Any]) -> tuple["Factory", Graph]:
        """`defaults` are for the `configurable` of every run."""
        config = RunnableConfig(configurable=dict(defaults))
        with self.open(None, config) as graph:
            parts = {key: getattr(graph, key) for key in _KEPT}
        own = {key: one for key, one in parts.items() if not isinstance(one, InMemorySaver | InMemoryStore)}
        return replace(self, per_run=own), graph.copy({"config": config})

    def is_per_run(self, first: Graph, part: str) -> bool:
        return part in self.per_run and getattr(first, part) is self.per_run[part]

    @contextmanager
    def open(self, first: Graph | None, config: RunnableConfig | None, run: Any = None) -> Iterator[Graph]:
        """`run` has the keyword arguments of a run, and is None if the graph is only to be read."""
        with ExitStack() as stack:
            with self._called(first, config, run) as made:
                if isinstance(made, AbstractContextManager):
                    made = stack.enter_context(made)
                elif is_deferred(made):
                    # Its loop has to last, for the connections that it holds.
                    portal = stack.enter_context(start_blocking_portal())
                    made = stack.enter_context(portal.wrap_async_context_manager(_awaited(made)))
            yield self._fitted(compiled(made), first)

    @asynccontextmanager
    async def aopen(
        self, first: Graph, config: RunnableConfig | None, run: Any = None
    ) -> AsyncIterator[Graph]:
        async with AsyncExitStack() as stack:
            with self._called(first, config, run) as made:
                made = await stack.enter_async_context(_awaited(made))
            yield self._fitted(compiled(made), first)

    @contextmanager
    def _called(self, first: Graph | None, given: RunnableConfig | None, run: Any) -> Iterator[Any]:
        config = ensure_config(given)
        bound = ((first.config if first else None) or {}).get("configurable", {})
        config["configurable"] = {**bound, **config["configurable"]}
        config["configurable"]["__is_for_execution__"] = run is not None
        arguments = {
            name: _runtime(first, config, run) if asks_for(one) == "runtime" else config
            for name, one in inspect.signature(self.make).parameters.items()
            if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            if asks_for(one) or one.default is one.empty
        }
        # To the guard on side effects it is a node of the team, so `safe_nodes` can name it.
        scopes: list[Any] = handlers_of(TeamScope, config.get("callbacks"))
        place = {"langgraph_checkpoint_ns": getattr(self.make, "__name__", "graph")}
        around: RunnableConfig = {**config, "callbacks": CallbackManager(scopes, scopes), "metadata": place}
        try:
            with holding(var_child_runnable_config, around):
                yield self.make(**arguments)
        except Exception as error:
            # A job that got no run would stop, and the fault may lie in this one's config.
            if run is not None and job_of():
                get_callback_manager_for_config(config).on_chain_start(None, {}).on_chain_error(error)
            raise

    def _fitted(self, graph: Graph, first: Graph | None) -> Graph:
        """With what the team has been given, and with the memory that its runs share."""
        if first is None:
            return graph
        given = {key: getattr(first, key) for key in _KEPT if not self.is_per_run(first, key)}
        name = first.name if graph.name == "LangGraph" else graph.name
        return graph.copy({**given, "name": name}).with_config(first.config)


@asynccontextmanager
async def _awaited(made: Any) -> AsyncIterator[Any]:
    if isinstance(made, AbstractAsyncContextManager):
        async with made as graph:
            yield graph
    elif isinstance(made, AbstractContextManager):
        with made as graph:
            yield graph
    else:
        yield await made if inspect.isawaitable(made) else made


class _Context(dict[str, Any]):
    """The server hands a factory a dict, its docs read attributes, and a log has the graph's own class."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _runtime(first: Graph | None, config: RunnableConfig, run: Any) -> Any:
    from langgraph_sdk.runtime import ServerRuntime

    # Its two classes have no public names.
    kinds: Any = map(get_origin, get_args(ServerRuntime.__value__))
    running, reading = kinds
    store = (first.store if first else None) or InMemoryStore()
    if sandbox := sandbox_of(config.get("callbacks")):
        store = sandbox.memory.swap(store)
    shared = {"store": store, "user": config["configurable"].get("langgraph_auth_user")}
    if run is None:
        return reading(access_context="assistants.read", **shared)
    context = run.get("context")
    if isinstance(context, BaseModel | dict):
        context = _Context(context)
    elif is_dataclass(context):
        context = _Context({one.name: getattr(context, one.name) for one in fields(context)})
    return running(access_context="threads.create_run", context=context, **shared)
