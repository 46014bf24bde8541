"""A table with a row for each run, to read and label in a spreadsheet, and to import again as feedback."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC
from typing import Any

from mapl_flow.formats.formulas import unguarded
from mapl_flow.records import Run
from mapl_flow.row_files import Row

# Not "reward", or an import would take every judge's and function's reward for a person's.
_REWARD = "logged_reward"
_TO_FILL_IN = ("rating", "correction", "better_than", "by")


def run_rows(run: Run, agents: Sequence[str]) -> Iterator[dict[str, Any]]:
    """One for the team, or one for each of `agents` that answered."""
    outputs = {name: run.outputs[name] for name in agents if name in run.outputs}
    for agent, output in outputs.items() if agents else [("", run.output)]:
        own = [given.value for given in run.feedback if given.agent == agent and given.value is not None]
        yield {
            "run": run.id,
            "input": run.input,
            "output": output,
            _REWARD: next(reversed(own), None) if agent else run.reward,
            **dict.fromkeys(_TO_FILL_IN),
            "agent": agent,
            **{
                name: getattr(run, name)
                for name in ("team", "version", "origin", "status", "error", "thread")
            },
            "tags": ", ".join(run.tags),
            "started_at": run.started_at.astimezone(UTC).isoformat(timespec="seconds"),
            "task_fields": json.dumps(run.task.fields, ensure_ascii=False, default=str)
            * bool(run.task.fields),
        }


def as_written(rows: Iterable[Row]) -> Iterator[Row]:
    """A table that we exported loses its guards against formulas. In any other, an apostrophe is text."""
    for row in rows:
        is_ours = _REWARD in row.value and "run" in row.value
        yield Row(row.place, {k: unguarded(v) for k, v in row.value.items()}) if is_ours else row
