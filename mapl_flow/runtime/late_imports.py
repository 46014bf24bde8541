"""Wrapping a library when the app imports it. To import it ourselves would take seconds."""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import product
from types import ModuleType
from typing import Any

from mapl_flow.runtime.wrapping import Method, wrap_methods

logger = logging.getLogger(__name__)

Hook = Callable[[ModuleType], None]


def watch_once_imported(hooks: Mapping[str, Hook]) -> None:
    """Each hook is given the module of its name. One that fails breaks no app."""

    def watch(hook: Hook, module: ModuleType) -> None:
        try:
            hook(module)
        except Exception as error:
            logger.warning("Calls through this version of %s are not recorded: %r", module.__name__, error)

    after_import({name: partial(watch, hook) for name, hook in hooks.items()})


def wrap_once_imported(wrappers: Mapping[str, Method]) -> None:
    """Each key is "modules: classes: methods". Every one of those that exists is wrapped.

    The class "." stands for the module itself.
    """
    wanted: dict[str, list[tuple[str, str, Method]]] = defaultdict(list)
    done: set[tuple[object, str]] = set()
    for key, wrapper in wrappers.items():
        for name, kind, method in product(*(part.split() for part in key.split(":"))):
            wanted[name].append((kind, method, wrapper))

    def wrap(name: str, module: ModuleType) -> None:
        for kind, method, wrapper in wanted[name]:
            owner = module if kind == "." else getattr(module, kind, None)
            if (
                isinstance(owner, type | ModuleType)
                and hasattr(owner, method)
                and (owner, method) not in done
            ):
                done.add((owner, method))
                wrap_methods({(owner, method): wrapper})

    after_import({name: partial(wrap, name) for name in wanted})


def after_import(hooks: Mapping[str, Hook]) -> None:
    loaded = [name for name in hooks if sys.modules.get(name)]
    sys.meta_path.insert(0, _Finder(dict(hooks)))
    for name in loaded:
        # This waits for a thread that is still importing it.
        hooks[name](import_module(name))


class _Finder:
    def __init__(self, hooks: dict[str, Hook]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, *arguments: Any, **options: Any) -> ModuleSpec | None:
        """`importlib.util.find_spec` would wait for the parent package while every import waits for this."""
        if not (hook := self._hooks.pop(name, None)):
            return None
        try:
            finders = (one for one in sys.meta_path if hasattr(one, "find_spec"))
            spec = next(filter(None, (one.find_spec(name, *arguments, **options) for one in finders)), None)
        finally:
            self._hooks[name] = hook
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, hook)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._hook(module)
