"""Checks the engine on this machine's GPU, and times it beside `generate` and, if it is installed, TRL.

It needs only torch, transformers and PEFT, and downloads nothing: the model has random weights.
Decode steps are captured, as in a job, unless MAPL_FLOW_ENGINE is set. It exits with 1 if the check fails.
The peers need about 40 GB. On a smaller GPU, lower --prompts and --trl-batch.
"""

import argparse
import logging
import os
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from statistics import geometric_mean, median
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parent / "peers"))
# The checkout's engine, without the package's front door, which needs the other dependencies.
sys.modules["mapl_flow"] = module_from_spec(
    PathFinder.find_spec("mapl_flow", [str(Path(__file__).parents[1])])
)

from mapl_flow.core.process.hub import ask_only_for_files

ask_only_for_files()

import magrpo_steps
import random_model
import torch
from workload import AGENTS, ALPHA, LEARNING_RATE, RANK, Workload, clock

from mapl_flow.core.records import LOCAL
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.requests import Example, Request

# Of the difference that another agent's adapter makes. Rounding in bfloat16 stays well below it.
MOST_ERROR = 0.2


class Team:
    """Two agents' adapters on one engine. They start from random values, so that they answer differently."""

    def __init__(self, work: Workload) -> None:
        self.work, self.engine, self.random = work, engine_for(LOCAL + work.model), random.Random(0)
        self.adapters = [self.engine.adapters.new_adapter(RANK, ALPHA, seed) for seed in range(len(AGENTS))]
        self.redraw()
        self.adapters = [adapter.copy(trainable=True) for adapter in self.adapters]
        self.optimizer = torch.optim.AdamW([p for a in self.adapters for p in a.parameters()], LEARNING_RATE)
        self.prompts = [work.encoded(agent) for agent in AGENTS]
        self.engine.paths.tuned.stop_ids = frozenset()

    def redraw(self) -> None:
        """In place, as an optimizer changes them."""
        matrices = [b for adapter in self.adapters for _, b in adapter.weights.values()]
        self.engine.call(lambda: [b.detach().normal_(std=0.02) for b in matrices])

    def sample(self, length: Callable[[], int]) -> list[list[tuple[Example, tuple[float, ...]]]]:
        """Each agent's answers, with log-probabilities. The engine cannot know where one will end."""
        most, requests = self.work.new_tokens, []
        for adapter, prompts in zip(self.adapters, self.prompts, strict=True):
            for prompt in (prompt for prompt in prompts for _ in range(self.work.samples)):
                seed, ends = self.random.randrange(2**32), lambda ids, end=length(): len(ids) >= end  # noqa: B008
                requests.append(Request(prompt, most, seed=seed, adapter=adapter, stop_when=ends))
        drawn = [future.result() for future in self.engine.submit(requests)]
        answers = [(Example(r.prompt, own.ids), own.logprobs) for r, own in zip(requests, drawn, strict=True)]
        return [answers[: len(answers) // 2], answers[len(answers) // 2 :]]

    def step_uncaptured(self, _: Workload) -> dict[str, float]:
        with patch.object(self.engine.paths, "always_captures", new=False):
            self.engine._shared = self.engine.new_sampler()
            spent = self.step()
        self.engine._shared = self.engine.new_sampler()
        return spent

    def gradient(self, adapter, examples: list[Example]) -> torch.Tensor:
        self.engine.backward(adapter, examples, lambda i, logprobs: (i % 3 - 0.7) * logprobs.sum())
        found = torch.cat([matrix.grad.flatten() for matrix in adapter.parameters()])
        self.optimizer.zero_grad()
        return found

    def step(self) -> dict[str, float]:
        began = clock()
        answers = self.sample(lambda: self.work.new_tokens)
        sampled = clock()
        for adapter, own in zip(self.adapters, answers, strict=True):
            examples = [example for example, _ in own]
            self.engine.backward(adapter, examples, lambda i, logprobs: (i % 3 - 1) * logprobs.mean())
        self.engine.call(self.optimizer.step)
        self.optimizer.zero_grad()
        return {"sampling": sampled - began, "total": clock() - began}


def check(team: Team, waves: int) -> bool:
    """Each wave has new adapters and answers of every length, and some are scored again on both paths."""
    engine, paths, passed = team.engine, team.engine.paths, True
    print(
        "| Wave | Graphs | Error in sampling | In scoring | In the gradient | Another adapter |\n"
        + "|---" * 6
        + "|"
    )
    for wave in range(waves):
        team.redraw()
        own, other = team.adapters[wave % 2], team.adapters[1 - wave % 2]
        answers = team.sample(lambda: team.random.randint(1, team.work.new_tokens))[wave % 2]
        start = team.random.randrange(len(team.prompts[0])) * team.work.samples
        examples, logprobs = zip(*(answers[start:] + answers[:start])[:12], strict=True)
        was_tuned, found = paths.is_tuned, []
        for paths.is_tuned in (was_tuned, False):
            found.append((torch.cat(engine.logprobs(own, examples)), team.gradient(own, examples)))
        (scores, gradient), (plain, plain_gradient) = found
        sampled, control = plain.new_tensor(sum(logprobs, ())), torch.cat(engine.logprobs(other, examples))
        paths.is_tuned = was_tuned
        errors = [(one - plain).abs().mean().item() for one in (sampled, scores, control)]
        turned = ((gradient - plain_gradient).norm() / plain_gradient.norm()).item()
        passed &= errors[0] < MOST_ERROR * errors[2] > errors[1] and turned < MOST_ERROR
        graphs = len(paths.captures._steps) if paths.captures else 0
        print(
            f"| {wave + 1} | {graphs} | {errors[0]:.4f} | {errors[1]:.4f} | {turned:.1%} | {errors[2]:.4f} |"
        )
    return passed and paths.is_tuned and not (paths.captures is not None and paths.captures.broken)


def generate(work: Workload) -> dict[str, float]:
    """Each agent's answers in one batch, from PEFT's model."""
    model, spent = work.adapted_model().eval(), 0.0
    lengths = {"min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens}
    for agent in AGENTS:
        ids = torch.tensor(work.encoded(agent), device=model.device).repeat_interleave(work.samples, 0)
        began = clock()
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths)
        spent += clock() - began
    return {"sampling": spent}


def race(team: Team, repeats: int) -> None:
    work, peers = team.work, {"generate": ("sampling", generate)}
    if find_spec("trl"):
        peers["TRL"] = ("total", magrpo_steps.trl)
    # cuDNN builds a plan for every new length, which would slow the peers down.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for _, peer in peers.values():
        peer(replace(work, prompts=1, samples=2, new_tokens=4))
    if team.engine.paths.captures:
        peers["ours, not captured"] = ("total", team.step_uncaptured)
    team.step()
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in peers}
    for _ in range(repeats):
        for name, (part, peer) in peers.items():
            seconds[name].append((team.step()[part], peer(work)[part]))
            print(name, *(f"{one:.2f} s" for one in seconds[name][-1]), file=sys.stderr)
    print("\n| Beside | Work | Episodes a second | Ours | Ours is faster by |\n" + "|---" * 5 + "|")
    for name, pairs in seconds.items():
        ours, theirs = (work.episodes / median(side) for side in zip(*pairs, strict=True))
        ratios = [slow / fast for fast, slow in pairs]
        faster = f"{geometric_mean(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"| {name} | {peers[name][0]} | {theirs:.2f} | {ours:.2f} | {faster} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=random_model.SHAPES, default="qwen3-1.7b")
    sizes = {"prompts": 32, "samples": 4, "prompt-tokens": 350, "new-tokens": 256, "trl-batch": 16}
    for flag, default in (sizes | {"waves": 6, "repeats": 2}).items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    logging.basicConfig()
    os.environ.setdefault("MAPL_FLOW_ENGINE", "captured")
    with tempfile.TemporaryDirectory() as options.model:
        random_model.save(options.shape, options.model)
        team = Team(Workload(options.model, *(getattr(options, flag.replace("-", "_")) for flag in sizes)))
        device = team.engine.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
        print(f"{name}, torch {torch.__version__}, {team.engine.dtype}, {options.shape}\n")
        if not check(team, options.waves):
            sys.exit(f"MAPL_FLOW_ENGINE={os.environ['MAPL_FLOW_ENGINE']} failed its check on this machine.")
        if options.repeats:
            race(team, options.repeats)


if __name__ == "__main__":
    main()
