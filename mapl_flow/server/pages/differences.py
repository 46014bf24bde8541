"""What differs between two texts, word by word, and between a run and its replay, call by call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby
from typing import Literal

from mapl_flow.core.lineage import in_causal_order
from mapl_flow.core.prefixes import shared_length
from mapl_flow.core.records import Call, Run
from mapl_flow.server.pages.wording import said

# Matching costs the square of the length, or worse. Past this, all between the equal ends is one change.
_MOST_WORDS = 1_000
_ALIKE = 0.5
_CONTEXT = 100
_WORD = re.compile(r"\w+\s*|[^\w\s]\s*|\s+")

# Stretches of a text, each with whether it is changed.
Marked = list[tuple[str, bool]]
Change = Literal["same", "edited", "changed", "repeated", "new", "gone"]


@dataclass(frozen=True)
class Texts:
    before: Marked
    after: Marked


@dataclass(frozen=True)
class Step:
    """The calls at one address of two runs. A `repeated` call was made again, and answered the same."""

    old: Call | None
    new: Call | None
    change: Change
    texts: Texts


def compare_texts(before: str, after: str) -> Texts:
    old, new = _WORD.findall(before), _WORD.findall(after)
    ours, theirs = ([word.rstrip() for word in words] for words in (old, new))
    head = shared_length(ours, theirs)
    tail = shared_length(ours[head:][::-1], theirs[head:][::-1])
    changed = [[head <= i < len(words) - tail for i in range(len(words))] for words in (old, new)]
    if max(len(old), len(new)) - head - tail <= _MOST_WORDS:
        middles = ours[head : len(old) - tail], theirs[head : len(new) - tail]
        for i, j, size in SequenceMatcher(None, *middles).get_matching_blocks():
            changed[0][head + i : head + i + size] = changed[1][head + j : head + j + size] = [False] * size
    return Texts(_stretches(old, changed[0]), _stretches(new, changed[1]))


def compare_if_alike(before: str, after: str) -> Texts:
    """For answers that were written apart. Unless they share much, marks would cover nearly all of both."""
    texts = compare_texts(before, after)
    shared = sum(len(text) for text, changed in (*texts.before, *texts.after) if not changed)
    if shared >= _ALIKE * (len(before) + len(after)):
        return texts
    return Texts([(before, False)] * bool(before), [(after, False)] * bool(after))


def abridged(stretches: Marked) -> Marked:
    """Without the middle of each long stretch that is the same, so that the changes are in sight."""
    if not any(changed for _, changed in stretches):
        return stretches
    return [
        (
            text
            if changed or len(text) <= 3 * _CONTEXT
            else f"{text[:_CONTEXT]} [\N{HORIZONTAL ELLIPSIS}] {text[-_CONTEXT:]}",
            changed,
        )
        for text, changed in stretches
    ]


def _stretches(words: Sequence[str], changed: Sequence[bool]) -> Marked:
    found: Marked = []
    for is_changed, own in groupby(zip(words, changed, strict=True), key=lambda pair: pair[1]):
        text = "".join(word for word, _ in own)
        core = text.rstrip() if is_changed else text
        found += [part for part in [(core, is_changed), (text[len(core) :], False)] if part[0]]
    return found


def compare_calls(logged: Run, new: Run) -> list[Step]:
    """Parents first. A call that it did not make follows the one that it came after."""
    unmatched = list(logged.calls)
    pairs: list[tuple[Call | None, Call | None]] = []
    for call in in_causal_order(new.calls):
        old = next((c for c in unmatched if (c.address, c.kind) == (call.address, call.kind)), None)
        unmatched = [c for c in unmatched if c is not old]
        pairs.append((old, call))
    for gone in unmatched:
        after = [i for i, (old, _) in enumerate(pairs) if old and old.id in gone.parents]
        pairs.insert(max(after, default=-1) + 1, (gone, None))
    return [
        Step(
            old, call, _change(old, call), compare_texts(said(old) if old else "", said(call) if call else "")
        )
        for old, call in pairs
    ]


def _change(old: Call | None, new: Call | None) -> Change:
    if new is None:
        return "gone"
    if new.answered_by == "replacement":
        return "edited"
    if old is None:
        return "new"
    if (said(old), old.status) != (said(new), new.status):
        return "changed"
    return "same" if new.answered_by == "log" else "repeated"
