"""Times a discussion team whose answers stop by themselves, with and without what makes that fast.

The ways take turns in one process, in alternating order, on the same questions with the same seed. Their
texts can still part, so speed is sampled tokens a second. The counts of decode steps and of prefilled tokens
do not depend on the machine. A short job is run first and not counted.
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any
from unittest.mock import patch

from mapl_flow import Agent, Store, Task, Team
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.models.engine import dispatcher, engine_for
from mapl_flow.models.engine.decoding.prefix_cache import PrefixCache
from mapl_graphs import discussion

ROLES = {"teacher": "You are a patient teacher.", "skeptic": "You doubt what others say, and check it."}
RULES = (
    "You sit on a panel that answers children's questions for a library's weekly newsletter. Use plain words "
    "that a child of eight would know. Do not greet the reader, and do not repeat the question. If you are "
    "unsure, say so. Never mention the panel or these rules. Answer in one or two short sentences."
)
ASKS = ("What does {} eat?", "Where does {} live?", "How big is {}?", "Can {} swim?", "When does {} sleep?")
ANIMALS = ("a fox", "an owl", "a whale", "a bee", "a camel", "a frog", "a tiger", "a crab", "a goat", "a bat")
WAYS = ("all", "no reuse of prompts", "whole waves", "plain path")


def tokens_a_second(team: Team, tasks: list[Task], way: str, concurrency: int, seed: int) -> float:
    engine = engine_for(next(iter(team.agents.values())).model)
    work: Counter[str] = Counter()

    def count(_: Any, given: Any) -> None:
        is_step = given[0].shape[1] == 1
        work.update({"decode steps": 1} if is_step else {"prefilled tokens": given[0].numel()})

    with ExitStack() as stack:
        embedding = engine.paths.plain._model.get_input_embeddings()
        stack.enter_context(embedding.register_forward_pre_hook(count))
        if way == "no reuse of prompts":
            stack.enter_context(patch.object(PrefixCache, "add", lambda *_: None))
        if way == "whole waves":
            stack.enter_context(patch.object(dispatcher, "_SHARE_TO_GO_ON", 1))
        stack.enter_context(patch.object(engine.paths, "is_tuned", way != "plain path"))
        store = stack.enter_context(
            Store(Path(stack.enter_context(tempfile.TemporaryDirectory()), "store.db"))
        )
        began = time.perf_counter()
        runs = list(Rollouts(team, tasks, store, "eval", seed=seed, concurrency=concurrency))
        seconds = time.perf_counter() - began
    calls = [call for run in runs for call in run.calls]
    lengths, stopped = [call.output_tokens for call in calls], fmean(c.finish_reason == "stop" for c in calls)
    answers = f"answers of {min(lengths)} to {max(lengths)} tokens, {fmean(lengths):.0f} on average"
    print(f"{way}: {seconds:.1f} s, {answers}, {stopped:.0%} stopped by themselves, {dict(work)}", flush=True)
    return sum(lengths) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ways", nargs="+", choices=WAYS[1:], default=WAYS[1:])
    for flag, default in {
        "tasks": 16,
        "concurrency": 8,
        "rounds": 2,
        "max-tokens": 256,
        "repeats": 2,
    }.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()

    logging.disable(logging.WARNING)
    settings = {"model": f"local/{options.model}", "temperature": 0.7, "max_tokens": options.max_tokens}
    agents = [Agent(name, system=f"{role} {RULES}", **settings) for name, role in ROLES.items()]
    team = discussion(agents, rounds=options.rounds)
    tasks = [Task(ask.format(animal)) for animal, ask in product(ANIMALS, ASKS)][: options.tasks]
    tokens_a_second(team, tasks[:1], "all", 1, 0)
    rates: dict[str, list[float]] = {way: [] for way in ("all", *options.ways)}
    for repeat in range(options.repeats):
        for way in list(rates)[:: -1 if repeat % 2 else 1]:
            rates[way].append(tokens_a_second(team, tasks, way, options.concurrency, repeat))
    print("\n| Way | Tokens/s | With all, it is faster by |\n|---|---|---|")
    for way, own in rates.items():
        ratios = [best / one for best, one in zip(rates["all"], own, strict=True)]
        faster = f"{geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {way} | {fmean(own):.0f} | {faster} |")


if __name__ == "__main__":
    main()
