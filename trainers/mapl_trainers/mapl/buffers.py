"""MAPL's replay buffers: how much each iteration's pairs count."""

import random
from collections.abc import Sequence
from itertools import cycle
from typing import Literal, TypeVar

from mapl_flow.core.records import derive_seed
from mapl_trainers.loop.batches import shuffled

Item = TypeVar("Item")
Buffer = Literal["current", "nearest-k", "all", "decay"]


def iteration_weights(buffer: Buffer, count: int, *, nearest: int, decay: float) -> list[float]:
    """A weight for each of `count` iterations, by age: the newest is first. They add up to 1."""
    kept = {"current": 1, "nearest-k": nearest}.get(buffer, count)
    weights = [(decay**age if buffer == "decay" else 1.0) * (age < kept) for age in range(count)]
    return [weight / sum(weights) for weight in weights]


def draw(
    iterations: Sequence[Sequence[Item]], weights: Sequence[float], count: int, *seed: object
) -> list[Item]:
    """Each draw picks an iteration by its weight. An item recurs only after the rest of its own."""
    live = [
        (cycle(shuffled(own, *seed, i)), w)
        for i, (own, w) in enumerate(zip(iterations, weights, strict=True))
        if own and w
    ]
    if not live:
        return []
    sources, chances = zip(*live, strict=True)
    return [next(source) for source in random.Random(derive_seed(*seed)).choices(sources, chances, k=count)]
