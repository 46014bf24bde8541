"""Python's built-in data as JSON and back. No behaviour crosses, such as an `__eq__` that is always true."""

from collections.abc import Callable
from typing import Any

_COLLECTIONS = (list, tuple, set, frozenset)
_MAKERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (*_COLLECTIONS, dict, bytes)},
    "complex": lambda parts: complex(*parts),
}


def encode(value: Any) -> Any:
    """A subclass, such as a Counter, becomes its built-in base. Any other object is a TypeError."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", *map(encode, value.items())]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    for kind in (*_COLLECTIONS, bytes):
        if isinstance(value, kind):
            return [kind.__name__, *map(encode, value)]
    raise TypeError(f"A {type(value).__name__} is not built-in data, and cannot be passed or returned.")


def decode(value: Any) -> Any:
    return _MAKERS[value[0]](map(decode, value[1:])) if isinstance(value, list) else value
