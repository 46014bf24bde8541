"""The keys and values of earlier prompts, for later ones that start alike."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 16


@dataclass(frozen=True, eq=False)
class _Block:
    # What the next block is filed under. The block itself would keep its tensor alive.
    name: object
    tensor: Tensor  # (2, layers, key heads, BLOCK, size)


class PrefixCache:
    """Whole blocks, each filed under the one before it. The least recently used go first.

    An adapter is told by its identity, so whoever may have changed one calls `clear`.
    """

    def __init__(self, most_bytes: int, dtype: torch.dtype) -> None:
        self._most_bytes, self._dtype = most_bytes, dtype
        self._blocks: OrderedDict[Hashable, _Block] = OrderedDict()

    def clear(self) -> None:
        self._blocks.clear()

    def find(self, adapter: Hashable, tokens: tuple[int, ...]) -> list[Tensor]:
        found, before = [], adapter
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
            if not (block := self._blocks.get((before, tokens[start : start + BLOCK]))):
                break
            found.append(block.tensor)
            before = block.name
        return found

    def add(self, adapter: Hashable, tokens: tuple[int, ...], tensor: Tensor) -> None:
        """`tensor` is (2, layers, key heads, tokens or more, size)."""
        most = self._most_bytes // (tensor[:, :, :, 0].numel() * BLOCK * self._dtype.itemsize)
        keys: list[Hashable] = []
        before = adapter
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK)[:most]:
            keys.append((before, tokens[start : start + BLOCK]))
            if keys[-1] not in self._blocks:
                own = tensor[:, :, :, start : start + BLOCK].to(self._dtype, copy=True)
                self._blocks[keys[-1]] = _Block(object(), own)
            before = self._blocks[keys[-1]].name
        self._touch(keys)
        while len(self._blocks) > most:
            self._blocks.popitem(last=False)

    def _touch(self, keys: Sequence[Hashable]) -> None:
        # A block is of no use without those before it, so they must outlast it.
        for key in reversed(keys):
            self._blocks.move_to_end(key)
