"""Wrapping a library when the app imports it. To import it ourselves would take seconds."""

import logging
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)

Hook = Callable[[ModuleType], None]


def after_import(hooks: Mapping[str, Hook]) -> None:
    """Each hook is given the module of its name: now, if that has been imported."""
    loaded = [name for name in hooks if name in sys.modules]
    sys.meta_path.insert(0, _Finder({name: hook for name, hook in hooks.items() if name not in loaded}))
    for name in loaded:
        # This waits for a thread that is still importing it.
        _run(hooks[name], import_module(name))


def _run(hook: Hook, module: ModuleType) -> None:
    try:
        hook(module)
    except Exception as error:
        logger.warning("Calls through this version of %s are not recorded: %r", module.__name__, error)


class _Finder:
    def __init__(self, hooks: dict[str, Hook]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if not (hook := self._hooks.pop(name, None)):
            return None
        try:
            spec = find_spec(name)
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
        _run(self._hook, module)
