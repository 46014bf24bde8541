"""`prompts` with real models behind an OpenAI-compatible server, on the subjects of MATH-500's problems.

OPENAI_BASE_URL=... python benchmarks/prompts_real.py test.jsonl --model smollm2-360m --expert smollm2-1.7b

A ChatOpenAI agent files each problem under one of seven subjects. The gain is measured on problems that the
training never had, for the whole version and for its instructions and its examples alone.
"""

import argparse
import logging
import random
import tempfile
from dataclasses import replace
from typing import Any

from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph

from mapl_flow import Run, Store, Task, Team, evaluate, read_tasks, train
from mapl_flow.evaluation.verdicts import Verdict, outcomes_of

SUBJECTS = (
    *("Prealgebra", "Algebra", "Intermediate Algebra", "Precalculus"),
    *("Geometry", "Number Theory", "Counting & Probability"),
)
SYSTEM = f"You file math problems under their subject. The subjects are: {', '.join(SUBJECTS)}."
# Characters of a problem that the agent is shown.
SHOWN = 240


def right_subject(task: Task, run: Run) -> float:
    said = run.output.lower()
    named = [(said.index(one.lower()), -len(one), one) for one in SUBJECTS if one.lower() in said]
    return float(bool(named) and min(named)[2] == task.fields["subject"])


def team_on(model: str) -> Team:
    chat = ChatOpenAI(
        model=model, temperature=0, stop=["\n", "."], extra_body={"max_tokens": 16}, timeout=3600
    )

    def filer(state: Any) -> Any:
        return {"output": chat.invoke([("system", SYSTEM), ("user", state["input"])]).text}

    return Team(
        StateGraph(dict).add_node(filer).add_edge(START, "filer").compile(),
        name="filing",
        reward=right_subject,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", required=True)
    parser.add_argument("--expert", required=True)
    parser.add_argument("--train", type=int, default=140)
    parser.add_argument("--unseen", type=int, default=150)
    parser.add_argument("--store")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mapl_trainers").setLevel(logging.INFO)
    problems = read_tasks(options.file, input_field="problem")
    tasks = [Task(one.input[:SHOWN], {"subject": one.fields["subject"]}) for one in problems]
    random.Random(0).shuffle(tasks)
    seen, unseen = tasks[: options.train], tasks[options.train :][: options.unseen]
    expert = {"model": f"openai/{options.expert}", "temperature": 0, "max_tokens": 300, "timeout": 3600}
    team = team_on(options.model)
    with tempfile.TemporaryDirectory() as folder, Store(options.store or f"{folder}/store.db") as store:
        version = train("prompts", team, tasks=seen, expert=expert, steps=4, kept=40, store=store)
        whole = version.settings["filer"]
        print(whole)
        parts = {
            "Both": whole,
            "Instructions": replace(whole, examples=()),
            "Examples": replace(whole, instructions=None),
        }
        found = {}
        for name, own in {"None": replace(whole, examples=(), instructions=None), **parts}.items():
            if repr(own) not in found:
                tried = team.with_settings(name, {"filer": own}) if own.examples or own.instructions else team
                found[repr(own)] = outcomes_of(evaluate(tried, unseen, store=store, concurrency=1).runs)
            verdict = Verdict.of(found[repr(own)], next(iter(found.values())))
            print(name, f"{verdict.ours.mean:.3f}", verdict.difference, flush=True)


if __name__ == "__main__":
    main()
