"""Langfuse's attributes, on an exported observation or on a span that its SDK sent."""

from typing import Any

from mapl_flow.data.importers.traces.attributes import (
    count,
    first,
    label,
    labels,
    loose_mapping,
    mapping,
    nested,
    number,
)
from mapl_flow.data.importers.traces.payloads import request_of, response_of, settings_of
from mapl_flow.data.importers.traces.readings import Exchange, Kind, Reading, merged
from mapl_flow.data.importers.traces.spans import Span

_KINDS: dict[str, Kind] = {"generation": "model", "tool": "tool", "agent": "agent"}
_OWN = "langfuse.observation."


def reading(span: Span) -> Reading:
    values = span.attributes
    return Reading(
        _KINDS.get((label(values.get(f"{_OWN}type")) or "").lower()),
        input=_unquoted(first(values, f"{_OWN}input", "langfuse.trace.input")),
        output=_unquoted(first(values, f"{_OWN}output", "langfuse.trace.output")),
        metadata=loose_mapping(nested(values, f"{_OWN}metadata")),
        workflow=label(values.get("langfuse.trace.name")),
        thread=label(values.get("langfuse.session.id")),
        tags=labels(values.get("langfuse.trace.tags")),
    )


def _unquoted(value: Any) -> Any:
    """An export encodes a trace's text as JSON, once or twice."""
    while isinstance(value, str) and value.startswith('"'):
        if (inner := loose_mapping(f'{{"text": {value}}}').get("text")) is None:
            break
        value = inner
    return value


def exchange(span: Span) -> Exchange:
    values = span.attributes
    usage = mapping(values.get(f"{_OWN}usage_details"))
    details = Exchange(
        settings=settings_of(mapping(values.get(f"{_OWN}model.parameters"))),
        model=label(values.get(f"{_OWN}model.name")),
        input_tokens=_tokens(usage, "input", "prompt_tokens"),
        output_tokens=_tokens(usage, "output", "completion_tokens"),
        cost=number(mapping(values.get(f"{_OWN}cost_details")).get("total")),
    )
    given, result = (_unquoted(values.get(f"{_OWN}{end}")) for end in ("input", "output"))
    # The output of a call that failed is the text of its error.
    return merged(Exchange, [details, response_of(None if span.error else result), request_of(given)])


def _tokens(usage: dict[str, Any], side: str, openai_key: str) -> int | None:
    """Langfuse may take cached and reasoning tokens out of `input` and `output`. `total` shows it."""
    if usage.get(side) is None or (usage.get("input") or 0) + (usage.get("output") or 0) == usage.get(
        "total"
    ):
        return count(first(usage, side, openai_key, f"{side}_tokens"))
    return count(sum(count(n) or 0 for key, n in usage.items() if key.partition("_")[0] == side))
