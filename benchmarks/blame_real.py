"""Whether `blame` finds the one of two SmolLM2-135M agents with a bad prompt. SmolLM2-360M is the expert.

python benchmarks/blame_real.py

The prompts were chosen on eight other countries.
"""

import tempfile
from typing import Any

from langgraph.graph import START, StateGraph

from mapl_flow import Agent, Run, Store, Task, blame, record

SMALL, LARGER = (f"local/HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
CAPITALS = {
    "Spain": "Madrid",
    "Italy": "Rome",
    "Greece": "Athens",
    "Poland": "Warsaw",
    "Sweden": "Stockholm",
    "Finland": "Helsinki",
    "Hungary": "Budapest",
    "Cuba": "Havana",
    "Chile": "Santiago",
    "Iran": "Tehran",
    "Thailand": "Bangkok",
    "China": "Beijing",
    "Russia": "Moscow",
    "Germany": "Berlin",
    "Iraq": "Baghdad",
    "Canada": "Ottawa",
    "Ghana": "Accra",
    "Denmark": "Copenhagen",
    "Belgium": "Brussels",
    "Nepal": "Kathmandu",
}
GOOD = {"finder": "What is the capital of {}?", "writer": "Repeat this sentence: {}"}
BAD = {"finder": "I am going to {}. Where does its government sit?", "writer": "{} Where should I fly to?"}


def agent(name: str) -> Agent:
    return Agent(name, SMALL, temperature=0, max_tokens=16)


def app(prompts: dict[str, str]) -> Any:
    def node(name: str, reads: str) -> Any:
        model = agent(name)
        return name, lambda state: {"output": model.invoke(prompts[name].format(state[reads])).text}

    nodes = [node("finder", "input"), node("writer", "output")]
    return StateGraph(dict).add_sequence(nodes).add_edge(START, "finder").compile()


def names_the_capital(task: Task, run: Run) -> float:
    return float(CAPITALS[task.input] in run.output)


def main() -> None:
    print(
        "| Bad prompt | Bad runs | Finder blamed | Writer blamed | Unexplained | Model calls |\n"
        + "|---" * 6
        + "|"
    )
    for faulty, prompt in BAD.items():
        graph = app(GOOD | {faulty: prompt})
        with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/store.db") as store:
            with record(store) as recording:
                graph.batch([{"input": country} for country in CAPITALS])
            result = blame(graph, recording.run_ids, reward=names_the_capital, expert=LARGER, store=store)
        blamed = " | ".join(str(result.agents[name].blamed) for name in GOOD)
        bad = f"{len(result.runs)} of {len(CAPITALS)}"
        print(f"| {faulty} | {bad} | {blamed} | {len(result.unexplained)} | {result.calls} |", flush=True)


if __name__ == "__main__":
    main()
