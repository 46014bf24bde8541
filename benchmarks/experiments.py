"""Six experiments that the methods should win, each with its tasks, sizes and seeds fixed here.

Each result is kept as JSON under --out, and a stopped training resumes, so repeat the command to go on.
"""

import argparse
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Experiment:
    """`tiny` is added to each command, to check that it runs. `file` is a published file that it needs."""

    target: str
    commands: tuple[str, ...]
    tiny: str
    file: str = ""


EXPERIMENTS = {
    "bfcl": Experiment(
        "15% exact on 100 unseen tasks, with what mapl adds to its start shown apart",
        (
            "paper.py bfcl --model HuggingFaceTB/SmolLM2-360M-Instruct --unseen 100 --sft 50 --sft-epochs 2"
            " --samples 8 --set learning_rate=2e-4 --methods parallel sft mapl magrpo --seeds 0",
        ),
        "--model HuggingFaceTB/SmolLM2-135M-Instruct --shortest 4 --unseen 2 --sft 2 --sft-epochs 1"
        " --steps 1 --batch-size 1 --samples 4",
        "BFCL_v4_parallel.json, with possible_answer/ beside it",
    ),
    "tldr": Experiment(
        "ROUGE-L rises, with an interval above 0, and under 20% of the answers are cut off",
        ("paper.py tldr --input-field query --unseen 100 --methods parallel magrpo --seeds 0 1 2",),
        "--shortest 3 --unseen 2 --steps 1 --batch-size 1 --samples 4",
        "tldr.csv",
    ),
    "routing": Experiment(
        "Level with winner-take-all on the first task, and ahead of it on the second",
        ("counterfactual.py routing", "counterfactual.py routing-graded"),
        "--steps 1 --unseen 2 --eval-samples 1 --set warmup=1 batch_size=1",
    ),
    "fields": Experiment(
        "Swap credit beats the shared reward, at equal model calls",
        ("counterfactual.py fields",),
        "--steps 1 --unseen 2 --eval-samples 1 --set batch_size=1",
    ),
    "scma": Experiment(
        "20% shorter with no loss of accuracy, beside a flat penalty and a frozen scorer",
        ("compression.py --steps 20 --batch-size 4 --methods scma flat frozen-scorer --unconstrained 0",),
        "--steps 1 --batch-size 1 --samples 4 --unseen 2 --methods scma flat",
    ),
    "marlhf": Experiment(
        "70% of MAGRPO's gain on the demo's task",
        (
            "paper.py demo --steps 12 --samples 8 --methods parallel magrpo magrpo-logs mapl marlhf"
            " --seeds 0 1 2",
        ),
        "--steps 1 --batch-size 2 --samples 4 --unseen 2",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("file", nargs="?", type=Path, help="the published tasks, for bfcl and tldr")
    parser.add_argument("--tiny", action="store_true", help="one step and one seed, which shows nothing")
    parser.add_argument("--out", type=Path, default=Path(".mapl-flow/experiments"))
    given = parser.parse_args()
    experiment = EXPERIMENTS[given.name]
    if bool(given.file) != bool(experiment.file):
        parser.error(
            f"{given.name} needs {f'the path of {experiment.file}' if experiment.file else 'no file'}."
        )
    more = ["--out", str(given.out / given.name), *(["--tasks", str(given.file)] if given.file else [])]
    more += shlex.split(f"{experiment.tiny} --seeds 0") * given.tiny
    print(f"The target: {experiment.target}.\n", flush=True)
    for script, *arguments in map(shlex.split, experiment.commands):
        command = [sys.executable, str(Path(__file__).with_name(script)), *arguments, *more]
        if code := subprocess.run(command, check=False).returncode:
            raise SystemExit(code)


if __name__ == "__main__":
    main()
