"""The fingerprint of a value: a hash of it, and of all the user's code and settings that it leads to."""

import inspect
import os
import re
import sys
import sysconfig
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, is_dataclass
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, lru_cache, partial, partialmethod
from importlib import import_module
from importlib.util import find_spec, resolve_name
from numbers import Number
from pathlib import Path, PurePath
from string import Template
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from mapl_flow.core.credentials import hide, names_a_key
from mapl_flow.core.process.code_text import Text, text_of
from mapl_flow.core.records import digest

# How a model is reached, which changes none of its answers.
PLUMBING = frozenset(
    (
        *("api_key", "api_base", "base_url", "served_by", "openai_api_base", "anthropic_api_url"),
        *("timeout", "request_timeout", "default_request_timeout", "max_retries", "max_concurrency"),
        *("headers", "default_headers", "extra_headers", "callbacks", "verbose"),
    )
)
# Of a library's objects, also what changes as they are used: a message's id, and a fake model's place.
_NOT_SETTINGS = PLUMBING | {"id", "i", "metadata", "tags", "cache"}
_OURS = ("mapl_flow", "mapl_graphs", "mapl_trainers")
_SCALARS = (str, PurePath, Number, bytes, date, timedelta, range)
_BAGS = (SimpleNamespace, Namespace, Template)
_CONTAINERS = (dict, MappingProxyType, list, tuple, set, frozenset, deque)
_BUILDERS = ("__init__", "__post_init__", "model_post_init")
_MOST_ITEMS_READ_AGAIN = 200
_DEEPEST = 60
# By a value's id and the ignored settings: the value, so that the id stays its own, its hash and its code.
_readings: dict[tuple[int, frozenset[str]], tuple[Any, str, list[Any]]] = {}


@dataclass(frozen=True)
class Fingerprint:
    """`parts` has a hash for each of the user's functions and globals alone, to say which one changed."""

    hash: str
    parts: Mapping[str, str]


def fingerprint(
    value: Any,
    *,
    ignored: frozenset[str] = frozenset({"api_key"}),
    package: str = "",
    known: Callable[[Any], Any] = lambda _: None,
) -> Fingerprint:
    """It describes the code that is loaded, and is the same in every process and folder.

    Libraries' code is left out, but for `package`. So are state, such as a cache or a counter, keys, and
    the settings that are `ignored`. `known` may give what is to stand for an object, or else None.
    """
    state: frozenset[Any] = frozenset()
    while True:
        walk = _Walk(ignored, package, known, state)
        found = walk.whole(value)
        # What is state shows only once the code that changes it has been reached.
        if (changed := walk.changed()) <= state:
            return found
        state |= changed


class _Walk:
    def __init__(
        self, ignored: frozenset[str], package: str, known: Callable[[Any], Any], state: frozenset[Any]
    ) -> None:
        self._ignored, self._package, self._known, self._state = ignored, package, known, state
        # By id. Each object is held, so that no other gets its id.
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._code: list[Any] = []
        self._texts: list[tuple[FunctionType, Text]] = []
        self._overrides: set[str] = set()
        self._parts: dict[str, list[Any]] = defaultdict(list)
        self._depth, self._folder = 0, ""

    def whole(self, value: Any) -> Fingerprint:
        said = [self._value(value)]
        # The list grows meanwhile.
        said += [self._class(one) if isinstance(one, type) else self._function(one) for one in self._code]
        return Fingerprint(digest(said), {label: digest(own) for label, own in self._parts.items()})

    def changed(self) -> frozenset[Any]:
        """What the code changes as it runs. A constructor, and a setter that nothing calls, make settings."""
        running = [(function, text) for function, text in self._texts if function.__name__ not in _BUILDERS]
        called = self._overrides.union(*(text.reads for _, text in running))
        found = set()
        for function, text in running:
            *_, outer, name = "", "<locals>", *function.__qualname__.split(".")
            if (
                outer == "<locals>"
                or name.endswith("__")
                or f".{name}" in called
                or function is self._code[0]
            ):
                found |= {("assigned", _place(function, name)) for name in text.assigns}
                found |= {("filled", _place(function, name)) for name in text.fills}
        return frozenset(found)

    def _member(self, value: Any, place: Any) -> Any:
        if ("assigned", place) in self._state:
            return "state"
        if ("filled", place) in self._state and isinstance(value, _CONTAINERS):
            return "state"
        return self._value(value)

    def _counts(self, name: Any, value: Any) -> bool:
        if not isinstance(name, str):
            return True
        is_key = isinstance(value, str | None) and names_a_key(name)
        return not (is_key or name.lower().lstrip("_") in self._ignored)

    def _members(self, members: Mapping[str, Any], *, of_users: bool = False) -> dict[str, Any]:
        own = ((name, one) for name, one in sorted(members.items()) if self._counts(name, one))
        found = {name: self._member(one, f".{name}" if of_users else None) for name, one in own}
        return {name: said for name, said in found.items() if said != "state"}

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Enum):
            return [value.name, self._value(value.value), self._value(kind)]
        if issubclass(kind, str | PurePath):
            return _portable(str(value), self._folder)
        if value is None or issubclass(kind, _SCALARS):
            return repr(value)
        if id(value) not in self._seen and self._depth < _DEEPEST:
            self._seen[id(value)] = value, "itself"
            self._depth += 1
            self._seen[id(value)] = value, digest(self._object(value))
            self._depth -= 1
        return self._seen.get(id(value), (None, "deep"))[1]

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if (stand_in := self._known(value)) is not None:
            return self._value(stand_in)
        if issubclass(kind, type | FunctionType) and self._is_users(value):
            self._code.append(value)
            self._folder = self._folder or str(Path(_origin(value)[1]).parent)
            return ["code", len(self._code)]
        if issubclass(kind, type | ModuleType):
            return value.__name__
        if issubclass(kind, partial | partialmethod):
            return [self._value(value.func), self._value(value.args), self._members(value.keywords)]
        if issubclass(kind, MethodType | BuiltinMethodType):
            self._overrides.add(f".{value.__name__}")
            return [
                value.__name__,
                self._value(value.__self__),
                self._value(getattr(value, "__func__", None)),
            ]
        if issubclass(kind, property | cached_property):
            return self._value(getattr(value, "fget", None) or value.func)
        own = self._value(kind) if self._is_users(kind) else None
        if not own and (inner := inspect.getattr_static(value, "__wrapped__", None)):
            return self._value(inner if isinstance(inner, FunctionType) else value.__wrapped__)
        if kind is FunctionType:
            return [value.__name__, self._members(dict(_closure(value)))]
        if issubclass(kind, _CONTAINERS):
            return [own, self._container(value)]
        if issubclass(kind, re.Pattern):
            return [self._value(value.pattern), int(value.flags)]
        if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            return self._read_once(value, lambda _: digest(value.tolist()))
        return [own or kind.__name__, self._members(_attributes(value, bool(own)), of_users=bool(own))]

    def _container(self, value: Any) -> Any:
        def read(walk: _Walk) -> str:
            if isinstance(value, Mapping):
                items = sorted(value.items(), key=lambda item: _order(item[0]))
                return digest([[walk._value(k), walk._value(v)] for k, v in items if walk._counts(k, v)])
            items = sorted(value, key=_order) if isinstance(value, set | frozenset) else list(value)
            return digest([walk._value(item) for item in items])

        # An empty one is a cache, whoever fills it. A large one is a table, too slow to read for each run.
        is_cache = isinstance(value, defaultdict) or not (len(value) or isinstance(value, tuple | frozenset))
        if is_cache or len(value) > _MOST_ITEMS_READ_AGAIN or (id(value), self._ignored) in _readings:
            return self._read_once(value, read)
        return read(self)

    def _read_once(self, value: Any, read: Callable[["_Walk"], str]) -> Any:
        """As it was when this process first saw it. Only the code in it is followed again."""
        if (key := (id(value), self._ignored)) not in _readings:
            walk = _Walk(self._ignored, self._package, self._known, frozenset())
            walk._folder, walk._depth, walk._seen = self._folder, self._depth, {id(value): (value, "itself")}
            _readings.setdefault(key, (value, read(walk), walk._code))
        _, said, code = _readings[key]
        return [said, [self._value(one) for one in code]]

    def _function(self, function: FunctionType) -> Any:
        text = text_of(function.__code__, self._ignored)
        self._texts.append((function, text))
        file = Path(function.__code__.co_filename)
        self._folder = str(file.parent)
        self._parts[f"{function.__qualname__.replace('<locals>.', '')} in {file.name}"].append(text.hash)
        outer, names = dict(_closure(function)), sorted(text.reads)
        said = {}
        for name in names:
            value = outer.get(name, function.__globals__.get(name, MISSING))
            if value is MISSING or name.endswith("__") or not self._counts(name, value):
                continue
            if isinstance(value, ModuleType):
                said[name] = self._module(value, text, set())
            elif (source := text.clocked.get(name)) and name not in outer and isinstance(value, _SCALARS):
                said[name] = source.hash
                names += sorted(source.reads.difference(names))
            else:
                said[name] = self._member(value, _place(function, name))
                if isinstance(value, str | Number):
                    self._parts[f"{name} in {file.name}"] = [said[name]]
        imported = [self._module(module, text, set()) for module in self._imported(function, text)]
        arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = dict(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        return [text.hash, said, imported, self._members(defaults)]

    def _imported(self, function: FunctionType, text: Text) -> Iterator[ModuleType]:
        """The user's modules that it imports as it runs. They must count the same before its first call."""
        for level, name in text.imports:
            # What cannot be imported fails the function itself, with a better error.
            with suppress(Exception):
                whole = resolve_name("." * level + name, function.__globals__.get("__package__"))
                top = whole.partition(".")[0]
                if self._is_users(sys.modules.get(top) or find_spec(top)):
                    yield import_module(whole)

    def _module(self, module: ModuleType, text: Text, within: set[str]) -> Any:
        """Only what the function takes from it."""
        if module.__name__ in within:
            return None
        if not self._is_users(module):
            return module.__name__
        said = {}
        for name, value in sorted(vars(module).items()):
            is_taken = f".{name}" in text.reads or "getattr" in text.reads
            if is_taken and not name.endswith("__") and self._counts(name, value):
                if isinstance(value, ModuleType):
                    said[name] = self._module(value, text, within | {module.__name__})
                elif f".{name}" not in text.assigns | (
                    text.fills if isinstance(value, _CONTAINERS) else set()
                ):
                    said[name] = self._member(value, (id(vars(module)), name))
        return said

    def _class(self, kind: type) -> Any:
        members, theirs = {}, [base for base in kind.__mro__[1:] if not self._is_users(base)]
        for name, value in vars(kind).items():
            code = getattr(inspect.unwrap(value), "__code__", None) if callable(value) else None
            # Python and its libraries add members such as __eq__ and _abc_impl, which vary by version.
            is_written = (
                code and code.co_qualname.endswith(f"{kind.__name__}.{name}") and "__annot" not in name
            )
            if is_written or not (name.endswith("_") or name.startswith("_abc") or issubclass(kind, Enum)):
                members[name] = value
            if any(hasattr(base, name) for base in theirs):
                self._overrides.add(f".{name}")
        if issubclass(kind, Enum):
            members |= {name: one.value for name, one in kind.__members__.items()}
        if issubclass(kind, BaseModel):
            members["(schema)"] = _schema(kind)
        if is_dataclass(kind):
            members["(factories)"] = tuple(field.default_factory for field in fields(kind))
        return [
            kind.__name__,
            [self._value(base) for base in kind.__bases__],
            self._members(members, of_users=True),
        ]

    def _is_users(self, value: Any) -> bool:
        name, file = _origin(value)
        if name == "builtins" and isinstance(value, type):
            # A class that `exec` made says that it is built in.
            return FunctionType in map(type, vars(value).values())
        return _is_users_file(name.partition(".")[0], file, self._package)


def _origin(value: Any) -> tuple[str, str]:
    """The module and the file of a function, a class, a module or a module's spec."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", ""), value.__code__.co_filename
    if isinstance(value, type):
        return value.__module__, getattr(sys.modules.get(value.__module__), "__file__", None) or ""
    if isinstance(value, ModuleType):
        return value.__name__, vars(value).get("__file__") or next(iter(vars(value).get("__path__", ())), "")
    return value.name, value.origin or next(iter(value.submodule_search_locations))


@lru_cache(maxsize=4096)
def _is_users_file(top: str, file: str, package: str) -> bool:
    if top in _OURS:
        return False
    if re.search(r"[/\\](site|dist)-packages[/\\]", file):
        return top == package
    if Path(file).is_absolute():
        return not file.startswith(sysconfig.get_path("stdlib") + os.sep)
    # With no file, it was typed in, or else is compiled into Python or a library.
    return top not in sys.modules or top == "__main__" or top.startswith("mapl_flow_user_")


def _attributes(value: Any, is_users: bool) -> dict[str, Any]:
    """An object's settings. Most objects of libraries, such as a client or a lock, have none that count."""
    kind = type(value)
    # By their names, so that what only reads a store need not import LangGraph.
    family = {base.__name__ for base in kind.__mro__ if base.__module__.startswith(("lang", "deepagents"))}
    if "Pregel" in family:
        return _graph(value)
    if kind.__module__ == "mapl_flow.teams.team":
        return {"graph": value.graph, "agents": value.agents}
    if issubclass(kind, BaseModel):
        found = {name: one for name, one in vars(value).items() if is_users or name in value.model_fields_set}
        private = value.__pydantic_private__ or {}
        # An agent keeps litellm's arguments there.
        found |= private if is_users else private.get("_others", {})
    elif (
        is_users or is_dataclass(kind) or issubclass(kind, _BAGS) or family & {"Runnable", "AgentMiddleware"}
    ):
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
        found = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    else:
        return {}
    if "BaseTool" in family:
        # An argument that is injected may have a type with no schema.
        with suppress(Exception):
            found["args_schema"] = digest(value.args)
    if "ToolNode" in family:
        found["tools"] = value.tools_by_name
    return {
        name: one
        for name, one in found.items()
        if not (name.endswith("__") or isinstance(getattr(kind, name, None), cached_property))
        if (is_users or not name.startswith("_")) and not (family and name in _NOT_SETTINGS)
    }


def _graph(graph: Any) -> dict[str, Any]:
    """Not its checkpointer, store, cache or retries."""
    found = {f"node {name}": node.bound for name, node in graph.nodes.items()}
    found |= {
        f"reducer {name}": one.operator for name, one in graph.channels.items() if hasattr(one, "operator")
    }
    found["settings"] = tuple(sorted((graph.config or {}).get("configurable", {}).items()))
    found["interrupts"] = str(graph.interrupt_before_nodes), str(graph.interrupt_after_nodes)
    if builder := getattr(graph, "builder", None):
        found["edges"] = frozenset(builder.edges | builder.waiting_edges)
        found["state"] = builder.state_schema, builder.context_schema
        for node, branches in builder.branches.items():
            found |= {f"branch {node} {name}": (one.path, one.ends) for name, one in branches.items()}
    return found


def _place(function: FunctionType, name: str) -> Any:
    """What a name in a function stands for, so that other functions' uses of it can be told."""
    if name.startswith("."):
        return name
    if name in function.__code__.co_freevars and function.__closure__:
        return id(function.__closure__[function.__code__.co_freevars.index(name)])
    return id(function.__globals__), name


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield name, cell.cell_contents


def _order(value: Any) -> str:
    return getattr(value, "__qualname__", None) or repr(value)


@lru_cache(maxsize=4096)
def _portable(text: str, folder: str) -> str:
    """Without any key, and without the place of the user's project if it is a path within that."""
    for up, base in enumerate([Path(folder), *Path(folder).parents[:2]] if os.sep in text[:3] else ()):
        if len(base.parts) > 2 and (text + os.sep).startswith(f"{base}{os.sep}"):
            return "../" * up + text.removeprefix(str(base))
    return digest(hide(text, ()))


@lru_cache(maxsize=256)
def _schema(kind: type[BaseModel]) -> str:
    """A model is shown the descriptions in it."""
    with suppress(Exception):
        return digest(kind.model_json_schema())
    return ""
