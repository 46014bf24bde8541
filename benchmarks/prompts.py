"""The model calls that `prompts` and plain GEPA need for the same gain, on four agents of which one is weak.

python benchmarks/prompts.py [--seeds 5]

Every model is scripted, behind a loopback server that counts the calls. A ticket is of one of 12 kinds, and
each agent looks up one fact about it. The weak agent knows 4 of its 12 facts, and any that its prompt states.
Every agent slips in 2% of its calls. The expert knows every fact, and in a reflection it states those that
the agent got wrong in the cases that it is shown. Plain GEPA takes the agents in turn and scores whole runs.
"""

import argparse
import json
import logging
import os
import random
import re
import sys
import tempfile
import threading
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import gepa
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

from mapl_flow import Run, Store, Task, Team, train
from mapl_flow.core.stats import student

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from provider import Provider

AGENTS = ("intake", "policy", "pricing", "reply")
KINDS, KNOWN, SLIPS = 12, 4, 0.02
TASKS, KEPT = 200, 50
MOST_GEPA_CALLS = 20_000
# Plain GEPA has the same gain once it is within this of that of `prompts`.
CLOSE = 0.02


def fact(agent: str, kind: int) -> str:
    return f"{agent}-of-{kind}={kind * 7 + len(agent)}"


class Script:
    def __init__(self, seed: int) -> None:
        self.rng, self.weak = random.Random(seed), AGENTS[seed % len(AGENTS)]

    def knows(self, agent: str, kind: int, prompt: str) -> bool:
        return agent != self.weak or kind < KNOWN or bool(re.search(rf"{fact(agent, kind)}\b", prompt))

    def __call__(self, request: Any) -> str:
        texts = [message["content"] for message in request["messages"]]
        if not (named := re.match(r"You are (\w+)", texts[0])):
            return self.reflect("\n".join(texts))
        agent, kind = named[1], int(re.findall(r"kind (\d+)", texts[-1])[0])
        is_right = request["model"] == "expert" or self.knows(agent, kind, "\n".join(texts[:-1]))
        own = fact(agent, kind) if is_right and self.rng.random() > SLIPS else f"{agent}-of-{kind}=unsure"
        # No answer is worded twice alike, so what follows a fresh one is always asked again.
        return f"{texts[-1].partition(' |')[0]} {own} | note {self.rng.randbytes(4).hex()}"

    def reflect(self, prompt: str) -> str:
        agent = re.findall(r"You are (\w+)", prompt)[0]
        present = re.findall(rf"Remember {agent}-of-(\d+)", prompt)
        missed = re.findall(rf"{agent}-of-(\d+)=unsure", prompt)
        text = " ".join(f"Remember {fact(agent, kind)}." for kind in sorted(set(map(int, present + missed))))
        return (
            f"<instructions>{text}</instructions>"
            if "<instructions>" in prompt
            else f"```\nYou are {agent}. {text}\n```"
        )

    def true_score(self, prompts: dict[str, str]) -> float:
        """The expected reward on a ticket that neither side saw, which the script gives exactly."""
        known = (all(self.knows(one, kind, prompts.get(one, "")) for one in AGENTS) for kind in range(KINDS))
        return fmean(known) * (1 - SLIPS) ** len(AGENTS)


def all_facts(_: Task, run: Run) -> float:
    return float("unsure" not in run.output)


def graph_of(model: ChatOpenAI, systems: dict[str, str]) -> Any:
    def node(name: str) -> Any:
        def answer(state: Any) -> Any:
            told = state.get("output", state["input"])
            said = model.invoke([("system", systems[name]), ("user", told)]).text
            return {**state, name: (told, said), "output": said}

        return name, answer

    return StateGraph(dict).add_sequence(list(map(node, AGENTS))).add_edge(START, AGENTS[0]).compile()


class WholeRuns:
    """Plain GEPA's adapter. Its expert is shown the agent's calls, each with the run's result."""

    propose_new_texts = None

    def __init__(self, model: ChatOpenAI) -> None:
        self.model = model

    def evaluate(self, batch: list[str], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        graph = graph_of(self.model, candidate)
        states = [graph.invoke({"input": text}) for text in batch]
        return gepa.EvaluationBatch(states, [float("unsure" not in one["output"]) for one in states], states)

    def make_reflective_dataset(self, _: Any, batch: Any, names: list[str]) -> Any:
        def case(state: Any, name: str, score: float) -> dict[str, str]:
            return {
                "Inputs": state[name][0],
                "Generated Outputs": state[name][1],
                "Feedback": f"Score {score}",
            }

        return {
            name: [case(s, name, v) for s, v in zip(batch.trajectories, batch.scores, strict=True)]
            for name in names
        }


def plain_gepa(
    server: Provider, tasks: list[str], seed: int, goal: float, minibatch: int
) -> tuple[int, float]:
    """It is stopped as soon as its best candidate has the gain, which it could not know by itself."""
    script, model = Script(seed), ChatOpenAI(model="small")
    server.answer, server.requests = script, []

    def has_the_gain(state: Any) -> bool:
        scores = [fmean(own.values()) for own in state.prog_candidate_val_subscores]
        best = state.program_candidates[scores.index(max(scores))]
        return script.true_score(best) >= goal - CLOSE or len(server.requests) > MOST_GEPA_CALLS

    result = gepa.optimize(
        {name: f"You are {name}." for name in AGENTS},
        trainset=tasks[KEPT:],
        valset=tasks[:KEPT],
        adapter=WholeRuns(model),
        reflection_lm=lambda prompt: ChatOpenAI(model="expert").invoke(prompt).text,
        reflection_minibatch_size=minibatch,
        stop_callbacks=has_the_gain,
        logger=SimpleNamespace(log=lambda _: None),
        seed=seed,
    )
    return len(server.requests), script.true_score(result.best_candidate)


def ours(server: Provider, tasks: list[str], seed: int) -> tuple[int, float]:
    script = Script(seed)
    server.answer, server.requests = script, []
    team = Team(
        graph_of(ChatOpenAI(model="small"), {name: f"You are {name}." for name in AGENTS}), name="desk"
    )
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/store.db") as store:
        options: dict[str, Any] = {
            "reward": all_facts,
            "expert": "openai/expert",
            "store": store,
            "progress": False,
        }
        version = train("prompts", team, tasks=tasks, seed=seed, kept=KEPT, **options)
    prompts = {agent: json.dumps(own, default=vars) for agent, own in version.settings.items()}
    return len(server.requests), script.true_score(prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    server, ratios = Provider(), list[list[float]]()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(OPENAI_API_KEY="unused", OPENAI_BASE_URL=server.url, OPENAI_API_BASE=server.url)
    print("| Weak agent | Before | `prompts` | Calls | Plain GEPA | Calls | Minibatches of 20 | Calls |")
    print("|---" * 8 + "|")
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        script = Script(seed)
        tasks = [f"Ticket {n} is of kind {script.rng.randrange(KINDS)}." for n in range(TASKS)]
        calls, score = ours(server, tasks, seed)
        theirs = [plain_gepa(server, tasks, seed, score, minibatch) for minibatch in (3, 20)]
        cells = " | ".join(f"{reached:.2f} | {spent:,}" for spent, reached in [(calls, score), *theirs])
        print(f"| {script.weak} | {script.true_score({}):.2f} | {cells} |", flush=True)
        ratios.append([calls / spent for spent, _ in theirs])
    for name, own in zip(
        ("plain GEPA's", "those with minibatches of 20"), zip(*ratios, strict=True), strict=True
    ):
        low, high = student(own) or (0, 0)
        print(f"Calls, as a share of {name}: {fmean(own):.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
