"""Constrained decoding: a reply that has to be a list of numbers, with commas between."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mapl_flow.core.errors import CallError

_PIECE = re.compile(r"[0-9,]+")


class _Written(NamedTuple):
    """A list in progress. It takes `count` numbers from 1 to `most`, or with no count, any that rise."""

    most: int
    count_left: int | None
    least: int = 1
    digits: str = ""

    @property
    def may_end(self) -> bool:
        return self.has_number and self.count_left in (None, 1)

    @property
    def has_number(self) -> bool:
        return self.least <= int(self.digits or 0) <= self.most

    def then(self, text: str) -> "_Written | None":
        """None if no whole list goes on like this."""
        now = self
        for character in text:
            if character != ",":
                now = now._replace(digits=now.digits + character)
                number, scales = int(now.digits), (10**more for more in range(len(str(now.most))))
                if not (
                    number and any(number * s <= now.most and now.least < (number + 1) * s for s in scales)
                ):
                    return None
            elif not now.has_number or (
                now.count_left == 1 if now.count_left else int(now.digits) == now.most
            ):
                return None
            elif now.count_left:
                now = _Written(now.most, now.count_left - 1)
            else:
                now = _Written(now.most, None, int(now.digits) + 1)
        return now


class NumberTokens:
    """Digits and commas are spelt alike in every kind of vocabulary, which spaces and letters are not."""

    def __init__(self, vocabulary: Mapping[str, int], stop_ids: Collection[int]) -> None:
        self._pieces = dict(sorted((i, piece) for piece, i in vocabulary.items() if _PIECE.fullmatch(piece)))
        self._stop_ids = sorted(stop_ids)

    def after(self, form: Mapping[str, int], ids: Sequence[int]) -> tuple[int, ...]:
        """The tokens that may follow `ids`, in a list that has the `most` and any `count` of `form`."""
        text = "".join(self._pieces[i] for i in ids)
        done, _, digits = text.rpartition(",")
        count = form["count"] - text.count(",") if "count" in form else None
        least = int(done.rpartition(",")[2]) + 1 if done and not count else 1
        written = _Written(form["most"], count, least, digits)
        allowed = [i for i, piece in self._pieces.items() if written.then(piece)]
        if not (allowed := allowed + self._stop_ids * written.may_end):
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
