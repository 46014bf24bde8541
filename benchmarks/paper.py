"""The comparison of the MAPL paper (arXiv 2609.32827): untrained teams, and each trainer, on unseen tasks.

Without --preset, a trainer gets steps x batch size x samples labelled runs. Only marlhf has more: its default
of 80 for a task. It and mapl-marlhf then sample as many as the others for their policy steps, which only the
reward model scores. magrpo-logs learns from a log of that many untrained runs. Each result is kept as it
ends, so the same command goes on after a stop.
"""

import argparse
import os
import shutil
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from demonstrations import log_right_calls
from learning import EXAMPLES, MODEL, example_team, kept, trained_version
from paper_report import START, Result, against, plot, table

import mapl_graphs
from mapl_flow import InputError, Store, Task, Team, evaluate, read_tasks
from mapl_flow.core.answers import answers_in, is_cut_off
from mapl_flow.jobs.rollouts import Rollouts
from mapl_flow.training.train import load_trainer
from mapl_trainers.loop.batches import shuffled


@dataclass(frozen=True)
class Domain:
    example: str
    headline: str
    papers_model: str | None = None


DOMAINS = {
    "demo": Domain("tools", "exact"),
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
LOGGED = "magrpo-logs"
TRAINED: dict[str, tuple[str, dict[str, Any]]] = {
    "magrpo": ("magrpo", {}),
    LOGGED: ("magrpo", {}),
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


def tasks_for(arguments: argparse.Namespace) -> tuple[list[Task], list[Task]]:
    """Those for training, and the last --unseen of the file, which training never gets."""
    if arguments.domain == "demo" and not arguments.tasks:
        tasks, unseen = (read_tasks(EXAMPLES / "tools" / f"{file}.jsonl") for file in ("tasks", "unseen"))
        return tasks, unseen[: arguments.unseen]
    if not arguments.tasks:
        raise InputError(f"The domain {arguments.domain} needs --tasks, its benchmark's file.")
    tasks = read_tasks(arguments.tasks, input_field=arguments.input_field)
    if arguments.shortest:
        short = {task.id for task in sorted(tasks, key=lambda task: len(task.input))[: arguments.shortest]}
        tasks = [task for task in tasks if task.id in short]
    if len(tasks) <= arguments.unseen:
        raise InputError(f"{arguments.tasks} has {len(tasks)} tasks. Give a smaller --unseen.")
    return tasks[: -arguments.unseen], tasks[-arguments.unseen :]


def sizes(method: str, arguments: argparse.Namespace) -> dict[str, int]:
    size = {"steps": arguments.steps, "batch_size": arguments.batch_size, "samples": arguments.samples}
    if method.startswith("mapl"):
        each_side = 20 if arguments.preset else arguments.samples // 2
        fresh = {"policy_samples": arguments.samples} if method == "mapl-marlhf" else {}
        return size | {"samples": each_side} | fresh
    return size | {"samples": 80} if arguments.preset and method == "madpo" else size


def copy_start(team: Team, arguments: argparse.Namespace, seed: int, own: Path) -> None:
    """Begin the folder `own` with a store that has sft on the right calls of the first --sft tasks."""
    start = own.with_name(f"start-{seed}")
    with Store(start / "store.db") as store:
        log_right_calls(team, tasks_for(arguments)[0][: arguments.sft], store)
        trained_version(START, team, None, store, start, seed=seed, holdout=0, epochs=arguments.sft_epochs)
    shutil.copytree(start, own.with_suffix(".copy"), dirs_exist_ok=True).replace(own)


def log_runs(team: Team, tasks: list[Task], store: Store, settings: dict[str, Any]) -> None:
    """As many as the other trainers label, all by the starting version."""
    chosen = shuffled(tasks, settings["seed"])[: int(settings["steps"]) * int(settings["batch_size"])]
    logged = {run.task.id for run in store.runs(origin="live", calls=False)}
    if left := [task for task in chosen if task.id not in logged]:
        list(Rollouts(team, left, store, "live", int(settings["samples"]), seed=settings["seed"]))


def measure(
    method: str, seed: int, team: Team, arguments: argparse.Namespace, folder: Path
) -> dict[str, Any]:
    training, unseen = tasks_for(arguments)
    # A store for each, so that no trainer sees another's runs or preferences.
    own, started, version = folder / f"{method}-{seed}", time.monotonic(), None
    if arguments.sft and method not in UNTRAINED and not own.exists():
        copy_start(team, arguments, seed, own)
    with Store(own / "store.db") as store:
        if method in UNTRAINED:
            structure = getattr(mapl_graphs, UNTRAINED[method])
            team = structure(list(team.agents.values()), name=team.name, reward=team.reward)
        elif arguments.sft:
            version = next(one for one in store.versions(team.name) if one.algorithm == START)
        if method in TRAINED:
            algorithm, settings = TRAINED[method]
            settings = {**settings, **sizes(method, arguments), "seed": seed}
            if (
                arguments.domain == "demo"
                and "cut_off_cost" in load_trainer(algorithm).model_fields
                and method != "mapl"
            ):
                # There the limit on tokens is meant to end an answer.
                settings["cut_off_cost"] = 0
            settings |= dict(one.split("=", 1) for one in arguments.set)
            if method == LOGGED:
                log_runs(team.with_version(version or "base", store), training, store, settings)
                training, settings["steps"] = None, None
            version, _ = trained_version(algorithm, team, training, store, own, start=version, **settings)
        minutes = (time.monotonic() - started) / 60
        runs = evaluate(
            team, unseen, version=version, store=store, samples=arguments.eval_samples, seed=seed
        ).runs
    headline = DOMAINS[arguments.domain].headline
    samples: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for run in runs:
        if run.reward is not None:
            cut = fmean([*map(is_cut_off, answers_in(run))] or [0])
            samples[run.task.id].append((run.reward, run.metrics.get(headline, 0), cut))
    scores = {task: [fmean(column) for column in zip(*own, strict=True)] for task, own in samples.items()}
    return {"minutes": minutes, "scores": scores}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=DIFFERENCES, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("domain", choices=DOMAINS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--preset", choices=["paper"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--tasks", type=Path)
    parser.add_argument("--input-field")
    parser.add_argument("--unseen", type=int, default=100)
    parser.add_argument("--shortest", type=int, help="keep only this many tasks: those of shortest input")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument(
        "--methods", nargs="+", choices=[*UNTRAINED, START, *TRAINED], default=[*UNTRAINED, *TRAINED]
    )
    parser.add_argument(
        "--sft", type=int, default=0, help="bfcl: start from sft on this many tasks' right calls"
    )
    parser.add_argument("--sft-epochs", type=int, default=3)
    parser.add_argument("--eval-samples", type=int, default=1)
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="the trainers' other settings"
    )
    parser.add_argument("--out", type=Path, default=Path(".mapl-flow/paper"))
    arguments = parser.parse_args()
    domain = DOMAINS[arguments.domain]
    if arguments.samples % 2:
        parser.error("mapl gives half of --samples to its comparator, so it must be even.")
    if arguments.sft and arguments.domain != "bfcl":
        parser.error("--sft needs the domain bfcl, whose tasks list the right calls.")
    if START in arguments.methods and not arguments.sft:
        parser.error(f"The method {START} needs --sft.")
    if arguments.preset:
        arguments.model = domain.papers_model or parser.error("The demo is not one of the paper's domains.")
        print(DIFFERENCES, end="\n\n")

    data = arguments.tasks.stem if arguments.tasks else "own"
    name = [
        arguments.domain,
        Path(arguments.model).name,
        data,
        arguments.unseen,
        arguments.shortest,
        f"{arguments.steps}x{arguments.batch_size}x{arguments.samples}",
        arguments.eval_samples > 1 and arguments.eval_samples,
        arguments.preset,
        arguments.sft and f"sft{arguments.sft}x{arguments.sft_epochs}",
        *arguments.set,
    ]
    folder = arguments.out / "-".join(str(part) for part in name if part)
    folder.mkdir(parents=True, exist_ok=True)
    team = example_team(domain.example, arguments.model, folder)
    results: dict[str, list[Result]] = {}
    for method in arguments.methods:
        for seed in arguments.seeds:
            found = kept(
                folder / f"{method}-{seed}.json", partial(measure, method, seed, team, arguments, folder)
            )
            results.setdefault(method, []).append(Result(**found))
    print(f"{arguments.model}, {os.cpu_count()} cores, {arguments.steps} steps, seeds {arguments.seeds}\n")
    print(table(results, domain.headline, [START, *TRAINED]), against(results, domain.headline), sep="\n\n")
    for column, (file, measured) in enumerate({"plot": "reward", "headline": domain.headline}.items()):
        title = f"{arguments.domain}: {measured} on unseen tasks, with 95% intervals. Blue is trained."
        (folder / f"{file}.svg").write_text(plot(results, [START, *TRAINED], title, column))
    print(f"\nThe plots are plot.svg and headline.svg, in {folder}.")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
