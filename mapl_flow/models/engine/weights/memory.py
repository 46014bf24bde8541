"""Going on with smaller batches when memory runs out."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from mapl_flow.core.errors import CallError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_NO_LIMIT = 2**62
_CALM_BATCHES = 50
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Ceiling:
    """The most rows or tokens that go into one batch. It falls when memory runs out, and rises slowly."""

    def __init__(self, unit: str, free_spare: Callable[[], bool]) -> None:
        """`free_spare` gives up memory that is only kept for later, and says whether there was any."""
        self._unit, self._free_spare, self._most, self._calm = unit, free_spare, _NO_LIMIT, 0

    def within(self, size: int, work: Callable[[int], T]) -> T:
        """`work` is given a batch's size, and must be safe to do again."""
        self._calm += 1
        # One long request must not leave a server with small batches for good.
        if self._calm % _CALM_BATCHES == 0:
            self._most = min(2 * self._most, _NO_LIMIT)
        has_freed = False
        while True:
            size = min(size, self._most)
            try:
                return work(size)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            had_spare = self._free_spare() and not has_freed
            release_unused()
            if had_spare:
                has_freed = True
                continue
            if size == 1:
                self._most = _NO_LIMIT
                raise CallError("One sequence does not fit in memory. Use shorter texts, or a smaller model.")
            self._most, self._calm = size // 2, 0
            logger.warning("Memory ran out, so a batch now has at most %d %s.", self._most, self._unit)


def release_unused() -> None:
    """Call it after an `except` block, as within one the error's frames still hold their tensors."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1])
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    total: int = psutil.virtual_memory().total
    # A container may have less than its machine.
    with suppress(OSError, ValueError):
        return min(total, int(_CGROUP_LIMIT.read_text()))
    return total


def free_bytes(device: torch.device) -> int:
    """What torch could still take on a device."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + spare)
    if device.type == "mps":
        return total_bytes(device) - torch.mps.current_allocated_memory()
    return int(
        min(psutil.virtual_memory().available, total_bytes(device) - psutil.Process().memory_info().rss)
    )


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA has an error of its own for it."""
    said = str(error)
    return (
        isinstance(error, torch.OutOfMemoryError)
        or "out of memory" in said
        or "can't allocate memory" in said
    )
