"""One reading of a span, which may follow several conventions at once."""

import re
from collections.abc import Sequence
from dataclasses import replace

from mapl_flow.data.importers.traces import adk, genai, observations, openinference
from mapl_flow.data.importers.traces.attributes import (
    MALFORMED,
    REDACTED,
    UNKNOWN_FORM,
    UnreadableError,
    call_label,
    first,
    label,
    loose_mapping,
)
from mapl_flow.data.importers.traces.messages import text_in, unwrapped
from mapl_flow.data.importers.traces.readings import Exchange, Reading, merged
from mapl_flow.data.importers.traces.spans import Span
from mapl_flow.runtime.scopes import AGENT_KEY

_CONVENTIONS = (observations, openinference, adk, genai)
_EXCHANGES = (
    *(observations.details, observations.response, observations.request),
    *(openinference.exchange, genai.exchange, adk.exchange),
)
# What frameworks call an agent, a workflow or a service that the user did not name.
_UNNAMED = (
    *("", "openai agent", "agent workflow", "invoke_agent", "langgraph", "runnablesequence"),
    *("unknown_service", "unknown", "default", "openai-generation", "<lambda>"),
)
# Others make up a name, which is new in every run.
_RANDOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def meaningful(name: str | None) -> str | None:
    text = (name or "").lower()
    return None if text.partition(":")[0].strip() in _UNNAMED or _RANDOM.search(text) else name


def reading_of(span: Span) -> Reading:
    reading = merged(Reading, (convention.reading(span) for convention in _CONVENTIONS))
    metadata = reading.metadata
    agent = label(first(metadata, AGENT_KEY, "lc_agent_name")) or reading.agent
    if reading.kind == "agent" and "langgraph_node" in metadata:
        # LangChain's instruments take any runnable with "agent" in its name for one.
        reading = replace(reading, kind=None)
    elif reading.kind == "agent":
        agent = agent or span.name.removesuffix(".run")
    result = unwrapped(loose_mapping(reading.output)) if reading.kind in (None, "tool") else {}
    if result.get("tool_call_id") and "content" in result and (reading.kind or result.get("type") == "tool"):
        # LangChain's message for a tool's result, which is all that marks a tool in older exports.
        reading = replace(
            reading,
            kind="tool",
            output=result["content"],
            tool=reading.tool or label(result.get("name")),
            tool_call_id=call_label(result["tool_call_id"]),
        )
    elif reading.kind == "tool" and result.keys() == {"id", "name", "response"}:
        # Gemini's, of which the model is shown the response.
        reading = replace(reading, output=result["response"])
    if reading.tool in ("(merged tools)", "(merged)"):
        # ADK sums up parallel tool calls in one more span.
        reading = Reading()
    thread = reading.thread or label(first(metadata, "thread_id", "session_id", "conversation_id"))
    return replace(reading, agent=meaningful(agent), thread=thread)


def exchange_of(spans: Sequence[Span]) -> tuple[Exchange, str | None]:
    """The exchange that the spans of one call describe, and what is wrong with any account of it."""
    accounts, faults = [], []
    for span in spans:
        found = []
        for read in _EXCHANGES:
            try:
                found.append(_captured(read(span)))
            except MALFORMED as error:
                faults.append(str(error) if isinstance(error, UnreadableError) else UNKNOWN_FORM)
        accounts.append(merged(Exchange, found))
    whole = [one for one in accounts if one.messages and one.answer and not one.is_transcript]
    if whole and any(one.is_transcript for one in accounts):
        accounts = [
            replace(one, messages=(), answer=None, is_transcript=None) if one.is_transcript else one
            for one in accounts
        ]
    return merged(Exchange, accounts), next(iter(faults), None)


def _captured(exchange: Exchange) -> Exchange:
    """With content capture off, instruments still log roles, or a mark in place of each text."""
    messages, answer = exchange.messages, exchange.answer
    if not any(m["content"] for m in messages) or any(REDACTED in text_in(m) for m in messages):
        messages = ()
    if answer and (REDACTED in text_in(answer) or (exchange.messages and not messages)):
        answer = None
    return replace(exchange, messages=messages, answer=answer)
