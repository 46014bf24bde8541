"""A table with a row for each run, to read and label in a spreadsheet, and to import again as feedback."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC
from typing import Any

from mapl_flow.core.records import Run
from mapl_flow.core.sources import latest_from
from mapl_flow.data.readers.formulas import LOGGED_REWARD

_TO_FILL_IN = ("rating", "comment", "correction", "better_than", "by")


def run_rows(run: Run, agents: Sequence[str]) -> Iterator[dict[str, Any]]:
    """One for the team, or one for each of `agents` that answered."""
    outputs = {name: run.outputs[name] for name in agents if name in run.outputs}
    for agent, output in outputs.items() if agents else [("", run.output)]:
        own = latest_from(run, "person", agent) or latest_from(run, None, agent)
        yield {
            "run": run.id,
            "input": run.input,
            "output": output,
            LOGGED_REWARD: (own and own.value) if agent else run.reward,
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
