"""Vectors as base64, which is exact and takes a quarter to a half of what their decimals do."""

import base64
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from mapl_flow.core.records import digest

_KEY = "mapl_flow_vector"
_LEAST_NUMBERS, _MOST_CHARACTERS = 8, 300_000


def packed(value: Any) -> tuple[Any, list[list[Any]]]:
    """A copy in which each vector is a place in the list that comes with it. They may overflow it."""
    found: list[list[Any]] = []
    size = 0

    def place(vector: list[Any]) -> Any:
        nonlocal size
        if (size := size + len(vector[0])) > _MOST_CHARACTERS:
            raise OverflowError
        found.append(vector)
        return {_KEY: len(found) - 1}

    return _swapped(value, place), found


def abridged(value: Any) -> Any:
    """A copy with a hash for each vector."""
    return _swapped(value, lambda vector: f"vector {digest(vector)}")


def unpacked(value: Any, vectors: Sequence[Sequence[Any]]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(unpacked(item, vectors) for item in value)
    if type(value) is not dict:
        return value
    if _KEY not in value:
        return {key: unpacked(item, vectors) for key, item in value.items()}
    text, code, *shape = vectors[value[_KEY]]
    if not code:
        return text
    if not shape:
        return array(code, base64.b64decode(text)).tolist()
    import numpy

    return numpy.frombuffer(base64.b64decode(text), code).reshape(shape[0]).copy()[()]


def _swapped(value: Any, swap: Callable[[list[Any]], Any]) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.number) and value.dtype.kind in "fiu":
        return swap([_text(value.tobytes()), value.dtype.str, list(value.shape)])
    if type(value) is list and len(value) >= _LEAST_NUMBERS and set(map(type, value)) <= {float, int}:
        if float not in map(type, value):
            return list(value)
        short = array("f", value)
        exact = short if short.tolist() == value else array("d", value)
        return swap([_text(exact.tobytes()), exact.typecode])
    if type(value) in (list, tuple):
        return type(value)(_swapped(item, swap) for item in value)
    if type(value) is dict:
        return {
            key: swap([item, None]) if key == "embedding" and type(item) is str else _swapped(item, swap)
            for key, item in value.items()
        }
    return value


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
