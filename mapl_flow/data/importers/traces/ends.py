"""A run's task and its answer: from the spans around all of its calls, or else from the calls."""

from collections.abc import Sequence
from typing import Any

from mapl_flow.core.records import Call, Message, Task
from mapl_flow.data.importers.traces.attributes import MALFORMED, REDACTED, decoded, literal
from mapl_flow.data.importers.traces.call_ids import with_call_ids
from mapl_flow.data.importers.traces.messages import messages_of, text_in
from mapl_flow.data.importers.traces.tree import Node

_INPUTS = (
    "input",
    "task",
    "query",
    "question",
    "prompt",
    "message",
    "new_message",
    "messages",
    "inputs",
    "args",
)
_OUTPUTS = ("output", "answer", "final_output", "response", "result", "messages", "outputs")


def around(top: Node, calls: Sequence[Node]) -> list[Node]:
    """The spans that hold every call, outermost first. Log events have no parents, so there time tells."""
    shared = [node for node in calls[0].ancestors() if node is not top and not node.is_call]
    for call in calls[1:]:
        ancestors = set(call.ancestors())
        shared = [node for node in shared if node in ancestors]
    start, end = min(call.span.start for call in calls), max(call.span.end for call in calls)
    spanning = [n for n in top.children if not n.is_call and n.span.start <= start and end <= n.span.end]
    return shared[::-1] or spanning[::-1]


def task_of(outer: Sequence[Node], first: Call, last: Call, calls: Sequence[Call]) -> Task:
    """The first call's prompt may be a template around what the user wrote, so it comes second."""
    prompt = _turns(first.messages)
    for node in outer:
        if turns := _turns(_conversation(node.reading.input, _INPUTS, "user")):
            if len(turns) == 1 and prompt and text_in(turns[0]) in text_in(prompt[-1]):
                turns = [*prompt[:-1], *turns]
            break
    else:
        turns = _turns(last.messages) if _is_a_later_turn(last, first, calls) else prompt
    if not turns:
        return Task(text_in(first.messages[-1]))
    # With no answer among them, they are instructions in the user's role.
    earlier = turns[:-1] if any(turn["role"] == "assistant" for turn in turns) else []
    return Task(text_in(turns[-1]), messages=tuple(earlier))


def _is_a_later_turn(last: Call, first: Call, calls: Sequence[Call]) -> bool:
    """Whether the user wrote again. A tool's result or a teammate's answer can come in that role too."""
    before, turns = _turns(first.messages), _turns(last.messages)
    since = turns[len(before) :]
    return (
        last.agent == first.agent
        and turns[: len(before)] == before
        and any(turn["role"] == "assistant" for turn in since)
        and not any(one.output and one.output in text_in(since[-1]) for one in calls if one is not last)
    )


def output_of(outer: Sequence[Node]) -> str | None:
    for node in outer:
        messages = _conversation(node.reading.output, _OUTPUTS, "assistant")
        if messages and messages[-1]["role"] == "assistant" and text_in(messages[-1]):
            return text_in(messages[-1])
    return None


def _turns(messages: Sequence[Message]) -> list[Message]:
    """The conversation up to the user's last message, without any agent's instructions."""
    turns = [message for message in messages if message["role"] not in ("system", "developer")]
    while turns and turns[-1]["role"] != "user":
        turns.pop()
    return turns


def _conversation(logged: Any, keys: Sequence[str], role: str) -> list[Message]:
    """An application's input or output is of any shape, and one that is not understood is passed over."""
    try:
        value = literal(decoded(logged))
        while isinstance(value, dict) and not {"role", "parts"} & value.keys():
            inner = next((value[key] for key in keys if value.get(key)), None)
            value = inner or value.get("kwargs")
        if isinstance(value, str):
            # JSON that was cut off, or an object's `repr`.
            unread = value == REDACTED or (value is logged and value.startswith(('{"', "{'", "[{", "<")))
            return [] if unread or not value else [{"role": role, "content": value}]
        items = value if isinstance(value, list) else [value] if isinstance(value, dict) else []
        if len(items) > 1 and any(isinstance(item, str) for item in items):
            return []
        pairs = [{"role": item[0], "content": item[1]} if isinstance(item, list) else item for item in items]
        return with_call_ids(messages_of(pairs, role), {})
    except MALFORMED:
        return []
