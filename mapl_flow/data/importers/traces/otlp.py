"""OTLP's JSON form, as the collector, Tempo and a converted protobuf request write it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mapl_flow.data.importers.traces.attributes import MALFORMED, first, label, mapping, sequence
from mapl_flow.data.importers.traces.spans import (
    MALFORMED_SPAN,
    Event,
    Span,
    error_of,
    nanoseconds,
    read_span,
)
from mapl_flow.data.readers.skipped import Skipped

LISTS = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")


def holds(value: dict[str, Any]) -> bool:
    """Whether this is the spans of one resource."""
    return any(key in value for key in _SCOPES)


def spans(place: str, batch: dict[str, Any]) -> Iterator[Span | Skipped]:
    try:
        service = label(attributes_of(mapping(batch.get("resource")).get("attributes")).get("service.name"))
        found = [raw for scope in sequence(first(batch, *_SCOPES)) for raw in sequence(scope.get("spans"))]
    except MALFORMED:
        yield Skipped(place, MALFORMED_SPAN)
        return
    for raw in found:
        yield read_span(place, raw, _ids, partial(_content, service))


def attributes_of(pairs: Any) -> dict[str, Any]:
    if isinstance(pairs, dict):
        return pairs
    return {str(pair["key"]): _value(pair.get("value")) for pair in sequence(pairs)}


def _value(typed: Any) -> Any:
    if not isinstance(typed, dict) or not typed:
        return typed if typed != {} else None
    ((kind, value),) = typed.items()
    match kind.replace("_", "").lower():
        case "intvalue":
            return int(value)
        case "doublevalue":
            return float(value)
        case "arrayvalue":
            return [_value(item) for item in sequence(value.get("values"))]
        case "kvlistvalue":
            return attributes_of(value.get("values"))
        case "stringvalue" | "boolvalue" | "bytesvalue":
            return value
    raise ValueError("The type of an attribute is unknown.")


def _ids(raw: Any) -> tuple[Any, Any, Any]:
    return (
        first(raw, "traceId", "trace_id"),
        first(raw, "spanId", "span_id"),
        first(raw, "parentSpanId", "parent_span_id"),
    )


def _content(service: str | None, raw: Any) -> dict[str, Any]:
    attributes, status = attributes_of(raw.get("attributes")), mapping(raw.get("status"))
    events = tuple(
        Event(label(event.get("name")) or "", attributes_of(event.get("attributes")))
        for event in sequence(raw.get("events"))
    )
    return {
        "name": label(raw.get("name")) or "",
        "start": nanoseconds(first(raw, "startTimeUnixNano", "start_time_unix_nano")),
        "end": nanoseconds(first(raw, "endTimeUnixNano", "end_time_unix_nano") or 0),
        "attributes": attributes,
        "events": events,
        "service": service,
        "error": error_of(status.get("code"), status.get("message"), attributes, events),
    }
