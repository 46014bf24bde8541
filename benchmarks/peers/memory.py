"""Peak memory of MAGRPO with several numbers of agents on one base model, beside the estimate of `check`.

Every team samples the same number of sequences in a step, and has a process of its own. By default it takes
two steps, as the optimizers' state is first there in the second. --table estimates for some model sizes.
"""

import argparse
import logging
import subprocess
import sys
from statistics import median

from our_step import our_step
from random_model import SHAPES, config_of
from workload import RANK, Workload, peak_gb

from mapl_flow.core.records import LOCAL
from mapl_flow.models.engine import chat_format
from mapl_flow.models.engine.scoring.estimate import Load, need
from mapl_flow.models.engine.weights.loading import in_four_bits, pick_device
from mapl_flow.models.engine.weights.memory import free_bytes
from mapl_flow.models.engine.weights.sizes import Shape


def estimate(shape: Shape, work: Workload, agents: int, device: str, free: float, **how: int) -> list[float]:
    """The usual need and the least, in GB."""
    sizes = (work.prompt_tokens, work.new_tokens, agents, work.samples, agents * work.episodes)
    found = need(Load(shape, how["itemsize"], *sizes, RANK, bool(how["four_bit"])), device, free)
    return [(found.held + more) / 1e9 for more in (found.usual, found.least)]


def show_table() -> None:
    print("| Shape | Base | 350-token prompts | 8,000-token prompts |\n|---|---|---|---|")
    for name in list(SHAPES)[1:]:
        for base in ("bfloat16", "4bit"):
            how = {"itemsize": 2, "four_bit": base == "4bit"}
            works = [Workload(name, 4, 4, prompt, 256) for prompt in (350, 8000)]
            cells = [estimate(Shape.of(config_of(name)), work, 2, "cuda", 24e9, **how) for work in works]
            print(f"| {name} | {base} |", *(f"{least:.0f} to {usual:.0f} GB |" for usual, least in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--agents", type=int, nargs="+", default=[2, 8])
    sizes = {"sequences": 64, "samples": 2, "prompt-tokens": 200, "new-tokens": 32, "steps": 2, "repeats": 3}
    for flag, default in sizes.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--recompute", action="store_true", help="as if memory were short")
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--only", type=int, help="the peak of one team of this size")
    options = parser.parse_args()
    if options.table:
        return show_table()

    def work_of(agents: int) -> Workload:
        prompts = options.sequences // (agents * options.samples)
        return Workload(options.model, prompts, options.samples, options.prompt_tokens, options.new_tokens)

    if options.only:
        logging.disable(logging.WARNING)
        if options.recompute:
            from mapl_flow.models.engine.scoring import recomputing

            recomputing.free_bytes = lambda _: 0
        our_step("magrpo", work_of(options.only), [f"agent{i}" for i in range(options.only)], options.steps)
        return print(peak_gb())

    peaks: dict[int, list[float]] = {agents: [] for agents in options.agents}
    for repeat in range(options.repeats):
        for agents in options.agents[:: -1 if repeat % 2 else 1]:
            command = [sys.executable, *sys.argv, "--only", str(agents)]
            peaks[agents].append(float(subprocess.check_output(command, text=True).split()[-1]))
    shape, device = Shape.of(chat_format(LOCAL + options.model).config), pick_device()
    fewest = min(options.agents)
    print("| Agents | Peak | Range | Estimate | Allowed |\n|---|---|---|---|---|")
    for agents, own in peaks.items():
        work = work_of(agents)
        how = {"itemsize": work.dtype.itemsize, "four_bit": in_four_bits()}
        expected = estimate(shape, work, agents, device.type, free_bytes(device), **how)[options.recompute]
        # The further adapters with AdamW's two moments, in float32, and a tenth on top.
        allowed = 1.1 * (
            median(peaks[fewest]) + (agents - fewest) * shape.adapter_parameters(RANK) * 12 / 1e9
        )
        cells = (
            f"{median(own):.2f} GB",
            f"{min(own):.2f} to {max(own):.2f}",
            f"{expected:.2f}",
            f"{allowed:.2f}",
        )
        print(f"| {agents} | {' | '.join(cells)} |")
    return None


if __name__ == "__main__":
    main()
