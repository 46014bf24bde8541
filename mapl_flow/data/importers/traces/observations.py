"""A span as its input, its output and a few details. Langfuse's SDK sends these attributes.

The spans of LangSmith and MLflow are of the same shape, and are given the same attributes.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from mapl_flow.data.importers.traces.attributes import (
    MALFORMED,
    amount,
    count,
    first,
    label,
    labels,
    loose_mapping,
    mapping,
    nested,
)
from mapl_flow.data.importers.traces.payloads import request_of, response_of, settings_of
from mapl_flow.data.importers.traces.readings import Exchange, Kind, Reading
from mapl_flow.data.importers.traces.spans import Span
from mapl_flow.data.importers.traces.tool_calls import tools_of

_KINDS: dict[str, Kind] = {"generation": "model", "tool": "tool", "agent": "agent"}
_OWN = "langfuse.observation."


def attributes(
    kind: Any, given: Any, result: Any, *, metadata: Any, model: Any, parameters: Any, usage: Any, cost: Any
) -> dict[str, Any]:
    fields = {"type": kind, "input": given, "output": result, "metadata": metadata, "model.name": model}
    fields |= {"model.parameters": parameters, "usage_details": usage, "cost_details": {"total": cost}}
    return {f"{_OWN}{key}": value for key, value in fields.items()}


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


def details(span: Span) -> Exchange:
    values = span.attributes
    usage = mapping(values.get(f"{_OWN}usage_details"))
    return Exchange(
        settings=settings_of(mapping(values.get(f"{_OWN}model.parameters"))),
        model=label(values.get(f"{_OWN}model.name")),
        input_tokens=_tokens(usage, "input", "prompt_tokens"),
        output_tokens=_tokens(usage, "output", "completion_tokens"),
        cost=amount(mapping(values.get(f"{_OWN}cost_details")).get("total")),
    )


def response(span: Span) -> Exchange:
    # The output of a call that failed is the text of its error.
    return response_of(None if span.error else _unquoted(span.attributes.get(f"{_OWN}output")))


def request(span: Span) -> Exchange:
    """Some clients log a request's messages as the input, and the rest of it as parameters or metadata."""
    values = span.attributes
    metadata = loose_mapping(nested(values, f"{_OWN}metadata"))
    # LangChain's metadata has whatever the app put in its config.
    rest = ({} if "ls_provider" in metadata else metadata) | mapping(values.get(f"{_OWN}model.parameters"))
    # A response of the Responses API repeats these.
    if (reply := loose_mapping(values.get(f"{_OWN}output"))).get("object") == "response":
        rest = {key: reply.get(key) for key in ("instructions", "tools", "previous_response_id")} | rest
    found = request_of(_unquoted(values.get(f"{_OWN}input")), rest)
    with suppress(*MALFORMED):
        return replace(found, tools=found.tools or tools_of(rest.get("tools") or rest.get("functions")))
    return found


def _tokens(usage: dict[str, Any], side: str, openai_key: str) -> int | None:
    """Langfuse may take cached and reasoning tokens out of `input` and `output`. `total` shows it."""
    if usage.get(side) is None or (usage.get("input") or 0) + (usage.get("output") or 0) == usage.get(
        "total"
    ):
        return count(first(usage, side, openai_key, f"{side}_tokens"))
    return count(sum(count(n) or 0 for key, n in usage.items() if key.partition("_")[0] == side))
