"""What the structures share: their state, the node that an agent becomes, and the team around the graph."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypedDict

from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.graph import END, StateGraph

from mapl_flow.agent import Agent
from mapl_flow.errors import InputError
from mapl_flow.records import Task
from mapl_flow.rewards import Reward
from mapl_flow.team import Team, by_name
from mapl_flow.templates import fill, placeholders

logger = logging.getLogger(__name__)

# No agent can have this name.
_ANSWER = "(answer)"


def _merge(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """Keys take the order of their latest write, which lets the last node put them in the agents' order."""
    return {name: text for name, text in old.items() if name not in new} | new


class TeamInput(TypedDict):
    input: str
    fields: NotRequired[dict[str, Any]]
    messages: NotRequired[list[Any]]


class TeamOutput(TypedDict):
    output: str
    outputs: Annotated[dict[str, str], _merge]


class TeamState(TeamInput, TeamOutput):
    pass


class TeamBuilder:
    """A structure adds each agent, draws the edges on `graph`, and calls `finish`."""

    def __init__(self, agents: Sequence[Agent]) -> None:
        self._agents = by_name(agents)
        if not self._agents:
            raise InputError("A team needs at least one agent.")
        self.graph = StateGraph(TeamState, input_schema=TeamInput, output_schema=TeamOutput)
        self._sees: dict[str, Sequence[str]] = {}

    def add_agent(self, agent: Agent, *, sees: Sequence[str] = ()) -> None:
        """Add a node with the agent's name. It is shown the answers of the teammates in `sees`."""
        self._sees[agent.name] = sees
        if not sees and not placeholders(agent.prompt):
            logger.warning('Agent "%s" is never shown the task. Put {input} in its prompt.', agent.name)

        def messages(state: TeamState) -> list[BaseMessage]:
            if "input" not in state:
                raise InputError('The team was given no "input". Call it as team.invoke({"input": "..."}).')
            earlier = {name: state["outputs"][name] for name in sees}
            text = _prompt(agent, state["input"], state.get("fields") or {}, earlier)
            return [*convert_to_messages(state.get("messages") or []), HumanMessage(text)]

        def answer(state: TeamState, config: RunnableConfig) -> dict[str, Any]:
            return {"outputs": {agent.name: str(agent.invoke(messages(state), config).text)}}

        async def aanswer(state: TeamState, config: RunnableConfig) -> dict[str, Any]:
            return {"outputs": {agent.name: str((await agent.ainvoke(messages(state), config)).text)}}

        self.graph.add_node(agent.name, RunnableLambda(answer, aanswer, name=agent.name))

    def finish(
        self,
        after: Sequence[str],
        output: Callable[[dict[str, str]], str],
        *,
        name: str,
        reward: Reward | str | None,
        checkpointer: Any,
    ) -> Team:
        """End the graph after the nodes in `after`. `output` makes the team's answer of the agents'."""

        def conclude(state: TeamState) -> TeamOutput:
            outputs = {agent: state["outputs"][agent] for agent in self._agents if agent in state["outputs"]}
            return {"output": output(outputs), "outputs": outputs}

        async def aconclude(state: TeamState) -> TeamOutput:
            return conclude(state)

        self.graph.add_node(_ANSWER, RunnableLambda(conclude, aconclude, name=_ANSWER))
        self.graph.add_edge(list(after), _ANSWER)
        self.graph.add_edge(_ANSWER, END)
        graph = self.graph.compile(checkpointer, name=name)
        return Team(
            graph, name=name, agents=list(self._agents.values()), reward=reward, check_task=self._check
        )

    def _check(self, task: Task) -> None:
        for name, sees in self._sees.items():
            _prompt(self._agents[name], task.input, task.fields, dict.fromkeys(sees, ""))


def _prompt(agent: Agent, text: str, fields: Mapping[str, Any], earlier: Mapping[str, str]) -> str:
    """Teammates' answers go where the template names them, and otherwise after it."""
    previous = "\n\n".join(f"Answer from {name}:\n{answer}" for name, answer in earlier.items())
    shown = {**earlier, "previous": previous} if earlier else {}
    prompt = fill(agent.prompt, {**fields, **shown, "input": text}, agent.name)
    placed = (shown.keys() - {"input"}) & set(placeholders(agent.prompt))
    return f"{prompt}\n\n{previous}" if earlier and not placed else prompt
