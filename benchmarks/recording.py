"""What recording costs, beside no recording and beside LangGraph's SqliteSaver, in time and in space.

The model answers at once, so that nothing hides the overhead. The three ways take turns in one process, in
rotating order, after a warm-up. A time is the mean over the repeats, with Student's 95% interval.
"""

import argparse
import os
import platform
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from mapl_flow import Store, record
from mapl_flow.core.stats import student

NUMBERS = count()
# A pass returns the number of model calls that it made.
Pass = Callable[[Any], int]


def text() -> str:
    """About 400 characters that no other message has."""
    return f"This is message number {next(NUMBERS):08}. " * 12


class Instant(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "instant"

    def _generate(self, messages: Any, stop: Any = None, **_: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text()))])


def team(nodes: int, checkpointer: Any) -> Any:
    model = Instant()
    steps = [
        (f"agent{i}", lambda state: {"messages": [model.invoke(state["messages"])]}) for i in range(nodes)
    ]
    return StateGraph(MessagesState).add_sequence(steps).add_edge(START, "agent0").compile(checkpointer)


def requests(checkpointer: Any) -> int:
    """100 requests to a chain of 5 agents."""
    graph = team(5, checkpointer)
    for _ in range(100):
        graph.invoke({"messages": [("user", text())]}, {"configurable": {"thread_id": str(next(NUMBERS))}})
    return 500


def conversation(checkpointer: Any, turns: int = 200) -> int:
    """One conversation of 200 turns with one agent. Without SqliteSaver, InMemorySaver holds its state."""
    graph = team(1, checkpointer or InMemorySaver())
    for _ in range(turns):
        graph.invoke({"messages": [("user", text())]}, {"configurable": {"thread_id": "one"}})
    return turns


def measure(work: Pass, way: str) -> tuple[float, float]:
    """Milliseconds for each call: of the caller's processor time, and on the clock until all is on disk."""
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "store.db")) as store:
        list(store.runs())
        own, clock = time.thread_time(), time.perf_counter()
        with ExitStack() as stack:
            saver = None
            if way == "SqliteSaver":
                saver = stack.enter_context(SqliteSaver.from_conn_string(str(Path(folder, "saver.db"))))
            elif way == "recording":
                stack.enter_context(record(store))
            calls = work(saver)
        return (time.thread_time() - own) / calls * 1000, (time.perf_counter() - clock) / calls * 1000


def compare(work: Pass, ways: list[str], repeats: int) -> None:
    times = defaultdict(list)
    for repeat in range(-1, repeats):
        for way in ways[repeat % len(ways) :] + ways[: repeat % len(ways)]:
            times[way].append(measure(work, way))
    print(f"\n{work.__doc__} Alone, a call takes {fmean(t[1] for t in times['neither'][1:]):.2f} ms.")
    added = {}
    for way in ways[1:]:
        pairs = list(zip(times[way][1:], times["neither"][1:], strict=True))
        own, added[way] = ([with_it[i] - without[i] for with_it, without in pairs] for i in (0, 1))
        print(f"  {way} adds {shown(own)} ms on the caller's thread, and {shown(added[way])} ms in all")
    if "SqliteSaver" in added:
        ratios = [a / b for a, b in zip(added["recording"], added["SqliteSaver"], strict=True)]
        print(f"  recording costs {shown(ratios)} times what SqliteSaver does")


def shown(values: list[float]) -> str:
    low, high = student(values) or (float("nan"),) * 2
    return f"{fmean(values):.2f} ({low:.2f} to {high:.2f})"


def size(turns: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        with Store(Path(folder, "store.db")) as store, record(store):
            conversation(None, turns)
            list(store.runs())
        return sum(file.stat().st_size for file in Path(folder).iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=8)
    repeats = parser.parse_args().repeats
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, {repeats} repeats"
    )
    compare(requests, ["neither", "recording", "SqliteSaver"], repeats)
    compare(conversation, ["neither", "recording"], repeats)
    empty, short, long = (size(turns) // 1024 for turns in (0, 20, 200))
    print(f"\nA store takes {empty} KB empty, {short} KB after 20 turns, and {long} KB after 200.")
    print(
        f"  That is {long / short:.1f} times, or {(long - empty) / (short - empty):.1f} less the empty size."
    )


if __name__ == "__main__":
    main()
