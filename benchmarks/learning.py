"""What the benchmarks that train a real model share: results that are kept as they end, and their tables."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mapl_flow import Hooks, Run
from mapl_flow.core.stats import student

EXAMPLES = Path(__file__).parents[1] / "examples"


class Steps(Hooks):
    def __init__(self) -> None:
        self.metrics: list[Mapping[str, float]] = []

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        self.metrics.append(metrics)


def kept(file: Path, measure: Callable[[], Any]) -> Any:
    """So that the same command goes on from where it stopped."""
    if not file.exists():
        print(file.stem, file=sys.stderr)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(measure()))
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
