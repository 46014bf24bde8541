"""The tuned path's attention, plugged into transformers' own model code.

A forward pass is given a `layout`, which says which tokens see which: `TreeLayout` for a pack,
and `StepLayout` while decoding.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from mapl_flow.models.engine.scoring import flash
from mapl_flow.models.engine.scoring.packing import Pack

ATTENTION = "mapl_flow"

# The longest leading chain that is cut into masked blocks. A longer one uses the causal kernel.
MASKED_CHAIN = 1024


class Rule(NamedTuple):
    """How a layer weighs its keys. gpt-oss has a sink for each head, and Gemma 2 a cap on the scores."""

    layer: int
    scale: float
    window: int | None
    sinks: Tensor | None
    cap: float | None

    @property
    def is_usual(self) -> bool:
        return self.sinks is None and not self.cap

    def apply(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """With no mask, it is causal. `sinks` must by now have a shape that fits (heads, queries, 1)."""
        groups = query.shape[1] // key.shape[1]
        # With grouped heads and a mask, CUDA would fall back to a kernel that holds every score.
        if groups > 1 and not (self.is_usual and query.device.type == "cpu"):
            key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
        if self.is_usual:
            return sdpa(
                query, key, value, mask, is_causal=mask is None, scale=self.scale, enable_gqa=groups > 1
            )
        assert mask is not None
        scores = soft_capped((query @ key.mT).float() * self.scale, self.cap) + mask
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.expand(*scores.shape[:-1], 1)], dim=-1)
        return scores.softmax(dim=-1)[..., : key.shape[2]].to(value.dtype) @ value


class Layout(Protocol):
    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, tokens, size) and returns (batch, tokens, heads, size)."""
    dtype = attention_dtype(query.device, query.dtype)
    sinks = None if s_aux is None else s_aux.view(-1, 1, 1)
    rule = Rule(module.layer_idx, scaling, sliding_window, sinks, softcap)
    output = layout.attend(rule, query.to(dtype), key.to(dtype), value.to(dtype))
    return output.transpose(1, 2).to(query.dtype), None


def without_cudnn(device: torch.device) -> AbstractContextManager[object]:
    """cuDNN builds a plan for every new shape, and here the shapes change with each step or block."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()


def soft_capped(values: Tensor, cap: float | None) -> Tensor:
    return (values / cap).tanh() * cap if cap else values


def attention_dtype(device: torch.device, model_dtype: torch.dtype) -> torch.dtype:
    # torch's CPU attention kernel is faster in float32, even where bfloat16 products are native.
    return torch.float32 if device.type == "cpu" else model_dtype


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


@dataclass(frozen=True)
class Past:
    """Keys and values that need not be computed again, and for each slot that has them, their column."""

    tensor: Tensor  # (2, layers, key heads, columns, size)
    columns: Mapping[int, int]


class TreeLayout:
    """Attention within a pack, a block of slots at a time, with no mask over the whole of it.

    In depth-first order, a block can see only itself and the ancestors of its first slot.
    The forward pass holds the slots of `computed`, which are those that have no past.
    """

    def __init__(
        self,
        pack: Pack,
        device: torch.device,
        keep: Callable[[int, Tensor, Tensor], None] | None = None,
        past: Past | None = None,
        *,
        has_flash: bool,
    ) -> None:
        self._keep, self._past = keep, past
        self._branches = flash.Branches.of(pack, device) if has_flash and not past else None
        self._ends = torch.tensor(pack.ends, device=device)
        self._positions = torch.tensor(pack.positions, device=device)
        self._chain = 0 if past else sum(slot == position for slot, position in enumerate(pack.positions))
        self._smallest_block = 64 if device.type == "cpu" else 1024
        self._blocks: dict[int | None, list[tuple[int, Tensor, Tensor | None]]] = {}
        self.computed = torch.arange(len(pack.tokens), device=device)
        if past:
            # Where each slot's key is, once the new ones are put behind the past.
            self._order = torch.tensor(
                [past.columns.get(s, -1) for s in range(len(pack.ends))], device=device
            )
            self.computed = self.computed[self._order < 0]
            self._order[self.computed] = past.tensor.shape[3] + torch.arange(
                len(self.computed), device=device
            )

    def attend(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._past:
            past = self._past.tensor[:, rule.layer, None, : key.shape[1], :, : key.shape[3]]
            key, value = (
                torch.cat([old.to(new.dtype), new], dim=2).index_select(2, self._order)
                for old, new in zip(past, (key, value), strict=True)
            )
        if self._keep:
            self._keep(rule.layer, key, value)
        if self._branches and rule.is_usual and flash.can_take(query):
            return self._branches.attend(query, key, value, rule.scale, rule.window)
        if rule.window not in self._blocks:
            self._blocks[rule.window] = self._plan(rule, query.dtype)
        blocks = self._blocks[rule.window]
        outputs = [
            rule.apply(part, key.index_select(2, seen), value.index_select(2, seen), mask)
            for part, (_, seen, mask) in zip(query.split([b[0] for b in blocks], 2), blocks, strict=True)
        ]
        return torch.cat(outputs, dim=2)

    def _plan(self, rule: Rule, dtype: torch.dtype) -> list[tuple[int, Tensor, Tensor | None]]:
        """For each block: its size, the slots that it may see, and its mask over those."""
        slots, window = torch.arange(len(self._ends), device=self._ends.device), rule.window
        lead = min(self._chain, window or self._chain)
        lead = lead if lead > MASKED_CHAIN and rule.is_usual else 0
        blocks: list[tuple[int, Tensor, Tensor | None]] = [(lead, slots[:lead], None)] if lead else []
        # Backward keeps a copy of each block's keys, so their number is bounded.
        size = max(self._smallest_block, (len(self.computed) - lead) // 24)
        for start in range(lead, len(self.computed), size):
            block = self.computed[start : start + size, None]
            visible = (slots <= block) & (block < self._ends)
            if window:
                visible &= self._positions[block] - self._positions < window
            seen = slots[visible.any(dim=0)]
            blocks.append((len(block), seen, additive(visible[:, seen], dtype)))
        return blocks
