"""MLflow's traces, and the attributes of their spans, each of which is JSON text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from mapl_flow.data.importers.traces import observations, span_lists
from mapl_flow.data.importers.traces.attributes import first, loose_mapping, mapping, sequence
from mapl_flow.data.importers.traces.spans import SCORES, Span, read_span
from mapl_flow.data.readers.skipped import Skipped

_KINDS = {"CHAT_MODEL": "generation", "LLM": "generation", "TOOL": "tool", "AGENT": "agent"}


def holds(value: dict[str, Any]) -> bool:
    trace = _trace(value)
    return "info" in trace and isinstance(loose_mapping(trace.get("data")).get("spans"), list)


def _trace(row: dict[str, Any]) -> dict[str, Any]:
    """The table that `search_traces` gives has each whole trace in a column."""
    return loose_mapping(row["trace"]) if "trace" in row else row


def spans(place: str, row: dict[str, Any]) -> Iterator[Span | Skipped]:
    trace = _trace(row)
    for raw in loose_mapping(trace["data"])["spans"]:
        yield read_span(place, raw, span_lists.ids, partial(_content, trace["info"]))


def _content(info: Any, raw: Any) -> dict[str, Any]:
    fields = span_lists.content(raw)
    values = {key: _parsed(value) for key, value in fields["attributes"].items()}
    usage = mapping(values.get("mlflow.chat.tokenUsage"))
    attributes = observations.attributes(
        _KINDS.get(values.get("mlflow.spanType", "")),
        values.get("mlflow.spanInputs"),
        values.get("mlflow.spanOutputs"),
        metadata=values.get("metadata"),
        model=values.get("mlflow.llm.model"),
        parameters={"tools": values.get("mlflow.chat.tools")} | mapping(values.get("invocation_params")),
        usage={"input": usage.get("input_tokens"), "output": usage.get("output_tokens")},
        cost=mapping(values.get("mlflow.llm.cost")).get("total_cost"),
    )
    attributes["tool.id"] = values.get("tool_call_id")
    if not span_lists.ids(raw)[2]:
        about = mapping(first(info, "trace_metadata", "request_metadata"))
        is_call = _KINDS.get(values.get("mlflow.spanType", "")) == "generation"
        attributes |= {
            "session.id": about.get("mlflow.trace.session"),
            "langfuse.trace.name": None if is_call else fields["name"],
            # An expectation is a reference answer, and an assessment that was overridden is not valid.
            SCORES: [
                a for a in sequence(info.get("assessments")) if "feedback" in a and a.get("valid", True)
            ],
        }
    return fields | {"attributes": attributes}


def _parsed(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value
