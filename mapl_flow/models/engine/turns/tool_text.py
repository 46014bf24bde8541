"""Tools as plain text, for a chat template that would drop them in silence."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mapl_flow.core.records import Message

_HOW = 'To call one, write: <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Calls go in the assistant's text, and results in a user's turn."""
    written: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        calls = [as_json(call["function"]) for call in message.get("tool_calls", ())]
        text = "\n".join(filter(None, [message["content"], *(f"<tool_call>{c}</tool_call>" for c in calls)]))
        if message["role"] != "tool":
            written.append({**{k: v for k, v in message.items() if k != "tool_calls"}, "content": text})
            continue
        # Some templates insist that the user and the assistant take turns.
        earlier = written.pop()["content"] + "\n" if previous.get("role") == "tool" else ""
        written.append({"role": "user", "content": f"{earlier}<tool_response>{text}</tool_response>"})
    return written


def with_tools_listed(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], *, say_how: bool
) -> list[Message]:
    """The schemas go in the first message."""
    first, *rest = messages
    listed = "\n".join(
        ["Tools:", *(as_json(tool.get("function", tool)) for tool in tools), *[_HOW] * say_how]
    )
    parts = [first["content"], listed] if first["role"] == "system" else [listed, first["content"]]
    return [{**first, "content": "\n\n".join(parts)}, *rest]


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
