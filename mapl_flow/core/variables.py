"""Setting a context variable for a block, and for the work that the block gives to other threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

# The variables that follow work into another thread, also outside any run.
carried: list[ContextVar[Any]] = []


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        # A server runs each step of a response's generator in a copy of the context, which it then drops.
        with suppress(ValueError):
            variable.reset(token)


def carrying(work: Callable[..., T]) -> Callable[..., T]:
    """`work`, for another thread to do."""
    for variable in carried:
        if value := variable.get():
            work = holding(variable, value)(work)
    return work
