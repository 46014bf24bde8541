"""What the frozen layers' faster forms gain, and where the rest of the time goes. The ways take turns."""

import argparse
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from statistics import median
from unittest.mock import patch

from torch.profiler import profile
from workload import ALPHA, RANK, Workload, clock

from mapl_flow.core.records import LOCAL
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.decoding.draws import Row
from mapl_flow.models.engine.requests import Example, Request
from mapl_flow.models.engine.weights.kernels import Kernels

PARTS = {"linear_pointwise": "frozen layers", "attention": "attention", "mm": "other products"}


def shares(work: Callable[[], object]) -> str:
    with profile() as found:
        work()
    spent: Counter[str] = Counter()
    for one in found.key_averages():
        spent[next((part for word, part in PARTS.items() if word in one.key), "the rest")] += (
            one.self_cpu_time_total
        )
    return ", ".join(f"{part} {time / spent.total():.0%}" for part, time in spent.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    engine, (prompt, *answers) = (
        engine_for(LOCAL + options.model),
        Workload(options.model, 9, 1, 200, 32).encoded(""),
    )
    engine.paths.tuned.stop_ids = frozenset()
    adapter = engine.adapters.new_adapter(RANK, ALPHA, 0).copy(trainable=True)
    examples = [Example(prompt, answer[-32:]) for answer in answers]

    def update() -> None:
        engine.backward(adapter, examples, lambda _, logprobs: logprobs.sum())

    def sample() -> None:
        rows = [Row(Request(prompt, 16, seed=seed, adapter=adapter)) for seed in range(32)]
        engine.new_sampler().advance(rows, lambda: False)

    def seconds(work: Callable[[], None], faster: bool) -> float:
        with nullcontext() if faster else patch.object(Kernels, "on", lambda _: nullcontext()):
            began = clock()
            work()
            return clock() - began

    def compare(work: Callable[[], None]) -> None:
        work()
        ratios = [seconds(work, False) / seconds(work, True) for _ in range(options.repeats)]
        print(
            f"{work.__name__}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}). {shares(work)}"
        )

    engine.call(lambda: [compare(work) for work in (update, sample)])


if __name__ == "__main__":
    main()
