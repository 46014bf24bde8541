"""The tuned path's attention, plugged into transformers' own model code.

A forward pass is given a `layout`, which says which tokens see which: `TreeLayout` for a pack,
and `GroupCache` while decoding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from mapl_flow.engine.packing import Pack

ATTENTION = "mapl_flow"

# The longest leading chain that is cut into masked blocks. A longer one uses the causal kernel.
_MASKED_CHAIN = 1024


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: "TreeLayout | GroupCache",
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, size) and returns (batch, tokens, heads, size)."""
    dtype = attention_dtype(query.device, query.dtype)
    output = layout.attend(
        module.layer_idx, query.to(dtype), key.to(dtype), value.to(dtype), scaling, sliding_window
    )
    return output.transpose(1, 2).to(query.dtype), None


def attention_dtype(device: torch.device, model_dtype: torch.dtype) -> torch.dtype:
    # torch's CPU attention kernel is faster in float32, even where bfloat16 products are native.
    return torch.float32 if device.type == "cpu" else model_dtype


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class TreeLayout:
    """Attention within a pack, a block of slots at a time, with no mask over the whole of it.

    In depth-first order, a block can see only itself and the ancestors of its first slot.
    """

    def __init__(
        self,
        pack: Pack,
        device: torch.device,
        keep: Callable[[int, Tensor, Tensor], None] | None = None,
    ) -> None:
        self._keep = keep
        self._ends = torch.tensor(pack.ends, device=device)
        self._positions = torch.tensor(pack.positions, device=device)
        self._chain = sum(slot == position for slot, position in enumerate(pack.positions))
        self._smallest_block = 64 if device.type == "cpu" else 1024
        self._blocks: dict[int | None, list[tuple[int, Tensor, Tensor | None]]] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if self._keep:
            self._keep(layer, key, value)
        if window not in self._blocks:
            self._blocks[window] = self._plan(window, query.dtype)
        blocks = self._blocks[window]
        outputs = [
            sdpa(
                part,
                key.index_select(2, seen),
                value.index_select(2, seen),
                attn_mask=mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=True,
            )
            for part, (_, seen, mask) in zip(query.split([b[0] for b in blocks], 2), blocks, strict=True)
        ]
        return torch.cat(outputs, dim=2)

    def _plan(self, window: int | None, dtype: torch.dtype) -> list[tuple[int, Tensor, Tensor | None]]:
        """For each block: its size, the slots that it may see, and its mask over those."""
        slots = torch.arange(len(self._ends), device=self._ends.device)
        lead = min(self._chain, window or self._chain)
        lead = lead if lead > _MASKED_CHAIN else 0
        blocks: list[tuple[int, Tensor, Tensor | None]] = [(lead, slots[:lead], None)] if lead else []
        # Backward keeps a copy of each block's keys, so their number is bounded.
        size = max(self._smallest_block, (len(slots) - lead) // 24)
        for start in range(lead, len(slots), size):
            block = slots[start : start + size, None]
            visible = (slots <= block) & (block < self._ends)
            if window:
                visible &= self._positions[block] - self._positions < window
            seen = slots[visible.any(dim=0)]
            blocks.append((len(block), seen, _additive(visible[:, seen], dtype)))
        return blocks


class GroupCache:
    """Keys and values while decoding. A group is one prompt, stored once, and up to `width` rows.

    A group's columns hold its prompt, padded on the left, and then `width` columns for each step.
    So all of a group's rows attend in one product, and a mask keeps each to its own columns.
    """

    def __init__(self, prompts: Sequence[int], width: int, steps: int, device: torch.device) -> None:
        self._prompt = max(prompts)
        self._width = width
        self._step = -1
        self._keys: dict[int, Tensor] = {}  # (groups, key heads, columns, size)
        self._values: dict[int, Tensor] = {}
        self._masks: dict[int | None, Tensor] = {}
        self._groups = torch.arange(len(prompts), device=device)
        self._starts = self._prompt - torch.tensor(prompts, device=device)
        self._places = self._computed = self._twins = self._groups

        after = torch.arange(steps * width, device=device)
        self._times = torch.cat([torch.arange(self._prompt, device=device), self._prompt + after // width])
        self._owners = torch.cat([after.new_full((self._prompt,), -1), after % width])

    def fill(self, layer: int, group: int, key: Tensor, value: Tensor) -> None:
        """Store a prompt's (key heads, tokens, size) tensors."""
        for cache, tensor in ((self._keys, key), (self._values, value)):
            if layer not in cache:
                heads, _, size = tensor.shape
                cache[layer] = tensor.new_empty(len(self._groups), heads, len(self._times), size)
                cache[layer][:, :, : self._prompt] = 0
            cache[layer][group, :, self._prompt - tensor.shape[1] : self._prompt] = tensor

    def advance(self, groups: Tensor, members: Tensor, computed: Tensor, twins: Tensor) -> None:
        """Begin a step whose rows are these members of these groups.

        The forward pass holds only the rows at `computed`. `twins` says which of those each row equals.
        """
        live = groups.unique()
        if len(live) <= 0.75 * len(self._groups):
            self._drop_all_but(torch.searchsorted(self._groups, live))
        self._places = torch.searchsorted(self._groups, groups) * self._width + members
        self._computed, self._twins = self._places[computed], twins
        self._step += 1
        self._masks = {}

    def _drop_all_but(self, kept: Tensor) -> None:
        used = self._used()
        for cache in (self._keys, self._values):
            for layer, tensor in cache.items():
                tensor[: len(kept), :, :used] = tensor[kept, :, :used]
                cache[layer] = tensor[: len(kept)]
        self._groups, self._starts = self._groups[kept], self._starts[kept]

    def _used(self) -> int:
        return self._prompt + (self._step + 1) * self._width

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        groups, used = len(self._groups), self._used()
        key_heads, size = key.shape[1], key.shape[3]
        keys, values = self._keys[layer][:, :, :used], self._values[layer][:, :, :used]
        keys[:, :, -self._width :] = self._by_group(key, key_heads)
        values[:, :, -self._width :] = self._by_group(value, key_heads)
        if window not in self._masks:
            mask = _additive(self._visible(window), query.dtype)
            self._masks[window] = mask.repeat_interleave(query.shape[1] // key_heads, dim=1)[:, None]
        output = sdpa(self._by_group(query, key_heads), keys, values, self._masks[window], scale=scale)
        by_place: Tensor = output.unflatten(2, (self._width, -1)).transpose(1, 2)
        return by_place.reshape(groups * self._width, -1, 1, size).index_select(0, self._computed)

    def _by_group(self, rows: Tensor, key_heads: int) -> Tensor:
        """(rows, heads, 1, size) to (groups, key heads, width x heads per key head, size)."""
        groups, size = len(self._groups), rows.shape[3]
        placed = rows.new_zeros(groups * self._width, *rows.shape[1:])
        placed.index_copy_(0, self._places, rows.index_select(0, self._twins))
        return placed.view(groups, self._width, key_heads, -1, size).transpose(1, 2).flatten(2, 3)

    def _visible(self, window: int | None) -> Tensor:
        """(groups, width, columns)"""
        times, owners = self._times[: self._used()], self._owners[: self._used()]
        first = self._starts.clamp(min=self._prompt + self._step - window + 1) if window else self._starts
        members = torch.arange(self._width, device=times.device)[:, None]
        return (times >= first[:, None, None]) & ((owners < 0) | (owners == members))
