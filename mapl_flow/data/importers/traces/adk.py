"""Google ADK's attributes, which hold Gemini's request and response whatever the model is."""

import re

from mapl_flow.data.importers.traces.attributes import label, mapping
from mapl_flow.data.importers.traces.payloads import request_of, response_of
from mapl_flow.data.importers.traces.readings import Exchange, Reading, merged
from mapl_flow.data.importers.traces.spans import Span

_PREFIX = "gcp.vertex.agent."
_AGENT_SPAN = re.compile(r"agent_run \[(.+)\]")


def reading(span: Span) -> Reading:
    values = span.attributes
    if found := _AGENT_SPAN.fullmatch(span.name):
        return Reading("agent", found[1])
    if f"{_PREFIX}tool_call_args" in values:
        # "{}" is also what it writes when it is told to log no content.
        logged = (values.get(f"{_PREFIX}{key}") for key in ("tool_call_args", "tool_response"))
        given, result = (None if value == "{}" else value for value in logged)
        return Reading("tool", input=given, output=result)
    is_call = span.name == "call_llm" and f"{_PREFIX}llm_request" in values
    return Reading("model" if is_call else None, thread=label(values.get(f"{_PREFIX}session_id")))


def exchange(span: Span) -> Exchange:
    request, response = (
        mapping(span.attributes.get(f"{_PREFIX}llm_{key}")) for key in ("request", "response")
    )
    answered = response.get("content") or response.get("finish_reason")
    return merged(Exchange, [response_of(response) if answered else Exchange(), request_of(request)])
