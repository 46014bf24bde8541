"""Jaeger's JSON export. Its times are microseconds."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mapl_flow.data.importers.traces.attributes import first, label, mapping, sequence
from mapl_flow.data.importers.traces.spans import Event, Span, error_of, nanoseconds, read_span
from mapl_flow.data.readers.skipped import Skipped


def holds(value: dict[str, Any]) -> bool:
    """Whether this is a trace, or one of its spans."""
    return "traceID" in value and ("spanID" in value or isinstance(value.get("spans"), list))


def spans(place: str, trace: dict[str, Any]) -> Iterator[Span | Skipped]:
    for raw in [trace] if "spanID" in trace else trace["spans"]:
        yield read_span(place, raw, _ids, partial(_content, trace.get("processes")))


def _ids(raw: Any) -> tuple[Any, Any, Any]:
    references = [one for one in sequence(raw.get("references")) if one["traceID"] == raw["traceID"]]
    references.sort(key=lambda one: one.get("refType") != "CHILD_OF")
    return raw["traceID"], raw["spanID"], references[0]["spanID"] if references else raw.get("parentSpanID")


def _content(processes: Any, raw: Any) -> dict[str, Any]:
    tags = _tags(raw.get("tags"))
    logs = [_tags(log.get("fields")) for log in sequence(raw.get("logs"))]
    events = tuple(Event(label(log.pop("event", None)) or "", log) for log in logs)
    process = mapping(raw.get("process") or mapping(processes).get(raw.get("processID")))
    code = "ERROR" if tags.get("error") in (True, "true") else tags.get("otel.status_code")
    return {
        "name": label(raw.get("operationName")) or "",
        "start": nanoseconds(int(raw["startTime"]) * 1000),
        "end": nanoseconds((int(raw["startTime"]) + int(raw.get("duration") or 0)) * 1000),
        "attributes": tags,
        "events": events,
        "service": label(process.get("serviceName")),
        "error": error_of(code, first(tags, "otel.status_description"), tags, events),
    }


def _tags(pairs: Any) -> dict[str, Any]:
    return {str(pair["key"]): pair.get("value") for pair in sequence(pairs)}
