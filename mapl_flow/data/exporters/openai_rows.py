"""OpenAI's fine-tuning files: supervised chats, and preference pairs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from mapl_flow.core.answers import as_message
from mapl_flow.core.messages import for_training
from mapl_flow.core.records import Call, Message
from mapl_flow.data.feedback.pairs import AnswerPair
from mapl_flow.data.feedback.selection import Rated

# A file with any other key is refused.
_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")


def chat_row(rated: Rated) -> dict[str, Any]:
    """Earlier answers get no weight: each has a row of its own if it is good."""
    *earlier, answer = _messages([*rated.call.messages, as_message(rated.call)])
    unweighted = [
        {**message, "weight": 0} if message["role"] == "assistant" else message for message in earlier
    ]
    return {"messages": [*unweighted, answer], **_tools(rated.call)}


def preference_row(pair: AnswerPair) -> dict[str, Any]:
    return {
        "input": {"messages": _messages(pair.chosen.messages), **_tools(pair.chosen)},
        "preferred_output": _messages([as_message(pair.chosen)]),
        "non_preferred_output": _messages([as_message(pair.rejected)]),
    }


def pairs_up(messages: Sequence[Message]) -> bool:
    """Whether each tool call has its result, and each result its call, as OpenAI demands of a prompt."""
    asked = [made.get("id") for message in messages for made in message.get("tool_calls") or ()]
    return Counter(asked) == Counter(one.get("tool_call_id") for one in messages if one["role"] == "tool")


def _tools(call: Call) -> dict[str, Any]:
    return {"tools": call.tools} if call.tools else {}


def _messages(messages: Sequence[Message]) -> list[Message]:
    kept = []
    for message in for_training(messages):
        own = {key: message[key] for key in _KEYS if message.get(key)}
        kept.append(own if "tool_calls" in own else {**own, "content": own.get("content", "")})
    return kept
