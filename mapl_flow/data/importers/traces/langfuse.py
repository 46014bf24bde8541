"""Langfuse's exports. An observation becomes a span with the attributes that Langfuse's own SDK sends."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mapl_flow.data.importers.traces import observations
from mapl_flow.data.importers.traces.attributes import first, label, loose_mapping, mapping
from mapl_flow.data.importers.traces.spans import SCORES, TRACE_SPAN, Span, error_of, nanoseconds, read_span
from mapl_flow.data.readers.skipped import Skipped

_OF_STEPS = ("gen_ai.tool.", "gen_ai.agent.name", "agent_name")


def holds(value: dict[str, Any]) -> bool:
    """Whether this is a trace with its observations, or one observation."""
    if isinstance(value.get("observations"), list):
        return bool(_traces(value))
    return {"id", "traceId", "type", "startTime"} <= value.keys()


def _traces(export: dict[str, Any]) -> list[Any]:
    if isinstance(export.get("traces"), list):
        return list(export["traces"])
    if isinstance(export.get("trace"), dict):
        return [{"scores": export.get("scores")} | export["trace"]]
    return [export] if {"id", "timestamp"} <= export.keys() else []


def spans(place: str, export: dict[str, Any]) -> Iterator[Span | Skipped]:
    if not isinstance(export.get("observations"), list):
        yield read_span(place, export, partial(_ids, None), _observation)
        return
    for trace in (traces := _traces(export)):
        yield read_span(place, trace, lambda raw: (raw["id"], TRACE_SPAN, None), _trace)
    for raw in export["observations"]:
        yield read_span(place, raw, partial(_ids, loose_mapping(traces[0]).get("id")), _observation)


def _ids(trace: Any, raw: Any) -> tuple[Any, Any, Any]:
    return raw.get("traceId") or trace, raw["id"], raw.get("parentObservationId") or TRACE_SPAN


def _trace(raw: Any) -> dict[str, Any]:
    return {
        "start": nanoseconds(raw.get("timestamp") or 0),
        "end": 0,
        "attributes": {
            "session.id": raw.get("sessionId"),
            SCORES: raw.get("scores"),
            **{f"langfuse.trace.{key}": raw.get(key) for key in ("name", "input", "output", "tags")},
        },
    }


def _observation(raw: Any) -> dict[str, Any]:
    metadata = loose_mapping(raw.get("metadata"))
    resource = loose_mapping(metadata.get("resourceAttributes"))
    # The attributes of the span that it was made from may hold what Langfuse did not take over.
    wanted = ("llm.", "gen_ai.") if raw.get("type") == "GENERATION" else _OF_STEPS
    sent = {
        key: value
        for key, value in loose_mapping(metadata.get("attributes")).items()
        if key.startswith(wanted)
    }
    usage = {
        "input": first(raw, "inputUsage", "promptTokens"),
        "output": first(raw, "outputUsage", "completionTokens"),
    }
    own = observations.attributes(
        raw.get("type"),
        raw.get("input"),
        raw.get("output"),
        metadata=metadata,
        model=first(raw, "model", "providedModelName"),
        parameters=raw.get("modelParameters"),
        usage=mapping(raw.get("usageDetails")) or raw.get("usage") or usage,
        cost=first(mapping(raw.get("costDetails")) or raw, "total", "totalCost", "calculatedTotalCost"),
    )
    return {
        "name": label(raw.get("name")) or "",
        "start": nanoseconds(raw["startTime"]),
        "end": nanoseconds(raw.get("endTime") or 0),
        "attributes": sent | own,
        "service": label(resource.get("service.name")),
        "error": error_of(raw.get("level"), raw.get("statusMessage"), {}, ()),
    }
