"""A chain of reasoning as SCMA sees it: sentences, the chunks that they make, and each chunk's importance."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from mapl_flow.core.records import Run
from mapl_graphs.layouts import Roles

LEAST, MOST = 1, 5

# A line break ends a sentence. So does a full stop, unless it numbers a list's item or ends a title.
_END = re.compile(
    r"\n\s*|(?<!^\d\.)(?<!^\d\d\.)(?<!\b[MD]r\.)(?<!\bMs\.)(?<!\bMrs\.)(?<=[.!?])\s+|(?<=。)\s*", re.M
)
_NUMBERS = re.compile(r"(?:[^\W\d][^\d:]*:)?[\s\[(`*]*([0-9]{1,6}(?:[\s,;]+[0-9]{1,6})*)[\s\])`*.,]*")


@dataclass(frozen=True)
class Chain:
    """`chunks` join to the whole text. A verdict is None if that role was not asked."""

    chunks: tuple[str, ...]
    importance: tuple[int, ...]
    segmenter_usable: bool | None = None
    scorer_usable: bool | None = None


def chain_text(reasoning: str | None, answer: str) -> str:
    """The answer counts too, or a model could move its reasoning there."""
    return "\n\n".join(filter(None, [reasoning, answer]))


def sentences(text: str) -> list[str]:
    """They join back to the text exactly, and none is blank unless the text is."""
    first, last = len(text) - len(text.lstrip()), len(text.rstrip())
    cuts = sorted({0, len(text), *(end.end() for end in _END.finditer(text) if first < end.end() < last)})
    return [text[start:stop] for start, stop in pairwise(cuts)]


def chunks_from(parts: Sequence[str], reply: str) -> list[str] | None:
    """The segmenter names the sentences that start a chunk, counting from 1. None if it is malformed."""
    starts = _numbers(reply)
    if not starts or starts != sorted(set(starts)) or starts[0] < 1 or starts[-1] > len(parts):
        return None
    return ["".join(parts[a - 1 : b - 1]) for a, b in pairwise(sorted({1, *starts, len(parts) + 1}))]


def importance_from(chunks: Sequence[str], reply: str) -> list[int] | None:
    scores = _numbers(reply)
    return scores if len(scores) == len(chunks) and all(LEAST <= one <= MOST for one in scores) else None


def chunks_to_score(text: str, segmenter: str | None) -> list[str] | None:
    parts = sentences(text)
    return parts if len(parts) < 2 else chunks_from(parts, segmenter or "")


def chain_in(run: Run, roles: Roles) -> Chain:
    """After a malformed reply, the whole text is one chunk of the least importance."""
    calls = {call.agent: call for call in run.calls if (call.kind, call.status) == ("model", "ok")}
    replies = {agent: call.output for agent, call in calls.items()}
    text = chain_text(calls[roles.reasoner].reasoning, replies[roles.reasoner])
    if not text.strip():
        return Chain((text,), (LEAST,))
    chunks = chunks_to_score(text, replies.get(roles.segmenter))
    segmented = None if len(sentences(text)) < 2 else chunks is not None
    if chunks is None:
        return Chain((text,), (LEAST,), segmented)
    if importance := importance_from(chunks, replies.get(roles.scorer, "")):
        return Chain(tuple(chunks), tuple(importance), segmented, True)
    return Chain((text,), (LEAST,), segmented, False)


def usable_replies(chains: Sequence[Chain]) -> dict[str, list[bool]]:
    """For each role that was asked at all, whether each reply was well formed."""
    verdicts = {
        "segmenter": [c.segmenter_usable for c in chains],
        "scorer": [c.scorer_usable for c in chains],
    }
    asked = {role: [one for one in own if one is not None] for role, own in verdicts.items()}
    return {role: own for role, own in asked.items() if own}


def reasoner_tokens(run: Run, reasoner: str) -> int:
    return sum(call.output_tokens or 0 for call in run.calls if call.agent == reasoner)


def _numbers(reply: str) -> list[int]:
    """The reply as a list of numbers, or else its last line."""
    text = reply.strip()
    found = _NUMBERS.fullmatch(text) or _NUMBERS.fullmatch(text.rpartition("\n")[2])
    return [int(number) for number in re.findall(r"[0-9]+", found[1])] if found else []
