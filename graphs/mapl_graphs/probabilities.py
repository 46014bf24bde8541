"""Checking what a user's router returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from mapl_flow.errors import InputError, suggest
from mapl_flow.rewards import finite

# By agent name, where a name left out has none, or in the agents' order.
Probabilities = Mapping[str, float] | Sequence[float]

# Room for rounding, as in (0.33, 0.33, 0.33) or a softmax in bfloat16.
_TOLERANCE = 0.02


def checked(given: Any, names: Sequence[str]) -> list[float]:
    """A probability for each name, in order, that add up to 1."""
    if isinstance(given, Mapping):
        for key in given:
            if key not in names:
                fix = suggest(str(key), names)
                raise InputError(f"The router gave a probability to {key!r}, which it cannot choose. {fix}")
        values = [given.get(name, 0.0) for name in names]
    else:
        # An array or a tensor is not a Sequence.
        values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple) or len(values) != len(names):
        raise InputError(
            f"The router returned {given!r:.60}. Return a probability for each of {', '.join(names)}, "
            f'in that order or by name, such as {{"{names[0]}": 1.0}}.'
        )
    numbers = [finite(value, "A router's probability") for value in values]
    total = sum(numbers)
    if min(numbers) < 0 or abs(total - 1) > _TOLERANCE:
        raise InputError(
            f"The router returned {given!r:.80}. Probabilities must be 0 or more and add up to 1. "
            "Turn scores into probabilities first, as with a softmax."
        )
    return numbers if abs(total - 1) < 1e-9 else [number / total for number in numbers]
