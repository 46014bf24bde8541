"""Spans as plain objects: OTLP's, and those that the Python SDK's `to_json` and console exporter write."""

from collections.abc import Iterator
from typing import Any

from mapl_flow.data.importers.traces.attributes import (
    attributes_of,
    first,
    label,
    loose_mapping,
    mapping,
    sequence,
)
from mapl_flow.data.importers.traces.spans import Event, Span, error_of, nanoseconds, read_span
from mapl_flow.data.readers.skipped import Skipped

_START = ("start_time", "startTime", "start_time_unix_nano", "startTimeUnixNano")
_END = ("end_time", "endTime", "end_time_unix_nano", "endTimeUnixNano")


def holds(value: dict[str, Any]) -> bool:
    """A logged chat may have ids of a trace and a span too, but it has its messages at the top."""
    trace, own, _ = ids(value)
    timed = any(key in value for key in (*_START, "attributes"))
    return bool(trace and own) and timed and not {"messages", "conversations"} & value.keys()


def spans(place: str, raw: dict[str, Any]) -> Iterator[Span | Skipped]:
    yield read_span(place, raw, ids, content)


def ids(raw: Any) -> tuple[Any, Any, Any]:
    held = raw | raw["context"] if isinstance(raw.get("context"), dict) else raw
    parent = first(raw, "parent_span_id", "parentSpanId", "parent_id", "parentId")
    return first(held, "trace_id", "traceId"), first(held, "span_id", "spanId"), parent


def content(raw: Any) -> dict[str, Any]:
    attributes = attributes_of(raw.get("attributes"))
    if raw.get("span_kind") in ("LLM", "TOOL", "AGENT"):
        # Phoenix takes it out of the attributes.
        attributes = {"openinference.span.kind": raw["span_kind"], **attributes}
    events = tuple(map(_event, sequence(first(raw, "span_events", "events"))))
    resource = mapping(raw.get("resource"))
    resource = attributes_of(resource.get("attributes", resource))
    status = loose_mapping(raw.get("status")) or raw
    code = first(status, "code", "status_code", "status")
    return {
        "name": label(raw.get("name")) or "",
        "start": nanoseconds(first(raw, *_START)),
        "end": nanoseconds(first(raw, *_END) or 0),
        "attributes": attributes,
        "events": events,
        "service": label(resource.get("service.name") or attributes.get("aws.local.service")),
        "error": error_of(
            code, first(status, "message", "description", "status_message"), attributes, events
        ),
    }


def _event(raw: Any) -> Event:
    body = {"body": raw["body"]} if raw.get("body") else {}
    return Event(label(first(raw, "event_name", "name")) or "", attributes_of(raw.get("attributes")) | body)
