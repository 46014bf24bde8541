"""A team: a compiled LangGraph graph with a name, its agents, a reward and a version."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    aclosing,
    contextmanager,
    nullcontext,
)
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import DEFAULT_RECURSION_LIMIT, merge_configs
from langgraph.graph import StateGraph
from langgraph.store.base import BaseStore

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.plugins import load_plugin
from mapl_flow.core.records import BASE, Task
from mapl_flow.core.text.limits import MOST_AGENTS, MOST_STEPS, USUAL_STEPS
from mapl_flow.core.text.templates import placeholders
from mapl_flow.core.versions import LIVE, AgentSettings, Version
from mapl_flow.models.agent import Agent
from mapl_flow.models.agent_weights import Source, Weights
from mapl_flow.rewards import Reward, check_reward
from mapl_flow.runtime.job_scope import LiveRuns, job_of, sandbox_of
from mapl_flow.runtime.record import current_recording
from mapl_flow.runtime.recording.entrypoints import is_entrypoint
from mapl_flow.runtime.revisions.chat_models import revise_chat_models
from mapl_flow.runtime.revisions.naming import Namer
from mapl_flow.runtime.run_threads import follow_threads
from mapl_flow.runtime.sandbox.guard import checked_stand_ins, tool_names
from mapl_flow.runtime.scopes import TEAM_KEY, VERSION_KEY, TeamScope, handlers_of
from mapl_flow.store import Store, StoreLike, as_store, listeners
from mapl_flow.teams.file.builders import first_graph
from mapl_flow.teams.graph_factory import Factory, compiled
from mapl_flow.teams.graph_io import Graph, checked_end, state_for
from mapl_flow.teams.graph_tools import note_apps_code
from mapl_flow.teams.hooks import Hooks, call_hooks
from mapl_flow.teams.live_version import Following, Moment, Staying, apaused_at, goes_on, paused_at
from mapl_flow.teams.load_reward import load_reward
from mapl_flow.teams.team_graph import GIVEN_LATER, LikeItsGraph, as_graph_of, plain_graph, team_of
from mapl_flow.teams.weights import (
    Learned,
    cast,
    check_adapters_have_agents,
    load_learned,
    revised,
    weights_in,
)

if TYPE_CHECKING:
    from mapl_flow.models.engine.weights.lora import AgentWeights

logger = logging.getLogger(__name__)


class Team(LikeItsGraph):
    """Stands wherever its graph did. Each agent in it answers as the team's version has it.

    `name` is by default the one that `record` gives the graph. A team that declares no `agents` follows its
    live version: in `store`, or else in the store that records it, or else in the default one.
    So does any team that is given a `store`.

    `graph` may also be a factory, as in a langgraph.json: a function that makes one from each run's config.

    The graph takes `input`, with optional `fields` and `messages`, and returns `output` and `outputs`.
    Or its state has `messages`, and the last is its answer. For any other, `input` is the key that takes a
    task's text, or a function from a task to the state, and `output` a key or a function of the last state.

    A run that is not live runs only `safe_tools`. `stand_ins` gives others a function or a text, by name.
    Only the code of `safe_nodes` may send a request that writes, or a mail, or start a process in such a run.
    In an evaluation or a rollout, `resume` answers each interrupt: a value, or a function of the question.
    `check_task` raises InputError for a task that the graph could not run, before a job starts.
    A run fails if it takes more than `max_steps` steps of the graph, by default 200.
    """

    name: str
    # If it follows the live version of whichever store records it: the team that it is, or is a copy of.
    _seeker: "Team | None" = None
    # For the team of one run: what marks the run as assigned by a release.
    share_tag: str | None = None
    # If it follows its live version: the store's `Traffic.edition` when it read that.
    edition: int | None = None
    # If it names a version that has examples, which a deletion may take away.
    _stays: Staying | None = None
    # For the team of a job.
    moment: Moment | None = None

    def __init__(
        self,
        graph: Graph | StateGraph[Any, Any, Any, Any] | Callable[..., Any],
        *,
        name: str | None = None,
        agents: Sequence[Agent] = (),
        reward: Reward | str | None = None,
        hooks: Sequence[Hooks] = (),
        input: str | Callable[[Task], Any] | None = None,
        output: str | Callable[[Any], Any] | None = None,
        safe_tools: Iterable[Any] = (),
        safe_nodes: Iterable[Any] = (),
        stand_ins: Mapping[str, Any] | None = None,
        resume: Any = None,
        check_task: Callable[[Task], None] | None = None,
        max_steps: int | None = None,
        store: StoreLike = None,
    ) -> None:
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise InputError(f"A team's name must be some text, not {name!r}.")
        self.factory: Factory | None = getattr(team_of(graph), "factory", None)
        if callable(graph):
            self.factory, graph = first_graph("The graph's factory", graph, {})
        self.plain = graph = compiled(graph)
        note_apps_code(graph, self.factory and self.factory.make)
        # For a graph that counts on its server for long-term memory: the empty one that a job lends it.
        self.lent_store: BaseStore | None = None
        recording = current_recording()
        self.name = name or (recording and recording.team) or _recorded_name(graph)
        self._is_named = bool(name)
        self.agents: Mapping[str, Agent] = by_name(agents)
        self.reward = None if reward is None else load_reward(reward)
        self.hooks = tuple(hooks)
        self.version: Version | None = None
        self.version_name = BASE
        self.settings: Mapping[str, AgentSettings] = {}
        self.check_task = check_task
        self.input = checked_end("input", input, graph)
        self.output = checked_end("output", output, graph)
        self.safe_tools, self.stand_ins = tool_names(safe_tools), checked_stand_ins(stand_ins)
        self.safe_nodes = node_names(safe_nodes)
        self.resume = resume
        self.max_steps = checked_steps(max_steps)
        self._bound_steps: int | None = None
        self.needs_sync = False
        # For a team that was made from another: that one, and the structure with its options.
        self.as_declared: Self | None = None
        self.structure: tuple[str, Mapping[str, Any]] = ("", {})
        # For a team from a file: its path, and a hash of its text.
        self.source: tuple[Path, str] | None = None
        # The keys of `outputs`, which a reward scores.
        self.roles = list(self.agents)
        self.built_in = False
        # What a structure says of itself to its trainers, and what the version's artifact for it loads as.
        self.layout: Any = None
        self.learned: Learned | None = None
        self.follows: Following | None = None
        follow_threads()
        # Agents that follow this team's live version in one graph do so in another.
        sources = (agent.source for agent in self.agents.values())
        if source := next((one for one in sources if type(one) is Source and one.team == self.name), None):
            Following(source.store).start(self)
        if store is not None:
            self._follow(as_store(store))
        elif not self.agents:
            self._seeker = self

    @property
    def graph(self) -> Graph:
        """The compiled graph. It answers at the team's version, as the team does."""
        return as_graph_of(self, self.plain)

    @graph.setter
    def graph(self, graph: Graph) -> None:
        self.plain = plain_graph(graph)

    def __repr__(self) -> str:
        return f"Team({self.name!r}, agents={list(self.agents)}, version={self.version_name!r})"

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        """This team on a copy of its graph, such as one with another checkpointer."""
        team = copy.copy(self)
        team.plain = self.plain.copy(update)
        return team

    def with_config(self, config: RunnableConfig | None = None, **kwargs: Any) -> Self:
        team = super().with_config(config, **kwargs)
        team._bound_steps = {**(config or {}), **kwargs}.get("recursion_limit", self._bound_steps)  # noqa: SLF001
        return team

    def with_version(self, version: Version | str, store: StoreLike = None) -> Self:
        """This team with a version's weights. A name, such as v1, latest or base, is looked up in `store`,
        by default the one that the team follows.

        At `live`, each run gets the version that is live when it starts, and the hooks hear of feedback.
        """
        if version == LIVE:
            team = copy.copy(self)
            team._seeker = None  # noqa: SLF001
            team._follow(as_store(store))  # noqa: SLF001
            return team
        team = self.at_version(version, store)
        if team.version and team.version.examples:
            team._stays = stays = Staying(self._store_or(store), team.version)  # noqa: SLF001
            stays.start(team)
        return team

    def _store_or(self, given: StoreLike) -> Store:
        own = self.follows or self._stays
        return own.store if given is None and own else as_store(given)

    def at_version(self, version: Version | str, store: StoreLike = None) -> Self:
        """This team with the version as it is now. It asks the store nothing more."""
        if isinstance(version, str):
            found = None if version == BASE else self._store_or(store).version(self.name, version)
        else:
            found = version
        own = copy.copy(self.as_declared or self)
        own.settings = found.settings if found else {}
        own.agents = declared = cast(own.agents, found, own.settings)
        if found and found.structure and own.takes(found.structure):
            own = own.restructured(found.structure)
        if found:
            check_adapters_have_agents(found, {**declared, **own.agents})
        team = own.with_weights(found.name if found else BASE, lambda agent: weights_in(found, agent))
        team.version, team.reward, team.hooks, team.moment = found, self.reward, self.hooks, self.moment
        team.learned = load_learned(found, own.layout) if found else None
        if team.plain is not self.plain:
            team.plain = team.plain.copy({key: getattr(self.plain, key) for key in GIVEN_LATER})
        return team

    def takes(self, structure: str) -> bool:
        """Whether a version's structure replaces its own. "single" only drops agents that have no role."""
        if structure == "single":
            return len(self.roles) == 1 and set(self.roles) < set(self.agents)
        return self.roles == list(self.agents)

    def _follow(self, store: Store) -> None:
        Following(store, was_given=not self._seeker).start(self)
        # A team that was not asked to follow must not silence the hooks of one that was.
        if self.hooks or not self._seeker:
            listeners[store.database.name, self.name] = lambda *told: call_hooks(self.hooks, *told)

    def _find_store(self, config: RunnableConfig | None) -> None:
        """Only a run shows where it is recorded, as an app may make its team before it starts recording."""
        recording = current_recording((config or {}).get("callbacks"))
        name = self.name if self._is_named or not recording else recording.team or _recorded_name(self.plain)
        store = recording.store if recording else self.follows.store if self.follows else as_store(None)
        if not self.follows or (self.follows.store.database.name, self.name) != (store.database.name, name):
            # A server runs a new copy of the first team for each request, which must not start anew.
            for one in dict.fromkeys([self._seeker or self, self]):
                one.name = name
                one._follow(store)  # noqa: SLF001

    def for_run(
        self, input: Any = ..., config: RunnableConfig | None = None, graph: Graph | None = None
    ) -> Self:
        """This team at the one version that a run is to use. With no input it is for a job."""
        if self._seeker:
            self._find_store(config)
        if not self.follows:
            return self._stays.current(self) if self._stays else self
        graph = graph or self.plain
        with self.opened(graph, config) if self._reconnects(graph, input) else nullcontext(graph) as own:
            paused = paused_at(self.name, own, input, config)
        return self.follows.pinned(self, paused, None if input is ... else (config or {}, graph.config))

    def for_job(self, store: Store | None) -> Self:
        """A team that was given no store is at the version that is live in the job's."""
        if store and self._seeker:
            return self.at_version(store.releases.live(self.name), store)
        return self.for_run()

    async def afor_run(self, input: Any, config: RunnableConfig | None, graph: Graph | None = None) -> Self:
        if self._seeker:
            await asyncio.to_thread(self._find_store, config)
        if not self.follows:
            return await asyncio.to_thread(self._stays.current, self) if self._stays else self
        graph = graph or self.plain
        async with (
            self.aopened(graph, config) if self._reconnects(graph, input) else nullcontext(graph) as own
        ):
            paused = await apaused_at(self.name, own, input, config)
        return await asyncio.to_thread(self.follows.pinned, self, paused, (config or {}, graph.config))

    def _reconnects(self, graph: Graph, input: Any) -> bool:
        """Whether only a new graph from the factory can tell where a run was paused."""
        return bool(goes_on(input) and self.factory and self.factory.is_per_run(graph, "checkpointer"))

    def opened(self, graph: Graph, config: Any, run: Any = None) -> AbstractContextManager[Graph]:
        """The graph for this config. `run` has a run's keyword arguments, and is None for a mere reading."""
        graph = self._with_store(graph)
        return self.factory.open(graph, config, run) if self.factory else nullcontext(graph)

    def aopened(self, graph: Graph, config: Any, run: Any = None) -> AbstractAsyncContextManager[Graph]:
        graph = self._with_store(graph)
        return self.factory.aopen(graph, config, run) if self.factory else nullcontext(graph)

    def _with_store(self, graph: Graph) -> Graph:
        return (
            graph.copy({"store": self.lent_store})
            if self.lent_store and not graph.store and job_of()
            else graph
        )

    def restructured(self, structure: str, **options: Any) -> Self:
        """The same agents in another structure, untrained."""
        if not self.built_in:
            raise InputError(f'Only the agents of a built-in structure can be made "{structure}".')
        names = self.roles if self.takes(structure) else self.agents
        agents = [self.agents[name].with_weights(Weights()) for name in names]
        make = partial(load_plugin("graphs", structure), **options)
        team: Self = make(agents, name=self.name, reward=self.reward, checkpointer=self.plain.checkpointer)
        team.hooks, team.safe_tools, team.stand_ins = self.hooks, self.safe_tools, self.stand_ins
        team.safe_nodes, team.settings = self.safe_nodes, self.settings
        team.as_declared, team.structure, team.resume = self, (structure, options), self.resume
        return team

    def with_students(self, names: Collection[str], model: str) -> Self:
        """This team with a local model in some agents' roles. One that has it keeps its weights."""
        team, settings = copy.copy(self), dict(self.settings)
        team.agents = agents = dict(self.agents)
        for name in names:
            if (agent := agents.get(name)) and agent.model == model and not agent.frozen:
                continue
            agents[name] = (
                agent.as_student(model) if agent and not agent.takes_over else Agent.in_place_of(name, model)
            )
            # A graph of the user's own may ask any chat model under that name.
            settings[name] = replace(
                settings.get(name, AgentSettings()), model=None if self.built_in else model
            )
        team.settings = {name: own for name, own in settings.items() if own}
        return team

    @property
    def students(self) -> set[str]:
        """The models that have taken over a role."""
        return {
            agent.model
            for agent in self.agents.values()
            if agent.is_local and (agent.takes_over or agent.declared.model != agent.model)
        }

    def with_adapters(self, name: str, adapters: Mapping[str, "AgentWeights | Path"]) -> Self:
        """This team in the middle of a training."""
        return self.with_weights(
            name,
            lambda a: (
                replace(a.weights, version=name, adapter=adapters[a.name])
                if a.name in adapters
                else a.weights
            ),
        )

    def with_settings(self, name: str, settings: Mapping[str, AgentSettings]) -> Self:
        """This team at a version that is not saved, with these settings in place of all of its own."""
        team, given = copy.copy(self.for_run()), {key: own for key, own in settings.items() if own}
        team.agents = {
            key: own if (own := team.agents.get(key)) and own.model == agent.model else agent
            for key, agent in cast(team.agents, team.version, given).items()
        }
        team.settings = given
        return team.with_weights(name, lambda agent: agent.weights)

    def with_weights(self, name: str, weights: Callable[[Agent], Weights]) -> Self:
        team = copy.copy(self)
        team.agents = {
            key: agent.with_weights(revised(weights(agent), name, self.settings.get(key)))
            for key, agent in self.agents.items()
        }
        team.version_name, team.follows, team._stays = name, None, None  # noqa: SLF001
        # Taken out and not set, as a team that follows copies this one's attributes over its own.
        vars(team).pop("_seeker", None)
        return team

    def check(self, tasks: Sequence[Task] = (), *, reward: bool = True) -> None:
        """Raise InputError for whatever would stop a job on these tasks, without loading any weights."""
        for task in tasks:
            self.as_state(task)
            if self.check_task:
                self.check_task(task)
        if reward:
            check_reward(self.reward, self.roles, tasks)
        for agent in self.agents.values():
            agent.check()
            if tasks and {"input", *tasks[0].fields} & set(placeholders(agent.system or "")):
                logger.warning(
                    'Agent "%s" names a column in "system", which is sent as it is. Use "prompt".', agent.name
                )

    def as_state(self, input: Any) -> Any:
        # Text may be just what an entrypoint takes.
        is_task = isinstance(input, str) and (self.input or not is_entrypoint(self.plain))
        task = Task(input) if is_task else input
        return state_for(task, self.plain, self.input, self.name) if isinstance(task, Task) else input

    @contextmanager
    def scope(self, config: RunnableConfig | None) -> Iterator[RunnableConfig]:
        """The config for one run of this team, which is at one version. The run ends with the block."""
        # Also here, as a team that was pickled was not made in this process.
        follow_threads()
        own = config.copy() if config else RunnableConfig()
        given = RunnableConfig(callbacks=own.get("callbacks"))
        around = () if sandbox_of(given["callbacks"]) else handlers_of(TeamScope, given["callbacks"])
        scope = TeamScope(self, after={one.order for one in around if one.ended})
        LiveRuns.note_run(own.get("callbacks"), self.plain)
        if self.settings:
            revise_chat_models()
        scopes: list[Any] = [scope, Namer(scope)] if self.settings else [scope]
        own["callbacks"] = merge_configs(given, {"callbacks": scopes})["callbacks"]
        own["metadata"] = {**own.get("metadata", {}), TEAM_KEY: self.name, VERSION_KEY: self.version_name}
        if self.share_tag:
            own["tags"] = [*(own.get("tags") or ()), self.share_tag]
        try:
            yield own
        finally:
            scope.ended = True

    def limited(self, config: RunnableConfig, graph: Graph) -> RunnableConfig:
        asked = config.get("recursion_limit")
        # `batch` and chains fill in LangChain's default, which nobody asked for.
        if not asked or asked == DEFAULT_RECURSION_LIMIT:
            asked = self._bound_steps or min(
                (graph.config or {}).get("recursion_limit", USUAL_STEPS), USUAL_STEPS
            )
        return {**config, "recursion_limit": self.max_steps or asked}

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        team = self.for_run(input, config)
        with team.scope(config) as own, team.opened(team.plain, own, kwargs) as graph:
            return graph.invoke(team.as_state(input), team.limited(own, graph), **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        team = await self.afor_run(input, config)
        with team.scope(config) as own:
            async with team.aopened(team.plain, own, kwargs) as graph:
                return await graph.ainvoke(team.as_state(input), team.limited(own, graph), **kwargs)

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        team = self.for_run(input, config)
        state = team.as_state(input)

        def chunks() -> Iterator[Any]:
            with team.scope(config) as own, team.opened(team.plain, own, kwargs) as graph:
                yield from graph.stream(state, team.limited(own, graph), **kwargs)

        return chunks()

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        team = await self.afor_run(input, config)
        with team.scope(config) as own:
            async with team.aopened(team.plain, own, kwargs) as graph:
                chunks: Any = graph.astream(team.as_state(input), team.limited(own, graph), **kwargs)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        yield chunk


def with_reward(team: Team, reward: Reward | str | None, store: Store | None = None) -> Team:
    """The team for one job, with the job's own reward if it has one."""
    if not isinstance(team, Team):
        raise InputError(
            f"Give a Team, such as load_team(path) or Team(graph, ...), not a {type(team).__name__}."
        )
    team = copy.copy(team.for_job(store))
    team.reward = load_reward(reward) if reward else team.reward
    team.moment = Moment(store)
    return team


def _recorded_name(graph: Graph) -> str:
    return (graph.config or {}).get("run_name") or graph.get_name()


def node_names(nodes: Iterable[Any]) -> frozenset[str]:
    """Each node is given as its name, or as the function that LangGraph names it after."""
    try:
        return tool_names(nodes)
    except InputError:
        raise InputError(f"safe_nodes must be a list of nodes' names, and is {nodes!r:.60}.") from None


def checked_steps(steps: Any) -> int | None:
    if steps is None or (type(steps) is int and 1 <= steps <= MOST_STEPS):
        return steps
    raise InputError(f'"max_steps" cannot be {steps!r:.60}. Give a whole number from 1 to {MOST_STEPS}.')


def too_many_agents(count: int) -> InputError:
    return InputError(f"A team can have {MOST_AGENTS} agents, and this one has {count:,}. Split it up.")


def by_name(agents: Sequence[Agent]) -> dict[str, Agent]:
    # Each adapter gets a folder, and some file systems ignore letter case.
    caseless: dict[str, Agent] = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise InputError(f"agents must be a list of Agent objects, and holds {agent!r:.60}.")
        if agent.name.casefold() in caseless:
            raise InputError(f'Two agents are named "{agent.name}". Give each its own name.')
        caseless[agent.name.casefold()] = agent
    if len(caseless) > MOST_AGENTS:
        raise too_many_agents(len(caseless))
    return {agent.name: agent for agent in caseless.values()}
