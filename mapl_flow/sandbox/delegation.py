"""Telling, without running it, a tool that only hands off or asks another agent.

Such a tool has to be entered, or nothing behind it could be evaluated or replaced. But a tool that asks a
model for a note and then sends it looks much the same. So its code is read, with all that the code refers
to, and anything unknown counts against it.
"""

import inspect
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from datetime import date, datetime, timedelta
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, is_typeddict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.output_parsers import BaseOutputParser
from langchain_core.prompts import BasePromptTemplate, ChatPromptTemplate
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel
from pydantic import BaseModel, SecretStr

from mapl_flow.sandbox.code_facts import Facts, facts_of, values_used

# Packages whose functions and classes reach nothing outside the process, but through models and tools.
_HARMLESS = frozenset(
    (
        *("langchain", "langchain_core", "langgraph", "mapl_flow", "pydantic", "typing", "typing_extensions"),
        *("collections", "copy", "dataclasses", "datetime", "enum", "functools", "itertools", "json"),
        *("logging", "math", "operator", "random", "re", "string", "textwrap", "time", "uuid"),
    )
)
_HARMLESS_VALUES = (
    *(str, bytes, int, float, type(None), Enum, date, timedelta, re.Pattern, logging.Logger, SecretStr),
    *(BaseMessage, BasePromptTemplate, BaseOutputParser),
)
_WAYS_TO_ASK = frozenset(
    (
        *("invoke", "ainvoke", "stream", "astream", "batch", "abatch"),
        *("bind", "bind_tools", "with_config", "with_retry", "with_structured_output"),
    )
)
_HARMLESS_METHODS = _WAYS_TO_ASK | {
    *(name for kind in (str, list, dict, set, datetime, re.Pattern, re.Match) for name in dir(kind)),
    *(name for kind in (AIMessage, ChatPromptTemplate, logging.Logger) for name in dir(kind)),
    "text",
}
_HARMLESS_ASYNCIO = frozenset(("gather", "wait_for", "timeout", "sleep", "run"))
_DOORS = frozenset(("open", "exec", "eval", "__import__", "globals", "setattr"))
# What a run is given may hold any client.
_GIVEN = frozenset(("context", "configurable"))
_MAKE_AGENTS = frozenset(("create_agent", "create_react_agent", "init_chat_model"))
# Where a chain, or a graph's node, keeps its parts.
_PARTS = (
    "bound",
    "first",
    "middle",
    "last",
    "steps",
    "steps__",
    "runnable",
    "fallbacks",
    "mapper",
    "func",
    "afunc",
)
_MOST_OBJECTS = 5000


@dataclass(frozen=True)
class Reading:
    """`obstacle` is what kept a tool that may delegate from being entered."""

    only_delegates: bool
    obstacle: str | None = None


def read(tool: BaseTool) -> Reading:
    reader = _Reader()
    try:
        for function, owner in _bodies(tool):
            reader.function(function, owner) if owner else reader.value(function, "its function")
        if unknown := reader.methods - reader.known - _HARMLESS_METHODS:
            raise _Unknown(f"calls .{min(unknown)}()")
    except _Unknown as obstacle:
        may_delegate = reader.delegates or _reaches_a_model([body for pair in _bodies(tool) for body in pair])
        return Reading(False, str(obstacle) if may_delegate else None)
    except RecursionError:
        return Reading(False)
    return Reading(reader.delegates)


def reads_state(tool: BaseTool) -> bool:
    """Whether the graph's state is an argument of the tool, or is read from its runtime."""
    fields = getattr(tool.args_schema, "model_fields", {}).values()
    marks = [mark if isinstance(mark, type) else type(mark) for field in fields for mark in field.metadata]
    if any(mark.__name__ == "InjectedState" for mark in marks):
        return True
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function, _ in _bodies(tool))
    return bool(tool._injected_args_keys) and any(
        code and "state" in facts_of(code).attributes for code in codes
    )


def _bodies(tool: BaseTool) -> Iterator[tuple[Any, BaseTool | None]]:
    if type(tool).__module__.startswith("langchain_core."):
        yield from ((body, None) for name in ("func", "coroutine") if (body := getattr(tool, name, None)))
    else:
        own = (name for name in ("_run", "_arun") if getattr(type(tool), name) is not getattr(BaseTool, name))
        yield from ((getattr(type(tool), name), tool) for name in own)


class _Unknown(Exception):
    pass


class _Reader:
    def __init__(self) -> None:
        self.delegates = False
        # The methods that the code calls, and those of them that were found and read.
        self.methods: set[str] = set()
        self.known: set[str] = set()
        self._seen: set[tuple[int, int]] = set()

    def function(self, function: Any, owner: Any = None) -> None:
        if not isinstance(function, FunctionType):
            raise _Unknown(f"calls {function!r:.60}")
        if (id(function), id(owner)) in self._seen:
            return
        self._seen.add((id(function), id(owner)))
        facts = facts_of(function.__code__)
        self.delegates |= "goto" in facts.keywords or bool(facts.keywords & _MAKE_AGENTS)
        self.methods |= facts.methods
        foreign = {module for module in facts.imports if not _is_harmless(module)}
        if unknown := facts.globals & _DOORS | facts.attributes & _GIVEN | foreign:
            raise _Unknown(f'uses "{min(unknown)}"')
        if facts.changes:
            raise _Unknown(f"changes something in {function.__name__}()")
        for name, value in values_used(function).items():
            self.value(value, name, facts)
        if owner is not None:
            self._attributes(owner, facts)

    def value(self, value: Any, name: str, facts: Facts | None = None) -> None:
        """`facts` are those of the code that refers to the value."""
        read = facts.attributes if facts else frozenset()
        if isinstance(value, BaseTool):
            # It is guarded when it is called, unless the code goes around that.
            if read & {"func", "coroutine", "_run", "_arun"}:
                raise _Unknown(f'calls the function of "{name}"')
        elif isinstance(value, _HARMLESS_VALUES):
            return
        elif isinstance(value, Runnable):
            self._runnable(value, name, read)
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            for item in value.values() if isinstance(value, Mapping) else value:
                self.value(item, name, facts)
        elif isinstance(value, ModuleType):
            self._module(value, name, facts)
        elif isinstance(value, type):
            self._class(value, name, read)
        elif callable(value):
            self._callable(value, name)
        elif facts and hasattr(value, "__dict__"):
            self._attributes(value, facts)
        else:
            raise _Unknown(f'uses "{name}"')

    def _runnable(self, runnable: Runnable[Any, Any], name: str, read: frozenset[str]) -> None:
        graph = (
            getattr(runnable, "graph", None) if type(runnable).__module__ == "mapl_flow.team" else runnable
        )
        if isinstance(graph, Pregel):
            if other := {n for n in read - _HARMLESS_METHODS if inspect.ismethod(getattr(graph, n, None))}:
                raise _Unknown(f"calls .{min(other)}()")
            if not _reaches_a_model([graph]):
                raise _Unknown(f'runs the graph "{name}", in which no model was found')
        elif not isinstance(runnable, BaseChatModel):
            if not type(runnable).__module__.startswith("langchain_core."):
                raise _Unknown(f'uses "{name}"')
            self.value(_parts(runnable), name)
            return
        self.delegates = True

    def _callable(self, value: Any, name: str) -> None:
        if isinstance(value, partial):
            self.value((value.func, *value.args, *value.keywords.values()), name)
        elif isinstance(value, MethodType) and isinstance(value.__self__, Runnable):
            self._runnable(value.__self__, name, frozenset([value.__name__]))
        elif isinstance(value, MethodType):
            self.function(value.__func__, value.__self__)
        elif isinstance(value, FunctionType) and not _is_harmless(value.__globals__.get("__name__", "")):
            self.function(value)
        elif getattr(value, "__name__", "") in _MAKE_AGENTS:
            self.delegates = True
        elif isinstance(value, FunctionType):
            # A library's wrapper does whatever it wraps.
            wrapped = values_used(value)
            self.value(
                [wrapped[key] for key in value.__code__.co_freevars if wrapped.get(key, value) is not value],
                name,
            )
        elif hasattr(value, "cache_info"):
            self.value(value.__wrapped__, name)
        elif not _is_harmless(getattr(value, "__module__", None) or ""):
            raise _Unknown(f'calls "{name}"')

    def _class(self, kind: type, name: str, read: frozenset[str]) -> None:
        if issubclass(kind, BaseChatModel):
            self.delegates = True
        elif _is_harmless(kind.__module__):
            self.known |= read & set(dir(kind))
        elif not (is_dataclass(kind) or is_typeddict(kind) or issubclass(kind, BaseModel | Exception | Enum)):
            raise _Unknown(f'uses "{name}"')
        else:
            for method in (vars(base).get(key) for base in kind.__mro__ for key in (*read, "__post_init__")):
                function = getattr(method, "__func__", method)
                if isinstance(function, FunctionType) and not _is_harmless(function.__module__):
                    self.function(function)

    def _module(self, module: ModuleType, name: str, facts: Facts | None) -> None:
        read = facts.attributes & vars(module).keys() if facts else set()
        self.known |= read
        if _is_harmless(module.__name__) or (module.__name__ == "asyncio" and read <= _HARMLESS_ASYNCIO):
            return
        if not read:
            raise _Unknown(f'uses "{name}"')
        for key in read:
            self.value(vars(module)[key], f"{name}.{key}", facts)

    def _attributes(self, owner: Any, facts: Facts) -> None:
        if (id(facts), id(owner)) in self._seen:
            return
        self._seen.add((id(facts), id(owner)))
        for name in facts.attributes:
            found = inspect.getattr_static(owner, name, None)
            function = found.fget if isinstance(found, property) else found
            if not isinstance(function, FunctionType):
                self.value(getattr(owner, name, None), name, facts)
            elif not _is_harmless(function.__module__):
                self.known.add(name)
                self.function(function, owner)


def _is_harmless(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _HARMLESS


def _parts(runnable: Any) -> list[Any]:
    return [part for name in _PARTS if (part := getattr(runnable, name, None)) is not None]


def _reaches_a_model(found: list[Any]) -> bool:
    """A graph with no model is a workflow, and no agent."""
    seen: set[int] = set()
    for value in found:
        if id(value) in seen or len(seen) > _MOST_OBJECTS or isinstance(value, str | ModuleType):
            continue
        seen.add(id(value))
        kind = value if isinstance(value, type) else type(value)
        if issubclass(kind, BaseChatModel) or (kind is FunctionType and value.__name__ in _MAKE_AGENTS):
            return True
        if isinstance(value, Pregel):
            found += [node.bound for node in value.nodes.values()]
        elif isinstance(value, FunctionType):
            own = not _is_harmless(value.__globals__.get("__name__", ""))
            found += [v for key, v in values_used(value).items() if own or key in value.__code__.co_freevars]
        elif isinstance(value, MethodType):
            found += [value.__func__, value.__self__]
        elif isinstance(value, partial):
            found += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, Mapping | list | tuple):
            found += value.values() if isinstance(value, Mapping) else value
        elif not isinstance(value, type | logging.Logger):
            found += [
                *getattr(value, "__dict__", {}).values(),
                *(_parts(value) if isinstance(value, Runnable) else ()),
            ]
    return False
