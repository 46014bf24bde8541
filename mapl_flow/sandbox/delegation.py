"""Telling, without running it, a tool that only hands off or asks another agent.

Such a tool has to be entered, or nothing behind it could be evaluated or replaced. But a tool that asks a
model for a note and then sends it looks much the same. So its code is read, with all that the code refers
to, and anything unknown counts against it.
"""

import dis
import inspect
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, timedelta
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, is_typeddict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.output_parsers import BaseOutputParser
from langchain_core.prompts import BasePromptTemplate
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel
from pydantic import BaseModel, SecretStr

# Packages whose functions and classes reach nothing outside the process, but through models and tools.
_HARMLESS = frozenset(
    (
        *("langchain", "langchain_core", "langgraph", "mapl_flow", "pydantic", "typing", "typing_extensions"),
        *(
            "collections",
            "copy",
            "dataclasses",
            "datetime",
            "enum",
            "functools",
            "itertools",
            "json",
            "logging",
        ),
        *("math", "operator", "random", "re", "string", "textwrap", "time", "uuid"),
    )
)
_HARMLESS_VALUES = (
    *(str, bytes, int, float, type(None), Enum, date, timedelta, re.Pattern, logging.Logger, SecretStr),
    *(BaseMessage, BasePromptTemplate, BaseOutputParser),
)
_HARMLESS_ASYNCIO = frozenset(("gather", "wait_for", "timeout", "sleep", "run"))
_DOORS = frozenset(("open", "exec", "eval", "__import__", "globals", "getattr", "setattr"))
_CHANGES = frozenset(
    (
        "append",
        "extend",
        "insert",
        "add",
        "update",
        "setdefault",
        "pop",
        "popitem",
        "remove",
        "discard",
        "clear",
    )
)
# Where a chain keeps its parts.
_PARTS = ("bound", "first", "middle", "last", "steps__", "runnable", "fallbacks", "mapper", "func", "afunc")


def only_delegates(tool: BaseTool) -> bool:
    reading = _Reading()
    try:
        if type(tool).__module__.startswith("langchain_core."):
            for name in ("func", "coroutine"):
                reading.value(getattr(tool, name, None))
        else:
            for name in ("_run", "_arun"):
                if (method := getattr(type(tool), name)) is not getattr(BaseTool, name):
                    reading.function(method, tool)
    except (_Unknown, RecursionError):
        return False
    return reading.delegates


class _Unknown(Exception):
    pass


class _Reading:
    def __init__(self) -> None:
        self.delegates = False
        self._seen: list[Any] = []

    def function(self, function: Any, owner: Any = None) -> None:
        if not isinstance(function, FunctionType):
            raise _Unknown
        if (function, id(owner)) in self._seen:
            return
        self._seen.append((function, id(owner)))
        codes = list(_codes(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        operations = {step.opname for step in steps}
        rebinds = any(
            step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars for step in steps
        )
        if rebinds or loaded & _DOORS or "STORE_GLOBAL" in operations:
            raise _Unknown
        for step in steps:
            if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _HARMLESS:
                raise _Unknown
        keywords = (constant for code in codes for constant in code.co_consts if isinstance(constant, tuple))
        self.delegates |= any("goto" in names for names in keywords)

        changes = bool(attributes & _CHANGES or operations & {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR"})
        used = [function.__globals__[name] for name in loaded if name in function.__globals__]
        used += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for value in (*used, *_closure(function)):
            self.value(value, attributes, changes)
        if owner is not None:
            self._attributes(owner, attributes, changes)

    def value(
        self, value: Any, attributes: frozenset[str] | set[str] = frozenset(), changes: bool = False
    ) -> None:
        """The code reads `attributes` of something or other, and perhaps `changes` something."""
        kind = value if isinstance(value, type) else type(value)
        if issubclass(kind, Pregel | BaseChatModel) or kind.__module__ == "mapl_flow.team":
            self.delegates = True
        elif isinstance(value, (*_HARMLESS_VALUES, BaseTool)):
            # Another tool is guarded when it is called, unless the code goes around that.
            if isinstance(value, BaseTool) and attributes & {"func", "coroutine", "_run", "_arun"}:
                raise _Unknown
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            if changes and not isinstance(value, tuple | frozenset):
                raise _Unknown
            for item in value.values() if isinstance(value, Mapping) else value:
                self.value(item, attributes, changes)
        elif isinstance(value, Runnable):
            self._chain(value)
        elif isinstance(value, partial):
            self.value((value.func, *value.args, *value.keywords.values()), attributes, changes=True)
        elif isinstance(value, MethodType):
            self._method(value)
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in _HARMLESS:
                self._module(value, attributes, changes)
        elif isinstance(value, FunctionType):
            if not _is_harmless(value.__globals__.get("__name__", "")):
                self.function(value)
            else:
                # A library's wrapper does whatever it wraps.
                self.value([item for item in _closure(value) if item is not value])
                self.delegates |= value.__name__ in ("create_agent", "init_chat_model")
        elif isinstance(value, type):
            is_data = (
                is_dataclass(value) or is_typeddict(value) or issubclass(value, BaseModel | Exception | Enum)
            )
            if not _is_harmless(value.__module__) and not (is_data and not _methods(value, attributes)):
                raise _Unknown
        elif callable(value) and _is_harmless(getattr(value, "__module__", None) or ""):
            return
        elif is_dataclass(value) or isinstance(value, BaseModel):
            self._attributes(value, attributes, changes)
        else:
            raise _Unknown

    def _method(self, method: MethodType) -> None:
        if isinstance(method.__self__, Runnable):
            self.value(method.__self__)
        else:
            self.function(method.__func__, method.__self__)

    def _module(self, module: ModuleType, attributes: frozenset[str] | set[str], changes: bool) -> None:
        read = attributes & vars(module).keys()
        if module.__name__ == "asyncio" and read <= _HARMLESS_ASYNCIO:
            return
        if not read:
            raise _Unknown
        for name in read:
            self.value(vars(module)[name], attributes, changes)

    def _chain(self, chain: Runnable[Any, Any]) -> None:
        parts = [vars(chain)[name] for name in _PARTS if name in vars(chain)]
        if not type(chain).__module__.startswith("langchain_core.") or not parts:
            raise _Unknown
        self.value(parts)

    def _attributes(self, owner: Any, attributes: frozenset[str] | set[str], changes: bool) -> None:
        if changes:
            raise _Unknown
        for name in attributes:
            found = inspect.getattr_static(owner, name, None)
            if isinstance(found, property | FunctionType):
                function = found.fget if isinstance(found, property) else found
                if not _is_harmless(getattr(function, "__module__", "")):
                    self.function(function, owner)
            else:
                self.value(getattr(owner, name, None), attributes)


def _is_harmless(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _HARMLESS


def _methods(kind: type, attributes: frozenset[str] | set[str]) -> bool:
    """Whether the code may call a method that a user wrote for this class."""
    own = (
        base for base in kind.__mro__ if not _is_harmless(base.__module__) and base.__module__ != "builtins"
    )
    kinds = (FunctionType, classmethod, staticmethod)
    return any(isinstance(vars(base).get(name), kinds) for base in own for name in attributes)


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
