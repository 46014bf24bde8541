"""A flat table with a row for each call, for a data frame or a warehouse."""

import json
from collections.abc import Iterator
from typing import Any

from mapl_flow.core.answers import corrections_by_call
from mapl_flow.core.records import Run

_OF_RUN = dict.fromkeys(("team", "version", "origin", "thread", "input"), "string") | {"reward": "float64"}
_OF_CALL = {
    **dict.fromkeys(("agent", "kind", "address", "status", "error", "model"), "string"),
    **dict.fromkeys(("output", "reasoning", "finish_reason"), "string"),
    "input_tokens": "int64",
    "output_tokens": "int64",
    "cost": "float64",
    "latency": "float64",
    "started_at": "timestamp[us, tz=UTC]",
}
_AS_JSON = ("parents", "messages", "tools", "tool_calls", "settings")
COLUMNS = {
    "run": "string",
    "call": "string",
    "task": "string",
    "tags": "string",
    **dict.fromkeys(("correction", "correction_tool_calls", "correction_source"), "string"),
    **_OF_RUN,
    **_OF_CALL,
    **dict.fromkeys(_AS_JSON, "string"),
}


def call_rows(run: Run) -> Iterator[dict[str, Any]]:
    corrections = corrections_by_call(run)
    for call in run.calls:
        better = corrections.get(call.id)
        yield {
            "run": run.id,
            "call": call.id,
            "task": run.task.id,
            "tags": _json(run.tags),
            "correction": better and better.text,
            "correction_tool_calls": _json(better.tool_calls) if better and better.tool_calls else None,
            "correction_source": better and better.source,
            **{name: getattr(run, name) for name in _OF_RUN},
            **{name: getattr(call, name) for name in _OF_CALL},
            **{name: _json(getattr(call, name)) for name in _AS_JSON},
        }


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
