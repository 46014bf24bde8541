"""Tools as plain text, for a chat template that would drop them in silence."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mapl_flow.core.records import Message

_HOW = 'To call one, write: <tool_call>{"name": ..., "arguments": {...}}</tool_call>'


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Schemas go in the first message, calls in the assistant's text, and results in a user's turn."""
    written: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
        text = "\n".join(filter(None, [message["content"], *(f"<tool_call>{c}</tool_call>" for c in calls)]))
        if message["role"] != "tool":
            written.append({**message, "content": text})
            continue
        # Some templates insist that the user and the assistant take turns.
        earlier = written.pop()["content"] + "\n" if previous.get("role") == "tool" else ""
        written.append({"role": "user", "content": f"{earlier}<tool_response>{text}</tool_response>"})
    if tools and written:
        listed = "\n".join(["Tools:", *(_json(tool.get("function", tool)) for tool in tools), _HOW])
        own = written[0]["content"]
        written[0]["content"] = (
            f"{own}\n\n{listed}" if written[0]["role"] == "system" else f"{listed}\n\n{own}"
        )
    return written


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
