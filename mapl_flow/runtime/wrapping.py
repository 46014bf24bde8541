"""Wrapping other libraries' methods, for the whole process."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

Method = Callable[..., Any]
# By a class or a module, and a name in it. A wrapper is given the original, and then its arguments.
Wrappers = dict[tuple[Any, str], Method]


def wrap_methods(wrappers: Wrappers) -> None:
    # All are looked up first, so that one that is missing leaves none installed.
    wrapped = {place: _wrapped(getattr(*place), wrapper) for place, wrapper in wrappers.items()}
    for (owner, name), method in wrapped.items():
        setattr(owner, name, method)


def sync_and_async(
    owner: Any, name: str, async_name: str, around: Callable[..., Iterator[Method]]
) -> Wrappers:
    """One wrapper for a method and its async twin. `around` yields the work, which is done at that point."""
    block = contextmanager(around)

    def call(*arguments: Any, **options: Any) -> Any:
        with block(*arguments, **options) as work:
            return work()

    async def acall(*arguments: Any, **options: Any) -> Any:
        with block(*arguments, **options) as work:
            return await result if inspect.isawaitable(result := work()) else result

    return {(owner, name): call, (owner, async_name): acall}


def _wrapped(original: Method, wrapper: Method) -> Method:
    @wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    @wraps(original)
    async def coroutine(*arguments: Any, **options: Any) -> Any:
        return await wrapper(original, *arguments, **options)

    return coroutine if inspect.iscoroutinefunction(original) else method
