"""TRL's conversational rows for SFT, KTO and DPO, each with a prompt apart from what is to be learned."""

import json
from typing import Any

from mapl_flow.core.answers import as_message
from mapl_flow.core.messages import for_training
from mapl_flow.core.records import Call, Message, Run
from mapl_flow.data.feedback.pairs import AnswerPair
from mapl_flow.data.feedback.selection import Rated
from mapl_flow.runtime.replies import json_object

# Each column's type, by the name that row_writers.py knows it by.
_SHARED = {"tools": "string", "chat_template_kwargs": "json", "agent": "string", "run": "string"}
SFT = {"prompt": "messages", "completion": "messages", **_SHARED}
KTO = {"prompt": "messages", "completion": "messages", "label": "bool", **_SHARED}
DPO = {"prompt": "messages", "chosen": "messages", "rejected": "messages", **_SHARED}


def sft_row(rated: Rated) -> dict[str, Any]:
    return _row(rated.run, rated.call, completion=_answer(rated.call))


def kto_row(rated: Rated) -> dict[str, Any]:
    return _row(rated.run, rated.call, completion=_answer(rated.call), label=rated.good)


def dpo_row(pair: AnswerPair) -> dict[str, Any]:
    return _row(pair.run, pair.chosen, chosen=_answer(pair.chosen), rejected=_answer(pair.rejected))


def _row(run: Run, call: Call, **answers: Any) -> dict[str, Any]:
    return {
        "prompt": list(map(_for_templates, for_training(call.messages))),
        **answers,
        # As text, which TRL reads. A table would fill in each schema's missing keys with nulls.
        "tools": json.dumps(call.tools, ensure_ascii=False),
        "chat_template_kwargs": call.settings.get("chat_template_kwargs", {}),
        "agent": call.agent,
        "run": run.id,
    }


def _answer(call: Call) -> list[Message]:
    return list(map(_for_templates, for_training([as_message(call)])))


def _for_templates(message: Message) -> Message:
    """Chat templates expect content to be text, and encode a tool call's arguments themselves."""
    content = message.get("content") or ""
    if isinstance(content, list) and all(part.get("type") == "text" for part in content):
        content = "".join(part["text"] for part in content)
    ready = {**message, "content": content}
    if calls := message.get("tool_calls"):
        ready["tool_calls"] = [{**call, "function": _with_object(call["function"])} for call in calls]
    return ready


def _with_object(function: dict[str, Any]) -> dict[str, Any]:
    parsed = json_object(text) if isinstance(text := function.get("arguments"), str) else None
    return function if parsed is None else {**function, "arguments": parsed}
