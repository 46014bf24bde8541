"""How the time to record and to replay one run grows from 200 calls to 2,000.

Models and tools answer at once, and prompts do not grow. A time is the processor time of the whole process,
with nothing subtracted: the graph itself, the store's writer, and for a replay reading the run and storing
the new one. The sizes and the ways take turns, after a warm-up. It exits with 1 if a ratio is over 15.
"""

import argparse
import gc
import operator
import os
import platform
import sys
import tempfile
import time
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import median
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send

from mapl_flow import Store, record, replay

SIZES, TARGET = (200, 2000), 15
NUMBERS = count()
WAYS = ("bare", "recording", "replay")


def text() -> str:
    return f"This is message number {next(NUMBERS):08}. " * 12


class Instant(BaseChatModel):
    calls_tool: bool = False

    @property
    def _llm_type(self) -> str:
        return "instant"

    def _generate(self, messages: Any, stop: Any = None, **_: Any) -> ChatResult:
        number = next(NUMBERS)
        asked = [{"name": "look_up", "args": {"order": number}, "id": f"call_{number}"}] * self.calls_tool
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text(), tool_calls=asked))])


@tool
def look_up(order: int) -> str:
    """Find an order."""
    return text()


class State(TypedDict):
    input: str
    output: str
    messages: list[Any]
    done: Annotated[int, operator.add]


def loop(calls: int) -> Any:
    model = Instant()

    def write(state: State) -> Any:
        return {"output": model.invoke(state.get("output", state["input"])).text, "done": 1}

    graph = StateGraph(State).add_node(write).add_edge(START, "write")
    return graph.add_conditional_edges("write", lambda s: END if s["done"] >= calls else "write").compile()


def fan_out(calls: int) -> Any:
    model = Instant()

    def ask(state: State) -> Any:
        return {"output": model.invoke(state["input"]).text}

    def work(state: State) -> Any:
        return {"done": int(bool(model.invoke(state["input"])))}

    def spread(state: State) -> list[Send]:
        return [Send("work", {"input": f"Part {i} of {state['output']}"}) for i in range(calls - 2)]

    graph = StateGraph(State).add_node("plan", ask).add_node(work).add_node("join", ask)
    return (
        graph.add_edge(START, "plan").add_conditional_edges("plan", spread).add_edge("work", "join").compile()
    )


def tool_loop(calls: int) -> Any:
    model = Instant(calls_tool=True)

    def clerk(state: State) -> Any:
        prompt = [state["input"], *state.get("messages", ())]
        return {"messages": [model.invoke(prompt)], "done": 2}

    graph = StateGraph(State).add_node(clerk).add_node(ToolNode([look_up]))
    graph.add_edge(START, "clerk").add_edge("clerk", "tools")
    return graph.add_conditional_edges("tools", lambda s: END if s["done"] >= calls else "clerk").compile()


GRAPHS = {build.__name__: build for build in (loop, fan_out, tool_loop)}


def measure(name: str, calls: int) -> dict[str, float]:
    graph, seconds = GRAPHS[name](calls), {}
    given = ({"input": "Where is order 7?"}, {"recursion_limit": calls + 10})
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "store.db")) as store:
        list(store.runs())
        for way in WAYS:
            gc.collect()
            began = time.process_time()
            if way == "bare":
                graph.invoke(*given)
            elif way == "recording":
                with record(store) as recording:
                    graph.invoke(*given)
            else:
                again = replay(graph, recording.run_ids[0], store=store)
            store.writer.flush()
            seconds[way] = time.process_time() - began
        if again.drift or [call.answered_by for call in again.calls] != ["log"] * calls:
            sys.exit(f"The replay of {name} was not free: {again.error or again.drift}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=GRAPHS)
    options, worst = parser.parse_args(), 0.0
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in options.graphs:
        measure(name, 20)
        times = defaultdict(list)
        for _ in range(options.repeats):
            for size in SIZES:
                for way, seconds in measure(name, size).items():
                    times[way, size].append(seconds)
        for way in WAYS:
            small, large = (times[way, size] for size in SIZES)
            ratio, ratios = median(large) / median(small), list(map(operator.truediv, large, small))
            worst = worst if way == "bare" else max(worst, ratio)
            print(
                f"{name:10} {way:10} {median(small):6.2f} s {median(large):6.2f} s "
                f"{ratio:5.1f} times ({min(ratios):.1f} to {max(ratios):.1f})"
            )
    sys.exit(worst > TARGET)


if __name__ == "__main__":
    main()
