"""Sampling many answers to one prompt, beside llama.cpp on the same weights at the same precision.

llama.cpp is timed by its own llama-batched-bench, which computes the logits and draws no token. Each of its
settings is first tried on answers of half the length, and the fastest then takes turns with our engine.
Build it for this machine: a generic build, such as conda-forge's, uses no AVX.
"""

import argparse
import json
import subprocess
from dataclasses import replace
from itertools import product
from statistics import geometric_mean

import torch
from workload import Workload, clock

from mapl_flow.core.records import LOCAL
from mapl_flow.models.engine import engine_for
from mapl_flow.models.engine.requests import Request

SETTINGS = [
    f"--flash-attn {flash} {cache} --cache-type-k {kind} --cache-type-v {kind}"
    for flash, cache, kind in product(("on", "off"), ("--kv-unified", "--no-kv-unified"), ("f32", "f16"))
]


def theirs(work: Workload, gguf: str, settings: str) -> float:
    sizes = f"-npp {work.prompt_tokens} -ntg {work.new_tokens} -npl {work.samples} -pps"
    context = work.samples * (work.prompt_tokens + work.new_tokens)
    flags = f"{sizes} -c {context} -t {torch.get_num_threads()} {settings} --output-format jsonl"
    said = subprocess.run(
        ["llama-batched-bench", "-m", gguf, *flags.split()], capture_output=True, check=True
    )
    return json.loads(said.stdout.strip().splitlines()[-1])["t"]


def ours(work: Workload, repeat: int) -> float:
    engine = engine_for(LOCAL + work.model)
    engine.paths.tuned.stop_ids = frozenset()
    (prompt,) = work.encoded(f"repeat {repeat}")
    began = clock()
    futures = engine.submit([Request(prompt, work.new_tokens, seed=seed) for seed in range(work.samples)])
    assert all(len(future.result().ids) == work.new_tokens for future in futures)
    return clock() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the same model, from llama-quantize FILE OUT F32")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, default in {"samples": 32, "prompt-tokens": 200, "new-tokens": 128, "repeats": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    work = Workload(options.model, 1, options.samples, options.prompt_tokens, options.new_tokens)
    tried = {}
    for settings in SETTINGS:
        tried[settings] = theirs(replace(work, new_tokens=work.new_tokens // 2), options.gguf, settings)
        print(f"{settings}: {tried[settings]:.1f} s", flush=True)
    best, ratios = min(tried, key=tried.__getitem__), []
    ours(Workload(options.model, 1, 2, 40, 4), -1)
    for repeat in range(options.repeats):
        own, other = ours(work, repeat), theirs(work, options.gguf, best)
        ratios.append(other / own)
        print(f"Ours in {work.dtype}: {own:.1f} s. llama.cpp: {other:.1f} s.", flush=True)
    print(f"Ours is faster by {geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}).")


if __name__ == "__main__":
    main()
