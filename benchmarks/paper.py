"""The comparison of the MAPL paper (arXiv 2609.32827): untrained teams, and each trainer, on unseen tasks.

Every trainer gets the same number of labelled runs: steps x batch size x samples. marlhf and mapl-marlhf
then sample as many again for their policy steps, which only the reward model scores. Each result is kept
as it ends, so the same command goes on from where it stopped.
"""

import argparse
import json
import os
import shutil
import time
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

import mapl_graphs
from mapl_flow import InputError, Store, Task, Team, evaluate, load_team, read_tasks, train
from mapl_flow.evaluation import interval

EXAMPLES = Path(__file__).parents[1] / "examples"


@dataclass(frozen=True)
class Domain:
    example: str
    headline: str
    papers_model: str | None = None
    batch_size: int = 4
    samples: int = 6


DOMAINS = {
    "demo": Domain("tools", "exact", batch_size=8, samples=8),
    "tldr": Domain("tldr", "rouge_l", "Qwen/Qwen3-1.7B"),
    "code": Domain("code", "passed", "Qwen/Qwen2.5-Coder-3B"),
    "bfcl": Domain("bfcl", "exact", "Qwen/Qwen3-4B-Instruct-2507"),
    "travel": Domain("travel", "all_passed", "Qwen/Qwen3-4B-Instruct-2507"),
}
UNTRAINED = {
    "single agent": "centralized",
    "parallel": "parallel",
    "sequential": "sequential",
    "discussion": "discussion",
}
TRAINED: dict[str, tuple[str, dict[str, Any]]] = {
    "magrpo": ("magrpo", {}),
    "mapl": ("mapl", {}),
    "madpo": ("madpo", {}),
    "marlhf": ("marlhf", {}),
    "mapl-marlhf": ("mapl", {"objective": "marlhf"}),
    "collm-cc": ("collm-cc", {}),
    "collm-dc": ("collm-dc", {}),
}
DIFFERENCES = """\
With --preset paper the models are the paper's, and so are the numbers of runs: 80 for a task offline, and
20 + 20 in each of 4 rounds online. These differ from the paper:
- Agents train LoRA adapters, with this project's prompts and learning rates.
- MADPO has a frozen reference, which the authors' library leaves out.
- The scalar heads read the mean of the last layer.
- The code tasks are HumanEval's, as the paper's are not public.
- The rewards are written from the paper's description.
- The single agent is one call that writes every role."""


def team_for(arguments: argparse.Namespace, folder: Path) -> Team:
    domain = DOMAINS[arguments.domain]
    shutil.copytree(EXAMPLES / domain.example, folder / "team", dirs_exist_ok=True)
    file = folder / "team" / "team.yaml"
    settings = yaml.safe_load(file.read_text()) | {"model": f"local/{arguments.model}"}
    if "Qwen3-1.7B" in arguments.model:
        settings["chat_template_kwargs"] = {"enable_thinking": False}
    file.write_text(yaml.safe_dump(settings, sort_keys=False))
    return load_team(file)


def tasks_for(arguments: argparse.Namespace) -> tuple[list[Task], list[Task]]:
    """Those for training, and the last --unseen of the file, which training never gets."""
    if arguments.domain == "demo" and not arguments.tasks:
        return read_tasks(EXAMPLES / "tools" / "tasks.jsonl"), read_tasks(EXAMPLES / "tools" / "unseen.jsonl")
    if not arguments.tasks:
        raise InputError(f"The domain {arguments.domain} needs --tasks, its benchmark's file.")
    tasks = read_tasks(arguments.tasks, input_field=arguments.input_field)
    if len(tasks) <= arguments.unseen:
        raise InputError(f"{arguments.tasks} has {len(tasks)} tasks. Give a smaller --unseen.")
    return tasks[: -arguments.unseen], tasks[-arguments.unseen :]


def sizes(method: str, arguments: argparse.Namespace) -> dict[str, int]:
    domain = DOMAINS[arguments.domain]
    size = {"steps": arguments.steps, "batch_size": domain.batch_size, "samples": domain.samples}
    if method.startswith("mapl"):
        each_side = 20 if arguments.preset else domain.samples // 2
        return size | {"samples": each_side, "policy_samples": domain.samples}
    return size | {"samples": 80} if arguments.preset and method in ("madpo", "marlhf") else size


def measure(
    method: str, seed: int, team: Team, arguments: argparse.Namespace, folder: Path
) -> dict[str, Any]:
    training, unseen = tasks_for(arguments)
    started, version = time.monotonic(), None
    # A store for each, so that no trainer sees another's runs or preferences.
    with Store(folder / f"{method}-{seed}" / "store.db") as store:
        if method in UNTRAINED:
            structure = getattr(mapl_graphs, UNTRAINED[method])
            team = structure(list(team.agents.values()), name=team.name, reward=team.reward)
        elif not (version := store.version(team.name, "latest")):
            algorithm, settings = TRAINED[method]
            resume = any((folder / f"{method}-{seed}").glob("weights/*/*/checkpoint.safetensors"))
            settings = {**settings, **sizes(method, arguments), "seed": seed}
            version = train(algorithm, team, tasks=training, store=store, resume=resume, **settings)
        minutes = (time.monotonic() - started) / 60
        runs = evaluate(team, unseen, version=version, store=store, seed=seed).runs
    headline = DOMAINS[arguments.domain].headline
    scores = {
        run.task.id: (run.reward, run.metrics.get(headline, 0)) for run in runs if run.reward is not None
    }
    return {"minutes": minutes, "scores": scores}


def per_task(results: list[dict[str, Any]], column: int) -> list[float]:
    """Seeds are averaged within a task, so an interval is over tasks and says nothing of other seeds."""
    tasks = set.intersection(*(set(result["scores"]) for result in results))
    return [fmean(result["scores"][task][column] for result in results) for task in tasks]


def report(results: dict[str, list[dict[str, Any]]], headline: str, plot: Path) -> None:
    print(f"| Team | Reward (95% interval) | By seed | {headline} | Minutes |\n|---|---|---|---|---|")
    marks = []
    for row, (method, own) in enumerate(results.items()):
        rewards = per_task(own, 0)
        low, high = interval(rewards) or (rewards[0], rewards[0])
        seeds = ", ".join(f"{fmean(per_task([one], 0)):.3f}" for one in own)
        minutes = f"{fmean(one['minutes'] for one in own):.1f}" * (method in TRAINED)
        print(
            f"| {method} | {fmean(rewards):.3f} ({low:.3f} to {high:.3f}) | {seeds} | "
            f"{fmean(per_task(own, 1)):.3f} | {minutes} |"
        )
        y, (left, middle, right) = 20 + 24 * row, (120 + 400 * v for v in (low, fmean(rewards), high))
        colour = "#0b62a4" if method in TRAINED else "#777"
        marks.append(
            f'<text x="100" y="{y + 4}" text-anchor="end">{escape(method)}</text>'
            f'<path d="M{left:.1f} {y}H{right:.1f}" stroke="{colour}" stroke-width="2"/>'
            f'<circle cx="{middle:.1f}" cy="{y}" r="4" fill="{colour}"/>'
        )
    bottom = 20 + 24 * len(results)
    grid = [
        f'<path d="M{120 + 100 * i} 8V{bottom - 10}" stroke="#ddd"/>'
        f'<text x="{120 + 100 * i}" y="{bottom + 6}" text-anchor="middle">{i / 4:g}</text>'
        for i in range(5)
    ]
    title = "Reward on unseen tasks, with 95% intervals"
    label = f'<text x="320" y="{bottom + 26}" text-anchor="middle">{title}</text>'
    size = f'width="550" height="{bottom + 36}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    plot.write_text(
        "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *grid, *marks, label, "</svg>\n"])
    )
    print(f"\nThe plot is {plot}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=DIFFERENCES, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("domain", choices=DOMAINS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--preset", choices=["paper"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--tasks", type=Path)
    parser.add_argument("--input-field")
    parser.add_argument("--unseen", type=int, default=100)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--methods", nargs="+", choices=[*UNTRAINED, *TRAINED], default=[*UNTRAINED, *TRAINED]
    )
    parser.add_argument("--out", type=Path, default=Path(".mapl-flow/paper"))
    arguments = parser.parse_args()
    domain = DOMAINS[arguments.domain]
    if arguments.preset:
        arguments.model = domain.papers_model or parser.error("The demo is not one of the paper's domains.")
        print(DIFFERENCES, end="\n\n")

    data = arguments.tasks.stem if arguments.tasks else "own"
    name = [
        arguments.domain,
        Path(arguments.model).name,
        data,
        arguments.unseen,
        arguments.steps,
        arguments.preset,
    ]
    folder = arguments.out / "-".join(str(part) for part in name if part)
    folder.mkdir(parents=True, exist_ok=True)
    team, results = team_for(arguments, folder), {}
    for method in arguments.methods:
        for seed in arguments.seeds:
            file = folder / f"{method}-{seed}.json"
            if not file.exists():
                file.write_text(json.dumps(measure(method, seed, team, arguments, folder)))
            results.setdefault(method, []).append(json.loads(file.read_text()))
    print(f"{arguments.model}, {os.cpu_count()} cores, {arguments.steps} steps, seeds {arguments.seeds}\n")
    report(results, domain.headline, folder / "plot.svg")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
