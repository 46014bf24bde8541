"""Whether time and memory grow in step with a team's file, its agents and its steps.

Each case loads a team file and makes one recorded run, at a usual size and at ten times that. The model
answers at once, so that nothing hides the overhead. A time is the least CPU time of the repeats, and memory
is the peak of Python's allocations in one more.

Where each agent reads all the others, as in sequential and discussion, the prompts' text grows with the
square of the agents. That only shows at hundreds of them.
"""

import argparse
import os
import platform
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from mapl_flow import Agent, Store, load_team, record
from mapl_flow.runtime.replies import Reply

LOOP = """\
from typing import TypedDict
from langgraph.graph import END, StateGraph
class State(TypedDict):
    input: str
    output: str
    done: int
def build(agents, steps):
    def step(state):
        return {"output": agents["a0"].invoke(state["input"]).text, "done": state.get("done", 0) + 1}
    graph = StateGraph(State).add_node(step).set_entry_point("step")
    return graph.add_conditional_edges("step", lambda s: END if s["done"] == steps else "step").compile()
"""


def team(agents: int, *lines: str) -> str:
    return "\n".join(["model: local/instant", *lines, "agents:", *(f"  a{i}:" for i in range(agents))])


# Each has its usual size, and its file at a size.
CASES: dict[str, tuple[int, Callable[[int], str]]] = {
    "lines of a file": (
        200,
        lambda n: team(1, "stand_ins:", *(f"  tool{i}: {'word ' * 15}" for i in range(n))),
    ),
    "agents, parallel": (5, lambda n: team(n, "structure: parallel")),
    "agents, sequential": (5, lambda n: team(n, "structure: sequential")),
    "agents, discussion": (4, lambda n: team(n, "structure: discussion")),
    "rounds, discussion": (3, lambda n: team(3, "structure: discussion", f"options: {{rounds: {n}}}")),
    "layers, mmoa": (3, lambda n: team(5, "structure: mmoa", f"options: {{layers: {n}}}")),
    "steps, own graph": (15, lambda n: team(1, "graph: loop.py:build", f"options: {{steps: {n}}}")),
}


def measure(file: Path, store: Store, repeats: int) -> tuple[int, float, float]:
    """Calls, milliseconds and megabytes."""

    def once() -> str:
        with record(store) as recording:
            load_team(file, version="base").invoke("What is the capital of Peru?")
        return recording.run_ids[0]

    calls, times = len(store.run(once()).calls), []
    for _ in range(repeats):
        start = time.process_time()
        once()
        times.append(time.process_time() - start)
    tracemalloc.start()
    once()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return calls, min(times) * 1e3, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| Case | Size | Calls | Time, ms | Memory, MB | Growth of time | Growth of memory |")
    print("|---" * 7 + "|")
    instant = patch.object(
        Agent, "_reply_now", lambda *_: Reply("It is Lima. " * 20, "stop", model="instant")
    )
    with tempfile.TemporaryDirectory() as folder, Store(f"sqlite:///{folder}/store.db") as store, instant:
        Path(folder, "loop.py").write_text(LOOP)
        for name, (usual, text_at) in CASES.items():
            found = []
            for size in (usual, 10 * usual):
                (file := Path(folder, "team.yaml")).write_text(text_at(size))
                found.append(measure(file, store, repeats))
            (calls, ms, mb), (more_calls, more_ms, more_mb) = found
            print(
                f"| {name} | {usual} to {10 * usual} | {calls} to {more_calls} | {ms:.0f} to {more_ms:.0f} "
                f"| {mb:.2f} to {more_mb:.2f} | {more_ms / ms:.1f}x | {more_mb / mb:.1f}x |"
            )


if __name__ == "__main__":
    main()
