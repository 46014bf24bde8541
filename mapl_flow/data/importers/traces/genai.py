"""OpenTelemetry's GenAI convention, in its present form and the two before it."""

import re
from typing import Any

from mapl_flow.data.importers.traces.attributes import (
    CUT_OFF,
    UnreadableError,
    amount,
    call_label,
    count,
    decoded,
    first,
    has_gaps,
    label,
    loose_mapping,
    mapping,
    nested,
    sequence,
)
from mapl_flow.data.importers.traces.messages import messages_of
from mapl_flow.data.importers.traces.payloads import answer_of, request_of, response_of, settings_of
from mapl_flow.data.importers.traces.readings import Exchange, Kind, Reading, merged
from mapl_flow.data.importers.traces.spans import Event, Span
from mapl_flow.data.importers.traces.tool_calls import tools_of

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("chat", "generate_content", "text_completion", "completion"), "model"),
    **dict.fromkeys(("execute_tool", "agent_handoff", "tool"), "tool"),
    **dict.fromkeys(("invoke_agent", "agent"), "agent"),
}
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
_DETAIL_EVENTS = (
    "gen_ai.client.inference.operation.details",
    "gen_ai.content.prompt",
    "gen_ai.content.completion",
)
_SETTINGS = ("gen_ai.request.", "llm.request.")
_CONTENT = ("gen_ai.input.messages", "gen_ai.prompt", "gen_ai.prompt.0.role", "gen_ai.prompt.0.content")


def reading(span: Span) -> Reading:
    values = _attributes(span)
    operation = label(first(values, "gen_ai.operation.name", "llm.request.type", "traceloop.span.kind"))
    # Langfuse keeps a span's name, and not always its operation.
    operation = operation or ("invoke_agent" if span.name.startswith("invoke_agent ") else None)
    kind = _KINDS.get(operation or "")
    if not operation and (first(values, *_CONTENT) or _is_bare_call(span)):
        kind = "model"
    elif not operation and "gen_ai.tool.name" in values:
        kind = "tool"
    own_name = label(values.get("traceloop.entity.name")) or span.name.removeprefix(f"{operation} ")
    agent = label(first(values, "gen_ai.handoff.from_agent", "gen_ai.agent.name", "agent_name"))
    given = first(values, "gen_ai.tool.call.arguments", "gen_ai.input.messages", "traceloop.entity.input")
    result = first(values, "gen_ai.tool.call.result", "gen_ai.output.messages", "traceloop.entity.output")
    if kind in ("tool", "agent") and given is None and result is None:
        inputs, outputs = _events(span)
        given = inputs[-1].get("content") if inputs and kind == "tool" else inputs or None
        result = outputs[-1].get("content") if outputs else None
    return Reading(
        kind,
        agent or (own_name if kind == "agent" else None),
        given,
        result,
        metadata=loose_mapping(nested(values, "traceloop.association.properties")),
        tool=label(values.get("gen_ai.tool.name")) or (own_name if kind == "tool" else None),
        tool_call_id=call_label(values.get("gen_ai.tool.call.id")),
        target=label(values.get("gen_ai.handoff.to_agent")),
        workflow=label(first(values, "gen_ai.workflow.name", "traceloop.workflow.name")),
        thread=label(values.get("gen_ai.conversation.id")),
    )


def _is_bare_call(span: Span) -> bool:
    """The first versions of the convention named no operation."""
    if "openinference.span.kind" in span.attributes or "embed" in span.name.lower():
        return False
    return "gen_ai.request.model" in span.attributes or any(e.name == "gen_ai.choice" for e in span.events)


def exchange(span: Span) -> Exchange:
    values = _attributes(span)
    if has_gaps(values, "gen_ai.prompt"):
        raise UnreadableError(CUT_OFF)
    inputs, outputs = _events(span)
    listed = sequence(values.get("gen_ai.input.messages")) or inputs or nested(values, "gen_ai.prompt")
    # A stored prompt's name and version are under the same prefix.
    messages = () if isinstance(listed, dict) else request_of(listed).messages
    system = decoded(values.get("gen_ai.system_instructions"))
    if system and messages and messages[0]["role"] not in ("system", "developer"):
        messages = (*messages_of([{"content": system}], "system"), *messages)

    given = sequence(values.get("gen_ai.output.messages")) or outputs or nested(values, "gen_ai.completion")
    settings = {key.rpartition(".")[2]: value for key, value in values.items() if key.startswith(_SETTINGS)}
    choices = values.get("gen_ai.request.choice.count")
    reasons = decoded(first(values, "gen_ai.response.finish_reasons", "gen_ai.response.finish_reason"))
    details = Exchange(
        messages,
        finish_reason=label(next(iter(reasons), None) if isinstance(reasons, list) else reasons),
        tools=tools(span),
        settings=settings_of(settings),
        model=label(first(values, "gen_ai.response.model", "gen_ai.request.model")),
        input_tokens=count(first(values, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")),
        output_tokens=count(first(values, "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")),
        cost=amount(first(values, "gen_ai.usage.cost", "gen_ai.cost.total_cost", "operation.cost")),
    )
    return merged(
        Exchange, [answer_of(given, choices) if isinstance(given, list) else response_of(given), details]
    )


def tools(span: Span) -> tuple[dict[str, Any], ...]:
    values = _attributes(span)
    return tools_of(values.get("gen_ai.tool.definitions") or nested(values, "llm.request.functions"))


def _attributes(span: Span) -> dict[str, Any]:
    values = dict(span.attributes)
    for event in span.events:
        if event.name in _DETAIL_EVENTS:
            values |= {key: value for key, value in _fields(event).items() if value is not None}
    return values


def _events(span: Span) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The prompt and the choices, from the form that had one event for each message."""
    inputs, outputs = [], []
    for event in span.events:
        if found := _MESSAGE_EVENT.fullmatch(event.name):
            inputs.append(_message({"role": found[1], **_fields(event)}))
        elif event.name == "gen_ai.choice":
            fields = _fields(event)
            message = loose_mapping(fields.get("message"))
            if not {"role", "content", "tool_calls"} & message.keys():
                message = {"content": fields.get("message", fields.get("content"))}
            outputs.append(_message(fields | message))
    return inputs, outputs


def _fields(event: Event) -> dict[str, Any]:
    return {**event.attributes, **mapping(first(event.attributes, "gen_ai.event.content", "body"))}


def _message(fields: dict[str, Any]) -> dict[str, Any]:
    """An event's attribute cannot hold a list of parts, so they are there as JSON."""
    content = fields.get("content")
    is_parts = isinstance(content, str) and content.startswith(
        ('[{"text"', '[{"tool', '[{"type"', '[{"reason')
    )
    return {**fields, "content": sequence(content) if is_parts else content}
