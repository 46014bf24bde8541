"""What the structures share: the node that an agent becomes, and the team around the graph."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, TypedDict

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.constants import TAG_HIDDEN
from langgraph.graph import END, START, StateGraph
from langgraph.types import Overwrite

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Task
from mapl_flow.core.text.limits import USUAL_STEPS
from mapl_flow.core.text.templates import fill
from mapl_flow.models.agent import Agent
from mapl_flow.rewards import Reward
from mapl_flow.runtime.scopes import AGENT_KEY
from mapl_flow.teams.team import Team, by_name
from mapl_graphs.failures import Failures, left_out
from mapl_graphs.inline import Step, inline_node
from mapl_graphs.prompts import Briefing, warn_if_blind
from mapl_graphs.state import TeamInput, TeamOutput, TeamState, task_in
from mapl_graphs.tool_loop import with_tool_loop

# An agent's name has no parentheses, so every other node's name has some.
BEGIN = "(begin)"
ANSWER = "(answer)"

# Python's default of 6 threads on 2 cores would make the agents of a larger team take turns.
_THREADS = 64
# Of nodes in which an agent answers: agents times rounds or layers.
MOST_NODES = 1000

Update = dict[str, Any]
Prompt = Callable[[Task, Mapping[str, str]], str]
# A prompt, with settings for that call alone.
Question = tuple[str, Mapping[str, Any]]
_Arguments = ParamSpec("_Arguments")


class Common(TypedDict, total=False):
    """What every structure takes besides its agents and its options."""

    name: str
    reward: Reward | str | None
    checkpointer: Any


def structure(build: Callable[_Arguments, Team]) -> Callable[_Arguments, Team]:
    """Spells out `**common` in the signature, with its defaults, for team files and their schema.

    The team notes its structure and the options that are not at their defaults, which a resume checks.
    """
    defaults: dict[str, Any] = {
        "name": build.__name__.replace("_", "-"),
        "reward": None,
        "checkpointer": None,
    }
    *own, _ = inspect.signature(build).parameters.values()
    common = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=defaults[key], annotation=kind)
        for key, kind in Common.__annotations__.items()
    ]
    signature = inspect.Signature([*own, *common], return_annotation=Team)

    @wraps(build)
    def noting(*arguments: _Arguments.args, **given: _Arguments.kwargs) -> Team:
        bound = signature.bind(*arguments, **given).arguments
        for key, value in defaults.items():
            given.setdefault(key, value)
        team = build(*arguments, **given)
        changed = [one.name for one in own if bound.get(one.name, one.default) != one.default]
        team.structure = build.__name__, {key: bound[key] for key in changed}
        return team

    noting.__signature__ = signature  # type: ignore[attr-defined]
    return noting


class TeamBuilder:
    """A structure adds its nodes and calls `finish`. A node runs once all of its `after` have run."""

    def __init__(self, agents: Sequence[Agent], common: Common) -> None:
        self._agents, self._common = by_name(agents), common
        if not self._agents:
            raise InputError("A team needs at least one agent.")
        self.graph = StateGraph(TeamState, input_schema=TeamInput, output_schema=TeamOutput)
        self._prompts: list[Prompt] = []
        self._calls = 0
        self.add_node(BEGIN, self._begin, after=[START])

    def add_node(
        self,
        node: str,
        run: Callable[[TeamState], Update],
        arun: Callable[[TeamState], Awaitable[Update]] | None = None,
        *,
        after: Sequence[str],
    ) -> None:
        """Add a node that is no agent. Without `arun`, `run` must not block."""
        self.graph.add_node(node, RunnableLambda(run, arun) if arun else inline_node(run))
        self._wait_for(after, node)

    def add_agent(
        self,
        agent: Agent,
        briefing: Briefing | None = None,
        *,
        after: Sequence[str] = (BEGIN,),
        visit: str | None = None,
        also: Callable[[TeamState], Update] = lambda _: {},
        may_fail: Failures = (),
    ) -> str:
        """Add a node where the agent answers, and return its name. `visit` tells its later nodes apart."""
        briefing = briefing or Briefing()
        if not briefing.sees:
            warn_if_blind(agent)
        return self.add_call(
            f"{agent.name} ({visit})" if visit else agent.name,
            agent,
            self.asking(partial(briefing.prompt, agent)),
            lambda state, reply: {"outputs": {agent.name: str(reply.text)}, **also(state)},
            after=after,
            may_fail=may_fail,
        )

    def asking(self, prompt: Prompt) -> Callable[[TeamState], Question]:
        """The question `prompt(task, answers)`, which is checked as by `checks`."""
        self.checks(prompt)
        return lambda state: (prompt(task_in(state), state["outputs"]), {})

    def checks(self, prompt: Prompt) -> None:
        """Have a prompt filled in for each task before any call is made, to find a missing column."""
        self._prompts.append(prompt)

    def add_call(
        self,
        node: str,
        agent: Agent,
        ask: Callable[[TeamState], Question | None],
        read: Callable[[TeamState, AIMessage], Update] | None = None,
        *,
        after: Sequence[str],
        may_fail: Failures = (),
    ) -> str:
        """With no question, no call is made. An error among `may_fail` goes to the state's `failed`."""
        self._calls += 1
        if self._calls > MOST_NODES:
            raise InputError(
                f"This team's agents would answer more than {MOST_NODES:,} times in a run. "
                "Give it fewer agents, rounds or layers."
            )
        model = with_tool_loop(agent)
        write = read or (lambda _, reply: {"outputs": {agent.name: str(reply.text)}})

        def messages(state: TeamState, text: str) -> list[BaseMessage]:
            return [*convert_to_messages(state.get("messages") or []), HumanMessage(text)]

        def answer(state: TeamState, config: RunnableConfig) -> Update:
            if not (asked := ask(state)):
                return {}
            try:
                return write(state, model.invoke(messages(state, asked[0]), config, **asked[1]))
            except may_fail as error:
                return left_out(agent.name, error)

        async def aanswer(state: TeamState, config: RunnableConfig) -> Update:
            if not (asked := ask(state)):
                return {}
            try:
                return write(state, await model.ainvoke(messages(state, asked[0]), config, **asked[1]))
            except may_fail as error:
                return left_out(agent.name, error)

        self.graph.add_node(node, Step(answer, aanswer, name=node), metadata={AGENT_KEY: agent.name})
        self._wait_for(after, node)
        return node

    def add_rounds(
        self, agents: Sequence[Agent], count: int, word: str, instruction: str, reply_format: str = ""
    ) -> list[str]:
        """All answer at once, `count` times, each time seeing the answers before. Returns the last nodes."""
        names = [agent.name for agent in agents]
        opening = Briefing(may_name=names, reply_format=reply_format)
        nodes = [self.add_agent(agent, opening) for agent in agents]
        later = Briefing(names, instruction, reply_format)
        for number in range(2, count + 1):
            nodes = [self.add_agent(agent, later, after=nodes, visit=f"{word} {number}") for agent in agents]
        return nodes

    def finish(
        self,
        after: Sequence[str],
        output: Callable[[TeamState], str],
        *,
        layout: object = None,
        roles: Sequence[str] = (),
        repeated: int = 0,
    ) -> Team:
        """End the graph at the node `ANSWER`, which adds `output` and puts `outputs` in order.

        `roles` are the keys of `outputs`, if those are not the agents. A loop may add `repeated` steps.
        """
        name, order = self._common["name"], list(roles or self._agents)

        def conclude(state: TeamState) -> Update:
            task, text = task_in(state), output(state)
            # An input that is not text enters the conversation as it enters a prompt.
            asked = fill("{input}", {"input": task.input}, name)
            turn = [{"role": "user", "content": asked}, {"role": "assistant", "content": text}]
            return {
                "output": text,
                "outputs": {key: state["outputs"][key] for key in order if key in state["outputs"]},
                # What the next turn of a thread starts from.
                "messages": [*task.messages, *turn],
                "fields": {},
            }

        self.add_node(ANSWER, conclude, after=after)
        self.graph.add_edge(ANSWER, END)
        graph = self.graph.compile(self._common["checkpointer"], name=name)
        # Keeps it out of streams and drawings. `add_node` takes no tags.
        graph.nodes[BEGIN].tags = [TAG_HIDDEN]
        # The graph is sure to end, so the usual limit must not cut it short.
        steps = len(graph.nodes) + repeated
        team = Team(
            graph.with_config(max_concurrency=max(_THREADS, len(self._agents))),
            name=name,
            agents=list(self._agents.values()),
            reward=self._common["reward"],
            check_task=self.check,
            max_steps=steps if steps > USUAL_STEPS else None,
        )
        team.layout, team.roles, team.built_in = layout, order, True
        return team

    def check(self, task: Task) -> None:
        for prompt in self._prompts:
            prompt(task, {})

    def _begin(self, state: TeamState) -> Update:
        """On a thread, the state still holds the turn before, which may also have failed half way."""
        self.check(task_in(state))
        return {
            "output": "",
            "outputs": Overwrite({}),
            "failed": Overwrite({}),
            "revisions": 0,
            "chosen": "",
            "layers": [],
            "active": [],
        }

    def _wait_for(self, after: Sequence[str], node: str) -> None:
        if after:
            self.graph.add_edge(after[0] if len(after) == 1 else list(after), node)


def answers_of(agents: Sequence[Agent]) -> Callable[[TeamState], str]:
    """A team's answer that is these agents' answers, with a blank line between."""
    return lambda state: "\n\n".join(state["outputs"][agent.name] for agent in agents)
