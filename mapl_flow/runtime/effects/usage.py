"""What some of the app's code may run, use and change. It is read by its names, and none of it is run."""

import ast
import asyncio
import gc
import inspect
import io
import queue
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import resolve_name
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.stores import InMemoryBaseStore
from langchain_core.vectorstores import VectorStore
from langgraph.store.base import BaseStore

from mapl_flow.core.process.code_text import FILLS, defaults_of, text_of
from mapl_flow.runtime.effects.changes import Change, Name, changed_names, names_of, not_live_nodes
from mapl_flow.runtime.effects.chosen_code import modules_chosen_in, names_made_in
from mapl_flow.runtime.effects.code_values import enter, function_of
from mapl_flow.runtime.effects.reach import (
    MOST_OBJECTS,
    MOST_OF_ONE,
    dictionaries_of,
    gives_annotations,
    held_by,
    is_a_librarys,
    is_apps_function,
)
from mapl_flow.runtime.effects.sketches import Sketches

# A container's id, the id of what holds a variable and its name there, or the name of what is yet to be made.
Thing = int | tuple[int, str] | Name
Kind = TypeVar("Kind")
MAKING = ("__init__", "__post_init__")
# More objects than this are data, such as documents.
_MOST_OF_A_CLASS = 100
_CONTAINERS = (MutableSequence, MutableMapping, MutableSet)
_DECLARING = ("__dataclass_fields__", "__pydantic_fields__")
_STORES = (BaseChatMessageHistory, VectorStore, BaseStore, InMemoryBaseStore, queue.Queue)


class Usage:
    """An attribute of one of the app's objects counts once any code that counts has its name."""

    def __init__(self, starts: Iterable[Any], but: Iterable[Any] = (), *, is_live: bool) -> None:
        self.nodes: dict[CodeType, list[ast.AST]] = {}
        # Those of the app's objects that exist, each with one such object.
        self.methods: dict[CodeType, Any] = {}
        # The names of the app's classes that have each method.
        self.classes: dict[CodeType, set[str]] = defaultdict(set)
        # Those whose objects are kept with no word of it where they are made, as a singleton is.
        self.self_keeping = set[str]()
        # The attributes that those classes declare, and by method the containers of its class.
        self.fields = set[str]()
        self.class_containers: dict[CodeType, set[str]] = defaultdict(set)
        self._sketches = Sketches()
        self._is_live, self._seen = is_live, set(map(id, but := list(but)))
        self._skipped = {text_of(one.__code__).node for one in but if type(one) is FunctionType}
        # For each name: the variables that it may stand for, with their values.
        self._values: dict[Name, list[tuple[Thing, Any]]] = defaultdict(list)
        self._attributes: dict[str, list[tuple[Thing, Any]]] = defaultdict(list)
        self._names: dict[CodeType, set[Name]] = {}
        # As `send = outbox.append` is.
        self._bound: list[Any] = []
        # By a class's id.
        self._slots: dict[int, list[tuple[str, Any]]] = {}
        self._counts = Counter[int]()
        self._found = deque(starts)
        self._kept: list[Any] = []
        # Each object whose attribute is chosen as the code runs, with how that one's name begins.
        self._chosen: list[tuple[list[Name], str]] = []
        self._modules: list[ModuleType] = []
        while self._found:
            if id(one := self._found.popleft()) not in self._seen and not gives_annotations(one):
                self._seen.add(id(one))
                self._kept.append(one)
                self._visit(one)
            if not self._found:
                self._read_chosen()

    def used(self, codes: Collection[CodeType] | None = None) -> set[Thing]:
        """By these of its functions, or by any."""
        names = self._values if codes is None else {one for code in codes for one in self._names[code]}
        variables = [one for name in names for one in self._values.get(name, ())]
        values = self._kept if codes is None else [value for _, value in variables]
        return {place for place, _ in variables} | set(map(id, containers_in(values)))

    def named(self, names: Iterable[tuple[CodeType, str]]) -> set[int]:
        """The containers and events that a variable of that function's stands for, or an attribute."""
        keys = (key for code, name in names for key in ((code, name), (None, name)))
        kinds = (*_CONTAINERS, threading.Event, asyncio.Event)
        return {id(one) for one in self.values_of(keys) if issubclass(type(one), kinds)}

    def containers_of(self, names: Iterable[Name]) -> set[int]:
        """With the objects that hold items as those do."""
        return {id(one) for one in self.values_of(names) if _holds_items(type(one))}

    def all_nodes(self) -> Iterator[tuple[CodeType, ast.AST]]:
        return ((code, one) for code, nodes in self.nodes.items() for one in nodes)

    def names(self) -> Collection[Name]:
        return self._values.keys()

    def functions(self) -> Iterator[FunctionType]:
        return filter(is_apps_function, self._kept)

    def objects(self, kind: type[Kind]) -> Iterator[Kind]:
        return (one for one in self._kept if issubclass(type(one), kind))

    def places_of(self, names: Iterable[Name]) -> set[Thing]:
        return {place for name in names for place, _ in self._values.get(name, ())}

    def values_of(self, names: Iterable[Name]) -> list[Any]:
        return [value for name in names for _, value in self._values.get(name, ())]

    def changed(self, codes: Collection[CodeType]) -> Iterator[tuple[Thing, str, Change]]:
        """By these of its functions. Each comes with its name."""
        for method in self._bound:
            yield id(method.__self__), method.__qualname__, Change.OTHER
        for name, change in changed_names(self.nodes, codes):
            # A container of the app's own class may change itself.
            owner = self.methods.get(name[0]) if name[0] and name[1] == "self" else None
            if issubclass(type(owner), _CONTAINERS) and change in (Change.IN_PLACE, Change.OTHER):
                yield from ((id(one), type(one).__name__, change) for one in self.objects(type(owner)))
            for place, value in self._values.get(name, ()):
                # The change may be to a part, as in `outbox[user].append(mail)`.
                is_whole = change is Change.TOUCHED or (
                    change is Change.ADDED and issubclass(type(value), list | deque)
                )
                parts = [value] if is_whole else containers_in([value])
                things = [place] if change is Change.ASSIGNED else map(id, parts)
                yield from ((thing, name[1], change) for thing in things)

    def _visit(self, one: Any) -> None:
        if is_apps_function(one):
            self._visit_function(one)
        elif type(one) is FunctionType:
            # A library's decorator may hold one of the app's.
            self._found += one.__closure__ or ()
        elif type(one) is BuiltinMethodType:
            self._bound += [one] * (one.__name__ in FILLS and issubclass(type(one.__self__), _CONTAINERS))
            self._found.append(one.__self__)
        elif type(one) is not FrameType and not is_a_librarys(one):
            if type(one) is partial and (entered := enter(one, (), {})):
                for name, holder in entered[1].items():
                    self._values[entered[0], name].append(((id(holder), name), holder.get(name)))
            if (
                type(one) is defaultdict
                and isinstance(one.default_factory, type)
                and _is_apps(one.default_factory)
            ):
                self.self_keeping.add(one.default_factory.__name__)
            is_apps = _is_apps(one)
            self._visit_attributes(one, is_apps)
            if (not is_apps or issubclass(type(one), _CONTAINERS)) and len(self._seen) < MOST_OBJECTS:
                self._found += held_by(one)

    def _visit_function(self, function: FunctionType) -> None:
        code, text = function.__code__, text_of(function.__code__)
        nodes = self.nodes[code] = list(
            text.nodes() if self._is_live else not_live_nodes(text, self._skipped)
        )
        said = {getattr(one, key, None) for one in nodes for key in ("id", "attr", "name")}
        names = {*text.reads, *(path[0] for path in text.assigns if len(path) == 1)}
        names |= {f".{one.attr}" for one in nodes if isinstance(one, ast.Attribute)}
        names = {name for name in names if name.lstrip(".") in said or not text.node}
        for owner, start in names_made_in(nodes):
            if owner is None:
                names |= {name for name in list(function.__globals__) if name.startswith(start)}
            else:
                self._chosen.append((names_of(owner, code), start))
        own = {name: ((id(function.__globals__), name), function.__globals__.get(name)) for name in names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                own |= {name: ((id(cell), name), cell.cell_contents)} if name in names else {}
        for name, value in defaults_of(function).items():
            own[name] = (id(function), name), value
        self._names[code] = {(None, name[1:]) if name[0] == "." else (code, name) for name in own}
        for name, variable in own.items():
            if name[0] == ".":
                self._read(name[1:])
            else:
                self._values[code, name].append(variable)
                self._found.appendleft(variable[1])
        # As `getattr(self, "flush")` does, whatever its object is.
        for node in nodes if names & {"getattr", "setattr"} else ():
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._read(node.value)
        for level, name in text.imports:
            with suppress(ImportError):
                module = resolve_name("." * level + name, function.__globals__.get("__package__"))
                self._found.append(self._sketches.module(module))
        self._modules += (modules := [*modules_chosen_in(function), *self._sketches.chosen_in(function)])
        self._found += modules

    def _visit_attributes(self, owner: Any, is_apps: bool) -> None:
        is_class = issubclass(type(owner), type)
        kind = owner if is_class else type(owner)
        if is_apps and id(kind) not in self._slots:
            self._visit_class(kind)
        if is_class:
            self._found += (vars(one).get(name) for one in kind.__mro__ for name in MAKING)
            return
        self._counts[id(kind)] += 1
        if is_apps and self._counts[id(kind)] == 1:
            self.methods |= dict.fromkeys(_codes_of(kind), owner)
        if self._counts[id(kind)] <= _MOST_OF_A_CLASS:
            for name, slot in self._slots.get(id(kind), ()):
                with suppress(AttributeError):
                    self._offer(name, owner, slot.__get__(owner))
            for held in dictionaries_of(owner):
                for name, value in list(held.items()):
                    self._offer(name, held, value)

    def _visit_class(self, kind: type) -> None:
        self._slots[id(kind)] = slots = list[tuple[str, Any]]()
        own = [vars(base) for base in kind.__mro__ if not is_a_librarys(base)]
        held = {
            name for one in own for name, value in list(one.items()) if issubclass(type(value), _CONTAINERS)
        }
        for code in _codes_of(kind):
            self.classes[code].add(kind.__name__)
            self.class_containers[code] |= held
        self.fields.update(name for one in own for key in _DECLARING for name in one.get(key, ()))
        makers = (function_of(kind.__new__), function_of(type(kind).__call__))
        if any(map(_stores_in_class, filter(None, makers))):
            self.self_keeping.add(kind.__name__)
        inherited = {name for one in kind.__mro__ if is_a_librarys(one) for name in vars(one)}
        for base in (one for one in kind.__mro__ if not is_a_librarys(one)):
            for name, value in list(vars(base).items()):
                slots += [(name, value)] * inspect.ismemberdescriptor(value)
                self._offer(name, base, value)
                # Python and libraries call these with no word of it in the app.
                if callable(value) and (name[:2] == "__" or name in inherited) and name not in MAKING:
                    self._found.append(value)

    def _offer(self, name: str, holder: Any, value: Any) -> None:
        self._attributes[name].append(((id(holder), name), value))
        if (None, name) in self._values:
            self._read(name)

    def _read_chosen(self) -> None:
        """An object with no known value may be a method's own, or a module that was chosen."""
        for names, start in self._chosen:
            own = [self.methods[code] for code, name in names if name == "self" and code in self.methods]
            for owner in filter(_is_apps, own or self.values_of(names) or self._modules):
                for name in dir(owner):
                    if name.startswith(start) and not name.startswith("__"):
                        self._read(name)

    def _read(self, name: str) -> None:
        new = self._attributes.pop(name, [])
        self._values[None, name] += new
        self._found.extendleft(value for _, value in new)


def _holds_items(kind: type) -> bool:
    has_items = any(
        name in vars(one) for one in kind.__mro__ for name in ("__len__", "__setitem__", "__next__")
    )
    return issubclass(kind, _STORES) or (
        has_items and not issubclass(kind, str | bytes | tuple | frozenset | io.IOBase)
    )


def _stores_in_class(function: FunctionType) -> bool:
    text = text_of(function.__code__)
    return any(
        len(path) == 2 and path[0] == function.__code__.co_varnames[0] for path in text.fills | text.assigns
    )


def _is_apps(value: Any) -> bool:
    return not is_a_librarys(value if issubclass(type(value), type | ModuleType) else type(value))


def _codes_of(kind: type) -> Iterator[CodeType]:
    members = (one for base in kind.__mro__ for one in list(vars(base).values()))
    within = {classmethod: "__func__", staticmethod: "__func__", property: "fget", cached_property: "func"}
    functions = (
        function_of(getattr(one, within[type(one)]) if type(one) in within else one) for one in members
    )
    return (one.__code__ for one in functions if one)


def containers_in(values: Iterable[Any]) -> Iterator[Any]:
    """Those among them, and those that these hold."""
    found, seen = list(values), set()
    # The list grows meanwhile.
    for one in found:
        if id(one) not in seen and issubclass(type(one), (*_CONTAINERS, tuple)):
            seen.add(id(one))
            yield from () if issubclass(type(one), tuple) else [one]
            found += gc.get_referents(one)[:MOST_OF_ONE] if len(found) < MOST_OBJECTS else ()
