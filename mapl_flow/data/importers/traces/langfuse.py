"""Langfuse's exports. An observation becomes a span with the attributes that Langfuse's own SDK sends."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mapl_flow.data.importers.traces.attributes import first, label, loose_mapping, mapping
from mapl_flow.data.importers.traces.spans import Span, error_of, nanoseconds, read_span
from mapl_flow.data.readers.skipped import Skipped

# The trace itself is a span, above the observations that have no parent.
_TRACE_SPAN = "trace"


def holds(value: dict[str, Any]) -> bool:
    """Whether this is a trace with its observations, or one observation."""
    if isinstance(value.get("observations"), list):
        return isinstance(value.get("trace"), dict) or {"id", "timestamp"} <= value.keys()
    return {"id", "traceId", "type", "startTime"} <= value.keys()


def spans(place: str, export: dict[str, Any]) -> Iterator[Span | Skipped]:
    if not isinstance(export.get("observations"), list):
        yield read_span(place, export, partial(_ids, None), _observation)
        return
    trace = export["trace"] if isinstance(export.get("trace"), dict) else export
    trace = {"scores": export.get("scores")} | trace
    yield read_span(place, trace, lambda raw: (raw["id"], _TRACE_SPAN, None), _trace)
    for raw in export["observations"]:
        yield read_span(place, raw, partial(_ids, trace.get("id")), _observation)


def _ids(trace: Any, raw: Any) -> tuple[Any, Any, Any]:
    return raw.get("traceId") or trace, raw["id"], raw.get("parentObservationId") or _TRACE_SPAN


def _trace(raw: Any) -> dict[str, Any]:
    return {
        "start": nanoseconds(raw.get("timestamp") or 0),
        "end": 0,
        "attributes": {
            "session.id": raw.get("sessionId"),
            **{
                f"langfuse.trace.{key}": raw.get(key) for key in ("name", "input", "output", "tags", "scores")
            },
        },
    }


def _observation(raw: Any) -> dict[str, Any]:
    resource = loose_mapping(loose_mapping(raw.get("metadata")).get("resourceAttributes"))
    usage = {
        "input": first(raw, "inputUsage", "promptTokens"),
        "output": first(raw, "outputUsage", "completionTokens"),
    }
    fields = {
        **{key: raw.get(key) for key in ("type", "input", "output", "metadata")},
        "model.name": first(raw, "model", "providedModelName"),
        "model.parameters": raw.get("modelParameters"),
        "usage_details": mapping(raw.get("usageDetails")) or raw.get("usage") or usage,
        "cost_details": mapping(raw.get("costDetails"))
        or {"total": first(raw, "totalCost", "calculatedTotalCost")},
    }
    return {
        "name": label(raw.get("name")) or "",
        "start": nanoseconds(raw["startTime"]),
        "end": nanoseconds(raw.get("endTime") or 0),
        "attributes": {f"langfuse.observation.{key}": value for key, value in fields.items()},
        "service": label(resource.get("service.name")),
        "error": error_of(raw.get("level"), raw.get("statusMessage"), {}, ()),
    }
