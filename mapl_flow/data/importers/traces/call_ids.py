"""Tying each tool result in a prompt to its call by id, as OpenAI's form requires."""

from collections.abc import Mapping, Sequence
from itertools import count, islice, takewhile
from typing import Any

from mapl_flow.core.records import Message
from mapl_flow.data.importers.traces.attributes import decoded

Made = dict[str, Any]


def with_call_ids(messages: Sequence[Message], asked: Mapping[str, Made]) -> list[Message]:
    """`asked` has the tool calls of the trace's earlier answers, by id.

    Gemini and the older `function_call` have no ids, and are given some.
    """
    linked: list[Message] = []
    waiting: list[Made] = []
    numbers = count()
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            results = takewhile(lambda one: one["role"] == "tool", islice(messages, index + 1, None))
            answered = [result["tool_call_id"] for result in results if result["tool_call_id"]]
            calls = _matched(message["tool_calls"], answered, asked)
            waiting = [made | {"id": made["id"] or f"call_{next(numbers)}"} for made in calls]
            message = message | {"tool_calls": waiting}
        elif message["role"] == "tool":
            call_id, name = message["tool_call_id"], message.get("name")
            if not call_id:
                call_id = next((c["id"] for c in waiting if name in (None, c["function"]["name"])), None)
            waiting = [made for made in waiting if made["id"] != call_id]
            message = {"role": "tool", "content": message["content"], "tool_call_id": call_id}
        linked.append(message)
    return linked


def _matched(calls: list[Made], answered: list[str], asked: Mapping[str, Made]) -> list[Made]:
    """One instrument logs a call under its item's id, and the result under the call's.

    Results may be in any order, so the answer that asked for them decides where it is known.
    """
    own = [made["id"] for made in calls]
    spare = [call_id for call_id in answered if call_id not in own]
    matched = []
    for made in calls:
        if spare and made["id"] not in answered:
            same = (one for one in spare if one in asked and _use(asked[one]) == _use(made))
            if found := next(same, None) or next((one for one in spare if one not in asked), None):
                spare.remove(found)
                made = made | {"id": found}
        matched.append(made)
    return matched


def _use(made: Made) -> tuple[str, Any]:
    return made["function"]["name"], decoded(made["function"]["arguments"])
