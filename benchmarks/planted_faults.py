"""Teams of simulated agents that pass a number along, with one fault planted in each run.

Each call has a right answer, given what it was told. An agent words every answer anew, as a model does.
"""

import json
import operator
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from mapl_flow import Run, Task, Team

# In a noisy team: how often any call slips, and how often one that is told a wrong number corrects it.
SLIPS, RESCUES = 0.06, 0.1
EXPERT_SLIPS = 0.03
SPECIALISTS = {"adder": 7, "porter": 20, "clerk": 300}


@dataclass
class Plant:
    """The call at `step` errs with the chance `strikes`. With no step, nobody is at fault."""

    step: int | None
    strikes: float = 1.0
    noisy: bool = False
    # With no step: the chance that the reward passes a run, whatever was answered.
    luck: float = 0.0


class World:
    """While `logging`, the fault strikes and nothing else goes wrong, so that the cause is known."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.plants: dict[int, Plant] = {}
        # By task and step: the number that it is told in a run with no error. By task: that run's answer.
        self.sound: dict[tuple[int, int], int] = {}
        self.answers: dict[int, int] = {}
        self.logging = False
        self.calls = 0

    def told(self, task: int, step: int, number: int) -> int:
        plant = self.plants.get(task)
        if not plant:
            self.sound[task, step] = number
        elif plant.noisy and not self.logging and self.rng.random() < RESCUES:
            return self.sound.get((task, step), number)
        return number

    def errs(self, task: int, step: int, *, is_expert: bool) -> bool:
        if not (plant := self.plants.get(task)) or self.logging:
            return bool(plant and plant.step == step)
        own = plant.strikes if plant.step == step else SLIPS * plant.noisy
        return self.rng.random() < (EXPERT_SLIPS * plant.noisy if is_expert else own)


class Simulated(BaseChatModel):
    world: Any
    model_name: str = "agent"

    @property
    def _llm_type(self) -> str:
        return "simulated"

    def bind_tools(self, tools: Sequence[Any], **_: Any) -> Any:
        names = [one["function"]["name"] if isinstance(one, dict) else one.name for one in tools]
        return self.bind(tools=[{"type": "function", "function": {"name": name}} for name in names])

    def _generate(self, messages: list[BaseMessage], *_: Any, **options: Any) -> ChatResult:
        world, results = self.world, [one for one in messages if one.type == "tool"]
        asked = json.loads(next(one.text for one in messages if one.type == "human"))
        task, step = asked["task"], asked["step"] + len(results)
        world.calls += 1
        number = world.told(
            task, step, number_in(results[-1].text) if results else sum(map(number_in, asked["told"]))
        )
        errs = world.errs(task, step, is_expert=self.model_name == "expert")
        wording = f"Note {world.rng.randbytes(4).hex()} says"
        if right := asked.get("route"):
            choice = world.rng.choice([name for name in SPECIALISTS if name != right]) if errs else right
            message = AIMessage(f"{wording} {choice}")
        else:
            number += asked["add"] + errs * world.rng.randrange(1000, 9000)
            tools = [one["function"]["name"] for one in options.get("tools", ())][len(results) :]
            made = [{"name": name, "args": {"key": number}, "id": wording[5:13]} for name in tools[:1]]
            message = AIMessage("" if made else f"{wording} {number}", tool_calls=made)
        return ChatResult(generations=[ChatGeneration(message=message)])


class State(TypedDict):
    input: str
    notes: Annotated[list[str], operator.add]
    output: str


def number_in(text: str) -> int:
    return int(re.findall(r"\d+", text)[-1])


def _prompt(state: Any, step: int, told: Sequence[str], add: int = 1, **more: Any) -> str:
    return json.dumps(
        {"task": int(state["input"]), "step": step, "told": told or [state["input"]], "add": add, **more}
    )


def _next_step(model: BaseChatModel) -> Callable[[Any], Any]:
    def node(state: Any) -> Any:
        text = model.invoke(_prompt(state, len(state["notes"]), state["notes"][-1:])).text
        return {"notes": [text], "output": text}

    return node


def chain(model: BaseChatModel) -> Any:
    nodes = [(name, _next_step(model)) for name in ("reader", "planner", "solver", "writer")]
    return StateGraph(State).add_sequence(nodes).add_edge(START, "reader").compile()


def loop(model: BaseChatModel) -> Any:
    graph = StateGraph(State).add_sequence([(name, _next_step(model)) for name in ("drafter", "critic")])
    graph.add_conditional_edges("critic", lambda state: END if len(state["notes"]) == 6 else "drafter")
    return graph.add_edge(START, "drafter").compile()


def fan_out(model: BaseChatModel) -> Any:
    def worker(part: Any) -> Any:
        return {"notes": [model.invoke(_prompt(part, part["step"], part["notes"], part["step"])).text]}

    def merger(state: Any) -> Any:
        return {"output": model.invoke(_prompt(state, 4, state["notes"][1:])).text}

    graph = StateGraph(State).add_node("splitter", _next_step(model)).add_node(worker).add_node(merger)
    graph.add_conditional_edges("splitter", lambda s: [Send("worker", {**s, "step": i}) for i in (1, 2, 3)])
    return graph.add_edge(START, "splitter").add_edge("worker", "merger").compile()


def supervisor(model: BaseChatModel) -> Any:
    def boss(state: Any) -> Command[str]:
        done = len(state["notes"])
        if done == len(SPECIALISTS):
            text = model.invoke(_prompt(state, 2 * done, state["notes"][-1:])).text
            return Command(update={"output": text}, goto=END)
        prompt = _prompt(state, 2 * done, state["notes"][-1:], route=list(SPECIALISTS)[done])
        return Command(goto=model.invoke(prompt).text.split()[-1])

    def specialist(add: int) -> Callable[[Any], Any]:
        return lambda s: {
            "notes": [model.invoke(_prompt(s, 2 * len(s["notes"]) + 1, s["notes"][-1:], add)).text]
        }

    graph = StateGraph(State).add_node(boss).add_edge(START, "boss")
    for name, add in SPECIALISTS.items():
        graph.add_node(name, specialist(add)).add_edge(name, "boss")
    return graph.compile()


@tool
def find_order(key: int) -> str:
    """The item of an order."""
    return f"item {2 * key}"


@tool
def find_price(key: int) -> str:
    """The price of an item."""
    return f"price {3 * key}"


def tool_arguments(model: BaseChatModel) -> Any:
    agent = create_agent(model, [find_order, find_price], name="buyer")

    def buyer(state: Any) -> Any:
        return {"notes": [agent.invoke({"messages": _prompt(state, 1, state["notes"])})["messages"][-1].text]}

    def writer(state: Any) -> Any:
        return {"output": model.invoke(_prompt(state, 4, state["notes"][-1:])).text}

    nodes = [("intake", _next_step(model)), ("buyer", buyer), ("writer", writer)]
    return StateGraph(State).add_sequence(nodes).add_edge(START, "intake").compile()


# Each structure, and the steps at which a fault may be planted.
STRUCTURES: dict[str, tuple[Callable[[BaseChatModel], Any], Sequence[int]]] = {
    "chain": (chain, range(4)),
    "fan-out": (fan_out, range(5)),
    "loop": (loop, range(6)),
    "supervisor": (supervisor, range(7)),
    "tool arguments": (tool_arguments, (1, 2)),
}


def team_in(world: World, structure: str) -> Team:
    def right(task: Task, run: Run) -> float:
        plant = world.plants[int(task.input)]
        if plant.step is None:
            return float(run.origin != "live" and world.rng.random() < plant.luck)
        return float(number_in(run.output) == world.answers[int(task.input)])

    graph = STRUCTURES[structure][0](Simulated(world=world))
    return Team(graph, name=structure.replace(" ", "-"), reward=right, safe_tools=[find_order, find_price])


def plant(world: World, team: Team, planted: Plant) -> dict[str, str]:
    """A new task with this fault. Run it while the world is logging."""
    task = {"input": str(number := 100 + len(world.answers))}
    world.answers[number] = number_in(team.graph.invoke(task)["output"])
    world.plants[number] = planted
    return task


def call_at(run: Run, step: int) -> Any:
    def step_of(call: Any) -> int:
        first = next(one["content"] for one in call.messages if one["role"] == "user")
        return int(json.loads(first)["step"] + sum(one["role"] == "tool" for one in call.messages))

    return next(call for call in run.calls if call.kind == "model" and step_of(call) == step)
