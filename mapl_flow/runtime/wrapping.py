"""Wrapping other libraries' methods, for the whole process."""

import ctypes
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper, wraps
from types import MethodType
from typing import Any

Method = Callable[..., Any]
# By a class or a module, and a name in it. A wrapper is given the original, and then its arguments.
Wrappers = dict[tuple[Any, str], Method]


def wrap_methods(wrappers: Wrappers) -> None:
    # All are looked up first, so that one that is missing leaves none installed.
    wrapped = {place: _wrapped(getattr(*place), wrapper) for place, wrapper in wrappers.items()}
    for (owner, name), method in wrapped.items():
        set_methods(owner, {name: method})


def set_methods(owner: Any, methods: dict[str, Method]) -> None:
    try:
        for name, method in methods.items():
            setattr(owner, name, method)
    except TypeError:
        # A class that is written in C refuses it, but looks its methods up as any other does.
        # Python's caches point at the old methods until they are told, so those are held meanwhile.
        members = gc.get_referents(vars(owner))[0]
        _old = members.copy()
        members.update(methods)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
        if any(getattr(owner, name) is not method for name, method in methods.items()):
            raise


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
    # At exit, a destructor may call a method after the modules that its wrapper needs are gone.
    is_finalizing = sys.is_finalizing

    @wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return (
            original(*arguments, **options) if is_finalizing() else wrapper(original, *arguments, **options)
        )

    @wraps(original)
    async def coroutine(*arguments: Any, **options: Any) -> Any:
        return await wrapper(original, *arguments, **options)

    if inspect.isgeneratorfunction(original) or inspect.isasyncgenfunction(original):
        return _Generating(method, original)
    return coroutine if inspect.iscoroutinefunction(original) else method


class _Generating:
    """`inspect` takes this for a generator function, as it did the original. `RunnableLambda` asks it that.

    A generator around the original's would be one more for an event loop to close, in any order.
    """

    def __init__(self, method: Method, original: Method) -> None:
        update_wrapper(self, original)
        vars(self).update(
            {key: getattr(original, key) for key in ("__code__", "__defaults__", "__kwdefaults__")}
        )
        self._method = method

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._method(*arguments, **options)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)
