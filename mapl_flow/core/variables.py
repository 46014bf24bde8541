"""Setting a context variable for a block."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        # A server runs each step of a response's generator in a copy of the context, which it then drops.
        with suppress(ValueError):
            variable.reset(token)
