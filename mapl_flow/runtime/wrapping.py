"""Wrapping other libraries' methods, for the whole process."""

import ctypes
import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import product
from types import ModuleType
from typing import Any

Method = Callable[..., Any]
# By a class or a module, and a name in it. A wrapper is given the original, and then its arguments.
Wrappers = dict[tuple[Any, str], Method]


def wrap_methods(wrappers: Wrappers) -> None:
    # All are looked up first, so that one that is missing leaves none installed.
    wrapped = {place: _wrapped(getattr(*place), wrapper) for place, wrapper in wrappers.items()}
    for (owner, name), method in wrapped.items():
        try:
            setattr(owner, name, method)
        except TypeError:
            # A class that is written in C refuses it, but looks its methods up as any other does.
            gc.get_referents(vars(owner))[0][name] = method
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
            if getattr(owner, name) is not method:
                raise


def wrap_once_imported(wrappers: Mapping[str, Method]) -> None:
    """Each key is "modules: classes: methods". Every one of those that exists is wrapped."""
    finder = _Finder(wrappers)
    sys.meta_path.insert(0, finder)
    for name in finder.wanted.keys() & sys.modules.copy().keys():
        # This waits for another thread that is importing it.
        if sys.modules[name]:
            finder.wrap(import_module(name))


class _Finder:
    def __init__(self, wrappers: Mapping[str, Method]) -> None:
        self.wanted: dict[str, list[tuple[str, str, Method]]] = defaultdict(list)
        self._done: set[tuple[Any, str]] = set()
        for key, wrapper in wrappers.items():
            for module, kind, method in product(*(part.split() for part in key.split(":"))):
                self.wanted[module].append((kind, method, wrapper))

    def wrap(self, module: ModuleType) -> None:
        for kind, method, wrapper in self.wanted.get(module.__name__, ()):
            owner = getattr(module, kind, None)
            if isinstance(owner, type) and hasattr(owner, method) and (owner, method) not in self._done:
                self._done.add((owner, method))
                wrap_methods({(owner, method): wrapper})

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name not in self.wanted:
            return None
        others = (one for one in sys.meta_path if not isinstance(one, _Finder) and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, *arguments) for one in others)), None)
        if spec and spec.loader:
            wrap_methods({(spec.loader, "exec_module"): self._execute})
        return spec

    def _execute(self, original: Method, module: ModuleType) -> None:
        original(module)
        self.wrap(module)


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

    return coroutine if inspect.iscoroutinefunction(original) else method
