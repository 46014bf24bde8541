"""The OpenInference convention, as a span's attributes and as a log event."""

from dataclasses import replace
from typing import Any

from mapl_flow.data.importers.traces.attributes import (
    CUT_OFF,
    MALFORMED,
    UnreadableError,
    amount,
    call_label,
    count,
    first,
    has_gaps,
    label,
    labels,
    loose_mapping,
    mapping,
    nested,
    sequence,
)
from mapl_flow.data.importers.traces.payloads import answer_of, request_of, response_of, settings_of
from mapl_flow.data.importers.traces.readings import Exchange, Kind, Reading, merged
from mapl_flow.data.importers.traces.spans import Span
from mapl_flow.data.importers.traces.tool_calls import tools_of

_KINDS: dict[str, Kind] = {"LLM": "model", "TOOL": "tool", "AGENT": "agent"}
_HANDOFF = "handoff to "


def reading(span: Span) -> Reading:
    values = span.attributes
    kind = _KINDS.get((label(values.get("openinference.span.kind")) or "").upper())
    given, result = _ends(span)
    if "openinference.span.kind" not in values and isinstance(result, str) and '"generations"' in result[:20]:
        kind = "model"
    agent = label(
        first(values, "agent.name", "graph.node.id") if kind == "agent" else values.get("agent.name")
    )
    if kind == "tool" and span.name.startswith(_HANDOFF) and "tool.name" not in values:
        return Reading(kind, label(given), target=span.name.removeprefix(_HANDOFF))
    return Reading(
        kind,
        agent,
        _named_arguments(given, values.get("tool.parameters")) if kind == "tool" else given,
        result,
        metadata=loose_mapping(nested(values, "metadata")),
        tool=label(values.get("tool.name")),
        tool_call_id=call_label(first(values, "tool.id", "tool_call.id")),
        thread=label(values.get("session.id")),
        tags=labels(values.get("tag.tags")),
    )


def _ends(span: Span) -> tuple[Any, Any]:
    """A log event carries a span's input and output as the content of messages."""
    for event in span.events:
        body = loose_mapping(event.attributes.get("body"))
        if "openinference" in event.name and {"input", "output"} & body.keys():
            given, result = (sequence(mapping(body.get(end)).get("messages")) for end in ("input", "output"))
            return given[0]["content"] if len(given) == 1 else given, result[-1][
                "content"
            ] if result else None
    return nested(span.attributes, "input.value"), nested(span.attributes, "output.value")


def _named_arguments(given: Any, parameters: Any) -> Any:
    """smolagents logs the arguments of a tool's `__call__`."""
    call = loose_mapping(given)
    if "sanitize_inputs_outputs" not in call:
        return given
    return dict(zip(mapping(parameters), sequence(call.get("args")), strict=False)) | mapping(
        call.get("kwargs")
    )


def exchange(span: Span) -> Exchange:
    values = span.attributes
    if has_gaps(values, "llm.input_messages") or has_gaps(values, "llm.output_messages"):
        raise UnreadableError(CUT_OFF)
    parameters = mapping(values.get("llm.invocation_parameters"))
    schemas = [tool["tool"]["json_schema"] for tool in sequence(nested(values, "llm.tools"))]
    flattened = replace(
        answer_of(sequence(nested(values, "llm.output_messages")), parameters.get("n")),
        messages=request_of(
            sequence(nested(values, "llm.input_messages") or values.get("llm.prompts"))
        ).messages,
        tools=tools_of(schemas or parameters.get("tools")),
        settings=settings_of(parameters),
        model=label(values.get("llm.model_name")),
        input_tokens=count(values.get("llm.token_count.prompt")),
        output_tokens=count(values.get("llm.token_count.completion")),
        cost=amount(values.get("llm.cost.total")),
    )
    found = [Exchange(finish_reason=label(values.get("llm.finish_reason"))), flattened]
    needed = (not flattened.messages, not flattened.answer)
    for read, value, is_needed in zip((request_of, response_of), _ends(span), needed, strict=True):
        try:
            found.append(read(value))
        except MALFORMED:
            # The raw payloads may be of any shape, and otherwise add only details.
            if is_needed:
                raise
    return merged(Exchange, found)
