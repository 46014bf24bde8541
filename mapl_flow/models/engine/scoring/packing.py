"""Packing token sequences into one, so that a shared prefix is computed once.

The sequences form a prefix tree, which is laid out depth first. So a prompt appears once for all
its completions, a system message once for all its prompts, and equal completions once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mapl_flow.core.prefixes import shared_length

Tokens = tuple[int, ...]


@dataclass
class Pack:
    """One slot per tree node. A slot attends to slot `j` if `j <= slot < ends[j]`."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    # For each sequence, by its index among those given, the slots of its tokens.
    paths: dict[int, list[int]] = field(default_factory=dict)


def pack(sequences: Sequence[Tokens], budget: int, prompts: Sequence[int] | None = None) -> list[Pack]:
    """Packs of up to `budget` slots. A longer sequence is never cut.

    `prompts` gives each sequence's prompt length. A prompt that takes most of the budget by itself
    is allowed half a budget of completions, or it would be computed again for each of them. And a prompt
    joins no pack that is half full, so that its completions find room there.
    """
    packs: list[Pack] = []
    previous: Tokens = ()
    path: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        prompt = prompts[index] if prompts else len(sequence)
        if shared >= prompt:
            limit = max(budget, prompt + budget // 2)
        else:
            limit = min(budget, shared + budget // 2) if prompts else budget
        if not packs or (shared < len(sequence) and len(packs[-1].tokens) + len(sequence) - shared > limit):
            packs.append(Pack())
            shared = 0
        current = packs[-1]
        start = len(current.tokens)
        current.tokens += sequence[shared:]
        current.positions += range(shared, len(sequence))
        current.ends += [0] * (len(sequence) - shared)
        path = [*path[:shared], *range(start, len(current.tokens))]
        for slot in path:
            current.ends[slot] = len(current.tokens)
        current.paths[index] = path
        previous = sequence
    return packs
