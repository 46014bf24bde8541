"""Joint episodes per second and peak memory of one training step, ours beside TRL's and CoMLRL's.

CoMLRL takes part if it is installed. Each step has a process of its own, in which a small step is taken first
and not counted. The contestants take turns, in an order that is reversed each time.
"""

import argparse
import json
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from importlib.util import find_spec
from statistics import fmean, geometric_mean

from mapl_flow.core.process.hub import ask_only_for_files

ask_only_for_files()

import madpo_steps
import magrpo_steps
import torch
from workload import AGENTS, Workload, clock, peak_gb

from mapl_flow.models.engine.weights.kernels import _can_pack, _product
from mapl_flow.models.engine.weights.loading import pick_device

OURS = "mapl-flow"
CONTESTS = {"magrpo": magrpo_steps.CONTESTANTS, "madpo": madpo_steps.CONTESTANTS}


def measure(step: Callable[[Workload], dict[str, float]], work: Workload) -> dict[str, float]:
    logging.disable(logging.WARNING)
    step(replace(work, prompts=1, samples=2, prompt_tokens=40, new_tokens=4))
    found = step(work)
    if not work.natural and found["tokens"] != work.episodes * len(AGENTS) * work.new_tokens:
        sys.exit(f"The answers had {found['tokens']} tokens, which is not the work that was given.")
    return found | {"peak": peak_gb()}


def multiply_rate(work: Workload) -> float:
    """In GFLOP/s, the best of five products of two square matrices, by each library that torch has."""
    size = 8192 if pick_device().type == "cuda" else 2048
    matrix, times = torch.randn(size, size, dtype=work.dtype, device=pick_device()), []
    has_both = matrix.is_cpu and _can_pack(work.dtype)
    for multiply in [torch.mm, *[_product] * has_both] * 5:
        began = clock()
        multiply(matrix, matrix)
        times.append(clock() - began)
    return 2 * size**3 / min(times) / 1e9


def show(results: dict[str, list[dict[str, float]]], work: Workload) -> None:
    print("\n| | Episodes/s | Seconds a step | Peak memory | Ours is faster by |\n|---|---|---|---|---|")
    for name, own in results.items():
        seconds = [one["total"] for one in own]
        # For each token, as answers that end by themselves differ in length.
        ratios = [
            theirs["total"] / theirs["tokens"] / (ours["total"] / ours["tokens"])
            for theirs, ours in zip(own, results[OURS], strict=True)
        ]
        faster = (
            "" if name == OURS else f"{geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
        rate, peak = work.episodes / fmean(seconds), max(one["peak"] for one in own)
        print(
            f"| {name} | {rate:.3f} | {min(seconds):.1f} to {max(seconds):.1f} | {peak:.1f} GB | {faster} |"
        )
    total = sum(one["total"] for one in results[OURS])
    for part in ("prefill", "decode", "update", "graph and store"):
        spent = sum(one[part] for one in results[OURS])
        print(f"{part}: {spent / len(results[OURS]):.2f} s, {spent / total:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=CONTESTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, default in {
        "prompts": 4,
        "samples": 8,
        "prompt-tokens": 200,
        "new-tokens": 32,
        "trl-batch": 1,
        "repeats": 3,
    }.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--natural", action="store_true", help="answers end by themselves")
    parser.add_argument("--only", help="one step of this one, as JSON")
    options = parser.parse_args()
    work = Workload(*(getattr(options, field.name) for field in fields(Workload)))
    contestants = {
        n: step for n, step in CONTESTS[options.algorithm].items() if n != "CoMLRL" or find_spec("comlrl")
    }
    if options.only:
        print(json.dumps(measure(contestants[options.only], work)))
        return

    machine = f"{platform.machine()}, {os.cpu_count()} cores, {pick_device()}, {work.dtype}"
    print(f"{machine}, {multiply_rate(work):.0f} GFLOP/s. {work}", flush=True)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
    for repeat in range(options.repeats):
        for name in list(contestants)[:: -1 if repeat % 2 else 1]:
            ended = subprocess.run(
                [sys.executable, *sys.argv, "--only", name], capture_output=True, text=True
            )
            if ended.returncode:
                sys.exit(f"{name} failed:\n{ended.stderr[-3000:]}")
            results[name].append(json.loads(ended.stdout.splitlines()[-1]))
            print(name, results[name][-1], flush=True)
    show(results, work)


if __name__ == "__main__":
    main()
