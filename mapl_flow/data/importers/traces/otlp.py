"""OTLP's JSON form, as the collector, Tempo and a converted protobuf request write it."""

from collections.abc import Iterator
from typing import Any

from mapl_flow.data.importers.traces import span_lists
from mapl_flow.data.importers.traces.attributes import (
    MALFORMED,
    attributes_of,
    first,
    label,
    mapping,
    sequence,
)
from mapl_flow.data.importers.traces.spans import MALFORMED_SPAN, Span, read_span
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
        yield read_span(
            place, raw, span_lists.ids, lambda one: span_lists.content(one) | {"service": service}
        )
