"""Attention within a pack as one call of FlashAttention, on the GPUs that have it.

Each sequence asks with the slots that no earlier one has, and sees its whole path. Those slots are its last,
which is where the kernel puts the causal mask when there are more keys than queries.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from mapl_flow.models.engine.scoring.packing import Pack

# The backward pass keeps every path's keys. With many short answers to a long prompt, masks take less memory.
_MOST_KEYS_A_SLOT = 8


def has_kernel(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def can_take(query: Tensor) -> bool:
    return query.dtype == torch.bfloat16 and query.shape[3] <= 256 and query.shape[3] % 8 == 0


@dataclass(frozen=True)
class Branches:
    slots: Tensor
    # For the queries and for the keys: where each sequence begins, and the longest.
    starts: tuple[Tensor, ...]
    longest: tuple[int, ...]

    @classmethod
    def of(cls, pack: Pack, device: torch.device) -> "Branches | None":
        slots: list[int] = []
        sizes, taken = [], 0
        for path in pack.paths.values():
            if path[-1] >= taken:
                sizes.append((path[-1] + 1 - taken, len(path)))
                slots, taken = slots + path, path[-1] + 1
                if len(slots) > _MOST_KEYS_A_SLOT * len(pack.tokens):
                    return None
        sides = list(zip(*sizes, strict=True))
        starts = tuple(torch.tensor([0, *accumulate(one)], dtype=torch.int32, device=device) for one in sides)
        return cls(torch.tensor(slots, device=device), starts, tuple(map(max, sides)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Takes and returns (1, heads, slots, size)."""
        query, key, value = (one.squeeze(0).transpose(0, 1) for one in (query, key, value))
        output: Tensor = torch.ops.aten._flash_attention_forward(  # noqa: SLF001
            query,
            key.index_select(0, self.slots),
            value.index_select(0, self.slots),
            *self.starts,
            *self.longest,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1 if window else -1,
            window_size_right=0,
        )[0]
        return output.transpose(0, 1)[None]
