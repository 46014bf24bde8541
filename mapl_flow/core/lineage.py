"""Which calls of a run depend on which."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice

from mapl_flow.core.records import Call, Message, Task

# A shorter answer could stand in a prompt by chance.
_LEAST_QUOTED = 8
# Only the latest answers are looked for, or a wide fan-out would cost its square.
_MOST_SEARCHED = 64


def descendants(calls: Sequence[Call], of: Collection[str]) -> set[str]:
    """The ids of the calls that follow from those with these ids. A run lists parents first."""
    found: set[str] = set()
    for call in calls:
        if any(parent in of or parent in found for parent in call.parents):
            found.add(call.id)
    return found


def in_causal_order(calls: Sequence[Call]) -> list[Call]:
    """Parents first, and otherwise by address. A run lists concurrent calls as they happened to start."""
    depth: dict[str, int] = {}
    for call in calls:
        depth[call.id] = 1 + max((depth.get(parent, 0) for parent in call.parents), default=0)
    return sorted(calls, key=lambda call: (depth[call.id], call.address))


def with_quoted_parents(calls: Sequence[Call], task: Task) -> tuple[Call, ...]:
    """Edges miss what a node reads from another branch through the state. Its prompt shows that."""
    ancestors: dict[str, int] = {}
    bits = {call.id: 1 << i for i, call in enumerate(calls)}
    # For each answer: the first call that gave it with the time of its end, and all that gave it.
    firsts: dict[str, tuple[str, datetime]] = {}
    masks: dict[str, int] = {}
    found, earlier = [], 0
    for call in calls:
        mask = 0
        for parent in call.parents:
            mask |= bits[parent] | ancestors[parent]
        if call.kind == "model" and earlier & ~mask:
            prompt = text_of(call.messages)
            for answer in islice(reversed(firsts), _MOST_SEARCHED):
                first, end = firsts[answer]
                is_new = end <= call.started_at and not masks[answer] & mask
                if is_new and answer in prompt and not _in_task(answer, task):
                    call = replace(call, parents=(*call.parents, first))
                    mask |= bits[first] | ancestors[first]
        ancestors[call.id] = mask
        if call.status == "ok" and len(call.output) >= _LEAST_QUOTED:
            firsts.setdefault(call.output, (call.id, call.started_at + timedelta(seconds=call.latency)))
            masks[call.output] = masks.get(call.output, 0) | bits[call.id]
            earlier |= bits[call.id]
        found.append(call)
    return tuple(found)


def text_of(messages: Sequence[Message]) -> str:
    return "\n".join(str(message.get("content") or "") for message in messages)


def _in_task(text: str, task: Task) -> bool:
    return text in task.input or text in text_of(task.messages)
