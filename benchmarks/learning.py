"""What the benchmarks that train a real model share: results that are kept as they end, and their tables."""

import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from mapl_flow import Hooks, Run, Store, Task, Team, Version, load_team, train
from mapl_flow.core.stats import student
from mapl_flow.training.trainer import can_resume

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example_team(example: str, model: str, folder: Path) -> Team:
    """With another model, from a copy in `folder`."""
    shutil.copytree(EXAMPLES / example, folder / "team", dirs_exist_ok=True)
    file = folder / "team" / "team.yaml"
    settings = yaml.safe_load(file.read_text()) | {"model": f"local/{model}"}
    if "Qwen3-1.7B" in model:
        settings["chat_template_kwargs"] = {"enable_thinking": False}
    file.write_text(yaml.safe_dump(settings, sort_keys=False))
    return load_team(file, version="base")


class _Curve(Hooks):
    """Keeps each step's metrics in a file, as a training may be stopped and resumed."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._file.open("a") as file:
            print(json.dumps({"step": step, **metrics}), file=file)


def trained_version(
    algorithm: str, team: Team, tasks: Sequence[Task] | None, store: Store, folder: Path, **settings: Any
) -> tuple[Version, list[dict[str, float]]]:
    """With each step's metrics. A training that has ended is not repeated, and a stopped one is resumed."""
    file = folder / f"{algorithm}.jsonl"
    if not (version := next((one for one in store.versions(team.name) if one.algorithm == algorithm), None)):
        stopped = store.trainings.unfinished(team.name, algorithm)
        resume = any(can_resume(store.trainings.folder(one)) for one in stopped)
        hooks = [_Curve(file)]
        version = train(algorithm, team, tasks=tasks, store=store, resume=resume, hooks=hooks, **settings)
    return version, list(
        {one["step"]: one for one in map(json.loads, file.read_text().splitlines())}.values()
    )


def kept(file: Path, measure: Callable[[], Any]) -> Any:
    """So that the same command goes on from where it stopped."""
    if not file.exists():
        print(file.stem, file=sys.stderr)
        file.parent.mkdir(parents=True, exist_ok=True)
        (partial := file.with_suffix(".partial")).write_text(json.dumps(measure()))
        partial.replace(file)
    return json.loads(file.read_text())


def by_task(runs: Iterable[Run], value: Callable[[Run], float | None]) -> dict[str, float]:
    values = defaultdict(list)
    for run in runs:
        if (own := value(run)) is not None:
            values[run.task.id].append(own)
    return {task: fmean(own) for task, own in values.items()}


def with_interval(values: Sequence[float], form: str = ".3f") -> str:
    ends = student(values)
    return f"{fmean(values):{form}}" + (f" ({ends[0]:{form}} to {ends[1]:{form}})" if ends else "")


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [f"| {' | '.join(str(row.get(key, '')) for key in columns)} |" for row in rows]
    return "\n".join([f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", *lines, ""])
