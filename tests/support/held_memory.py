"""How many bytes a process keeps from each round of some work."""

import gc
import sys
import tracemalloc
from contextlib import contextmanager
from itertools import pairwise
from statistics import median


@contextmanager
def tracing():
    """Within it, `held` sees only what is new, so the tests that came before neither count nor slow it."""
    gc.collect()
    gc.freeze()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def held():
    """The bytes of Python's allocations, and of tensors, which torch allocates out of tracemalloc's sight."""
    gc.collect()
    return _tensor_bytes() + tracemalloc.get_traced_memory()[0]


def _tensor_bytes():
    if not (torch := sys.modules.get("torch")):
        return 0
    storages = [one.untyped_storage() for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def growth(readings):
    """The usual rise between two readings. A leak adds to each, and a table that doubles to only one."""
    return median(later - earlier for earlier, later in pairwise(readings))
