"""How three costs grow: recording a thread, exporting and importing it, and the wait for sft's first step.

A time is the processor time of the whole process, after a warm-up. The model answers at once.
"""

import argparse
import json
import os
import platform
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from import_export import TURNS, chat
from recording import conversation

from mapl_flow import Agent, Hooks, Store, export_logs, import_logs, record, train
from mapl_graphs import single


def seconds(work: Callable[..., Any], *given: Any, **named: Any) -> float:
    started = time.process_time()
    work(*given, **named)
    return time.process_time() - started


def thread(turns: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name, Store(f"{name}/a.db") as store, Store(f"{name}/b.db") as copy:
        file = Path(name, "runs.jsonl")
        list(store.runs()), list(copy.runs())
        return {
            "The graph alone, s": seconds(conversation, None, turns),
            "The graph with recording, s": seconds(recorded, store, turns),
            "export runs, s": seconds(export_logs, "runs", file, store=store),
            "The exported file, MB": file.stat().st_size / 1e6,
            "import of that file, s": seconds(import_logs, file, store=copy, progress=False),
        }


def recorded(store: Store, turns: int) -> None:
    with record(store):
        conversation(None, turns)


class Stepped(BaseException):
    pass


class FirstStep(Hooks):
    def on_step(self, *_: Any) -> None:
        raise Stepped


def first_step(runs: int, model: str) -> dict[str, float]:
    team = single([Agent("assistant", f"local/{model}")], name="chats")
    with tempfile.TemporaryDirectory() as name, Store(f"{name}/store.db") as store:
        file, draw = Path(name, "chats.jsonl"), random.Random(0)
        file.write_text("".join(json.dumps(chat(number, draw)) + "\n" for number in range(runs // TURNS)))
        import_logs(file, store=store, progress=False)
        started = time.process_time()
        with suppress(Stepped):
            train("sft", team, store=store, steps=1, hooks=[FirstStep()], progress=False)
        return {"train sft --steps 1, s": time.process_time() - started}


def compare(measure: Callable[[int], dict[str, float]], sizes: list[int], unit: str, repeats: int) -> None:
    measure(10)
    found = defaultdict(list)
    for size in sizes * repeats:
        for what, value in measure(size).items():
            found[what].append(value)
    print(f"\n| | {sizes[0]:,} {unit} | {sizes[1]:,} {unit} | Ratio |\n|---|---|---|---|")
    for what, values in found.items():
        small, large = values[::2], values[1::2]
        ratios = [b / a for a, b in zip(small, large, strict=True)]
        spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" * (repeats > 1)
        print(
            f"| {what} | {median(small):.2f} | {median(large):.2f} | {median(ratios):.1f}{spread} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs=2, default=[50, 500])
    parser.add_argument("--runs", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument(
        "--model", help="a local model to train. With it, sft is measured and the thread is not."
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    if options.model:
        compare(lambda runs: first_step(runs, options.model), options.runs, "runs", options.repeats)
    else:
        compare(thread, options.turns, "turns", options.repeats)


if __name__ == "__main__":
    main()
