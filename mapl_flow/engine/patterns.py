"""Constrained decoding: a reply of digits and commas that has to match a regular expression."""

import re
from collections.abc import Collection, Mapping, Sequence

import regex
import torch
from torch import Tensor

from mapl_flow.errors import CallError

_PIECE = re.compile(r"[0-9,]+")


class NumberTokens:
    """Digits and commas are spelt alike in every kind of vocabulary, which spaces and letters are not."""

    def __init__(self, vocabulary: Mapping[str, int], stop_ids: Collection[int]) -> None:
        self._pieces = dict(sorted((i, piece) for piece, i in vocabulary.items() if _PIECE.fullmatch(piece)))
        self._stop_ids = sorted(stop_ids)

    def after(self, pattern: str, ids: Sequence[int]) -> tuple[int, ...]:
        """The tokens that may follow `ids`. A reply may stop only where it matches."""
        match, text = regex.compile(pattern).fullmatch, "".join(self._pieces[i] for i in ids)
        allowed = [i for i, piece in self._pieces.items() if match(text + piece, partial=True)]
        if not (allowed := allowed + self._stop_ids * bool(match(text))):
            raise CallError(f'The model has no token that can follow "{text}" in a list of numbers.')
        return tuple(allowed)


def restricted(logits: Tensor, allowed: Sequence[Sequence[int] | None]) -> Tensor:
    """`logits` of shape (rows, vocabulary), with no chance for what a row is not allowed. None allows all."""
    if not any(allowed):
        return logits
    barred = torch.zeros_like(logits, dtype=torch.bool)
    for row, tokens in zip(barred, allowed, strict=True):
        if tokens:
            row.fill_(True)[list(tokens)] = False
    return logits.masked_fill(barred, -float("inf"))
