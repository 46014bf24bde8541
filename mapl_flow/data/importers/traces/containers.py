"""Which container a JSON value is, and the spans within it."""

from collections.abc import Iterator
from typing import Any

from mapl_flow.data.importers.traces import (
    jaeger,
    langfuse,
    langsmith,
    mlflow,
    otlp,
    phoenix,
    scores,
    span_lists,
)
from mapl_flow.data.importers.traces.spans import MALFORMED_SPAN, Span
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped

# An item of one of these lists can be read without the keys around the list.
SPAN_LISTS = (*otlp.LISTS, "data", "spans", "runs")
# Tempo's and Jaeger's newer APIs put an OTLP document under one of these.
_ENVELOPES = ("trace", "result")

_CONTAINERS = (
    ("OTLP", otlp.holds, otlp.spans),
    ("Jaeger", jaeger.holds, jaeger.spans),
    ("Langfuse", langfuse.holds, langfuse.spans),
    ("LangSmith", langsmith.holds, langsmith.spans),
    ("MLflow", mlflow.holds, mlflow.spans),
    ("Phoenix", phoenix.holds, phoenix.spans),
    ("span list", span_lists.holds, span_lists.spans),
)


def recognise(value: Any) -> str | None:
    """The name of the trace format of a document, an item or a line, judged by each list's first item."""
    while True:
        if isinstance(value, dict):
            if name := next(
                (name for name, holds, _ in _CONTAINERS if holds(value)), scores.recognise(value)
            ):
                return name
            if any(isinstance(value.get(key), list) for key in otlp.LISTS[:2]):
                return "OTLP"
        if not (items := _items(value)):
            return None
        value = items[0]


def spans_of(row: Row) -> Iterator[Span | Skipped]:
    return (one for one in contents_of(row) if not isinstance(one, Row))


def contents_of(row: Row) -> Iterator[Span | Row | Skipped]:
    """Its spans, and a row for each score that stands alone."""
    waiting = [row.value]
    while waiting:
        value = waiting.pop()
        readers = (read for _, holds, read in _CONTAINERS if isinstance(value, dict) and holds(value))
        if read := next(readers, None):
            yield from read(row.place, value)
        elif scores.recognise(value):
            yield Row(row.place, value)
        elif (items := _items(value)) is not None:
            waiting += reversed(items)
        else:
            yield Skipped(row.place, "not a span or a trace" if value is row.value else MALFORMED_SPAN)


def _items(value: Any) -> list[Any] | None:
    """What a list, or a wrapper around one, holds."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if {"messages", "conversations"} & value.keys():
        return None
    lists = (value[key] for key in SPAN_LISTS if isinstance(value.get(key), list))
    envelopes = ([value[key]] for key in _ENVELOPES if isinstance(value.get(key), dict))
    return next(lists, next(envelopes, None))
