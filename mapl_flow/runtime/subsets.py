"""Drawing several options without replacement."""

import random
from collections.abc import Sequence
from itertools import combinations
from typing import Any

# The probability of a set takes 2 ** size terms.
LARGEST = 10


def draw_subset(weights: Sequence[float], size: int, seed: int) -> list[int]:
    """One after another, each in proportion to its weight among those that are left."""
    generator, left = random.Random(seed), list(weights)
    drawn: list[int] = []
    for _ in range(size):
        drawn += generator.choices(range(len(left)), left)
        left[drawn[-1]] = 0
    return sorted(drawn)


def subset_probability(members: Sequence[Any]) -> Any:
    """The chance of drawing these options in any order, from the probability of each as a first draw.

    They may be numbers or tensors.
    """
    chance: dict[frozenset[int], Any] = {frozenset(): 1.0}
    for size in range(1, len(members) + 1):
        for drawn in map(frozenset, combinations(range(len(members)), size)):
            chance[drawn] = sum(
                chance[drawn - {last}] * members[last] / (1 - sum(members[i] for i in drawn - {last}))
                for last in drawn
            )
    return chance[frozenset(range(len(members)))]
