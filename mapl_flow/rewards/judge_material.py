"""A run's calls as text for a judge. It has no ids, so two runs that did the same read the same."""

from collections.abc import Iterator, Mapping
from typing import Any

from mapl_flow.core.answers import answers_in, tool_call_text
from mapl_flow.core.call_marks import EMBEDDING, LOOKUP
from mapl_flow.core.prefixes import shared_length
from mapl_flow.core.records import Call, Message, Run


def agent_calls(run: Run, agent: str) -> str:
    """What it was sent and what it answered. A prompt that carries on the last one shows what it adds."""
    parts: list[str] = []
    before: list[str] = []
    for number, call in enumerate(answers_in(run, agent), 1):
        sent = [f"{one.get('role')}: {_said(one)}" for one in call.messages]
        answer = _said({"content": call.output, "tool_calls": call.tool_calls})
        known = len(before) if shared_length(before, sent) == len(before) else 0
        heading = f"Call {number} was sent{' all of the above, and' * bool(known)}:"
        parts += [heading, *sent[known:], f"It answered: {answer}"]
        before = [*sent, f"assistant: {answer}"]
    return "\n\n".join(parts)


def tool_calls(run: Run) -> str:
    """In order, each with its agent and its result."""
    return "\n\n".join(_tool_uses(run)) or "No tool was called."


def _tool_uses(run: Run) -> Iterator[str]:
    ran = [call.tool_calls[0] for call in run.calls if call.kind == "tool"]
    recorded = {key for made in ran for key in (made.get("id"), tool_call_text(made)) if key}
    # A node may run a plain function for a tool call. Its result is then only in a later prompt.
    quoted = {one.get("tool_call_id"): one for call in run.calls for one in call.messages}
    for call in run.calls:
        if call.kind == "tool" and call.status != "abandoned" and call.settings.get(LOOKUP) != EMBEDDING:
            outcome = f"Result: {call.output}" if call.status == "ok" else f"Error: {call.error}"
            yield _use(call, call.tool_calls[0], outcome)
        elif call.kind == "model" and call.status == "ok":
            for made in (m for m in call.tool_calls if recorded.isdisjoint((m.get("id"), tool_call_text(m)))):
                result = made.get("id") and quoted.get(made["id"])
                yield _use(call, made, f"Result: {text_of(result)}" if result else "No result was recorded.")


def _use(call: Call, made: Mapping[str, Any], outcome: str) -> str:
    return f"{call.agent} called {tool_call_text(made)}\n{outcome}"


def _said(message: Message) -> str:
    made = (f"calls {tool_call_text(one)}" for one in message.get("tool_calls") or ())
    return "\n".join(filter(None, [text_of(message), *made]))


def text_of(turn: Message) -> str:
    content = turn.get("content") or ""
    if isinstance(content, str):
        return content
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    return "\n".join(text for text in texts if isinstance(text, str))
