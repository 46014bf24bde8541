"""Times a MAGRPO step of examples/tldr on the tuned path and on the plain one, side by side.

A step is sampling through the real graph and store, the reward, and the update. The two paths take
turns, in alternating order, on the same posts with the same seed. A short step of each is run first
and not counted.
"""

import argparse
import logging
import os
import platform
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

import torch

from mapl_flow import Hooks, Run, Store, Task, Team, load_team, read_tasks, train
from mapl_flow.models.engine import engine_for

EXAMPLE = Path(__file__).parents[1] / "examples" / "tldr"


class Meter(Hooks):
    def __init__(self) -> None:
        self.seconds = 0.0
        self.tokens = 0

    def on_run_end(self, run: Run) -> None:
        self.tokens += sum(call.output_tokens or 0 for call in run.calls)

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        self.seconds = metrics["seconds"]


def time_step(team: Team, tasks: Sequence[Task], samples: int, tuned: bool) -> Meter:
    for agent in team.agents.values():
        engine_for(agent.model).paths.is_tuned = tuned
    meter = Meter()
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "store.db")) as store:
        size = {"steps": 1, "batch_size": len(tasks), "samples": samples}
        train("magrpo", team, tasks=tasks, store=store, hooks=[meter], progress=False, **size)
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=Path, default=EXAMPLE / "tasks.jsonl")
    parser.add_argument("--input-field")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()

    logging.getLogger("mapl_flow").setLevel(logging.ERROR)
    team = load_team(EXAMPLE / "team.yaml")
    tasks = read_tasks(options.tasks, input_field=options.input_field)
    size = options.batch_size
    if len(tasks) < size * options.repeats:
        parser.error(f"{options.repeats} repeats need {size * options.repeats} tasks.")
    engine = engine_for(next(iter(team.agents.values())).model)
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, {engine.device}, {engine.dtype}, torch {torch.__version__}")
    for tuned in (True, False):
        time_step(team, tasks[-1:], options.samples, tuned)

    ratios = []
    print("repeat  tuned s  plain s  ratio  sampled tokens (tuned, plain)")
    for repeat in range(options.repeats):
        batch = tasks[repeat * size : (repeat + 1) * size]
        order = (True, False) if repeat % 2 else (False, True)
        meters = {tuned: time_step(team, batch, options.samples, tuned) for tuned in order}
        fast, plain = meters[True], meters[False]
        ratios.append(plain.seconds / fast.seconds)
        times = f"{fast.seconds:7.1f}  {plain.seconds:7.1f}  {ratios[-1]:5.2f}"
        print(f"{repeat + 1:6}  {times}  {fast.tokens}, {plain.tokens}", flush=True)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"The tuned path is {geometric_mean(ratios):.2f} times as fast (geometric mean; range {spread}).")


if __name__ == "__main__":
    main()
