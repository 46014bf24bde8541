"""The fingerprint of a value: a hash of it, and of all the user's code and settings that it leads to."""

import ast
import inspect
import linecache
import os
import re
import sys
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, lru_cache, partial, partialmethod, singledispatchmethod
from importlib import import_module
from importlib.util import find_spec, resolve_name
from numbers import Number
from pathlib import Path, PurePath
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from mapl_flow.core.credentials import hide, names_a_key
from mapl_flow.core.process.assignments import Assignment, Assignments, Varies
from mapl_flow.core.process.code_text import Text, closure_of, defaults_of, hash_of, path_of, text_of
from mapl_flow.core.process.declarations import as_declared, as_written, parts_of_type, shown_by
from mapl_flow.core.process.module_sources import tree_in, users_source
from mapl_flow.core.process.object_settings import (
    REFILLS,
    documents_in,
    filled_through,
    is_runnable,
    is_tool,
    schema_hash,
    schemas_in,
    settings_of,
)
from mapl_flow.core.process.outside_reads import OutsideReads
from mapl_flow.core.process.own_code import is_users_file
from mapl_flow.core.records import digest

_SCALARS = (str, PurePath, Number, bytes, date, timedelta, range)
_CONTAINERS = (dict, MappingProxyType, list, tuple, set, frozenset, deque)
_BUILDERS = ("__init__", "__post_init__", "model_post_init")
_MOST_ITEMS_READ_AGAIN = 200
_DEEPEST = 60
_MOST_BITS = 14_000
# By a value's id and how it was read: the value, so that the id stays its own, its hash and its code.
_readings: dict[tuple[int, frozenset[str], Varies], tuple[Any, str, list[Any]]] = {}
# By a loaded module's file and spec, and the ignored settings. The spec is held, as a reload makes a new one.
_assignments: dict[tuple[str, int, frozenset[str]], tuple[Any, Assignments]] = {}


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
    outside: bool = False,
    may_import: bool = True,
) -> Fingerprint:
    """It describes the code that is loaded, and is the same in every process and folder.

    Libraries' code is left out, but for `package`. So are state, such as a cache or a counter, keys, and
    the settings that are `ignored`. `known` may give what is to stand for an object, or else None.
    With `outside`, the files and the environment variables that the code reads count too, and so do the
    docstrings and types of what it makes tools and schemas of. Unless it `may_import`, a module that a
    function imports as it runs counts by its source, whether it is loaded or not.
    """
    state: frozenset[Any] = frozenset()
    root = None
    while True:
        walk = _Walk(ignored, package, known, state, may_import)
        found = walk.whole(value, root)
        # These show only once the code that changes the state, or the module that has the value, is reached.
        if walk.changed <= state and (root or not (root := walk.assignment_of(value))):
            if not (read := walk.read_outside() if outside else None):
                return found
            parts = {**found.parts, **{label: digest(own) for own, label in read.items()}}
            return Fingerprint(digest([found.hash, sorted(read)]), parts)
        state |= walk.changed


class _Walk:
    def __init__(
        self,
        ignored: frozenset[str],
        package: str,
        known: Callable[[Any], Any],
        state: frozenset[Any],
        may_import: bool,
    ) -> None:
        self._ignored, self._package, self._known, self._state = ignored, package, known, state
        self._may_import = may_import
        # The ids of containers, and the places of names, that the code changes as it runs.
        self.changed: set[Any] = set()
        # By id. Each object is held, so that no other gets its id.
        self._seen: MutableMapping[tuple[int, Varies], tuple[Any, Any]] = {}
        self._members_of: dict[int, tuple[Any, Mapping[str, Any]]] = {}
        self._code: list[Any] = []
        self._texts: list[tuple[FunctionType, Text]] = []
        self._overrides: set[str] = set()
        self._named: dict[str, list[Any]] = defaultdict(list)
        self._parts: dict[str, list[Any]] = defaultdict(list)
        self._depth, self._folder, self._varies = 0, "", Varies.NOT

    def whole(self, value: Any, made: Assignment | None) -> Fingerprint:
        said = [self._assigned(value, made)]
        # The list grows meanwhile.
        said += [self._class(one) if isinstance(one, type) else self._function(one) for one in self._code]
        said += sorted(
            {first for function, text in self._running() for first in self._note_state(function, text)}
        )
        return Fingerprint(digest(said), {label: digest(own) for label, own in self._parts.items()})

    def assignment_of(self, value: Any) -> Assignment | None:
        spaces = [one.__globals__ for one, _ in self._texts]
        # A prebuilt agent may lead to none of the user's functions.
        modules = [*sys.modules.values()] if is_runnable(value) else []
        spaces += (vars(one) for one in modules if type(one) is ModuleType and self._holds(one, value))
        for namespace in {id(one): one for one in spaces}.values():
            for (top, name), made in self._assignments_in(namespace).found.items():
                if made.varies and not top and namespace.get(name) is value:
                    return made
        return None

    def _holds(self, module: ModuleType, value: Any) -> bool:
        return id(value) in map(id, [*vars(module).values()]) and self._is_users(module)

    def read_outside(self) -> dict[str, str]:
        """What each file, variable or declaration holds, with its label."""
        objects = [one for one, _ in self._seen.values()]
        # What such an expression has loaded does not show in its value.
        varying = (one.as_function for one, _ in self._seen.values() if type(one) is Assignment)
        found = OutsideReads([*self._running(building=True), *varying], self._named, objects)
        variables = {f"{name}={_portable(one, self._folder)}": f"${name}" for name, one in found.variables()}
        files = {held: f"the file {name}" for name, held in found.files()}
        return variables | files | {own: f"the schema of {name}" for name, own in self._shown(found, objects)}

    def _shown(self, code: OutsideReads, objects: list[Any]) -> Iterator[tuple[str, str]]:
        names, defined = shown_by(code)
        walk: _Walk = self._apart({})
        # A tool, a chain or a graph has its schemas already.
        walk._known = lambda value: is_runnable(value) or None
        for own, node in defined:
            said, named = as_written(node, own.__globals__)
            yield node.name, digest([node.name, said, walk._members(named, own.__globals__)])
        for holder, members in self._members_of.values():
            walk._members({name: members[name] for name in names & members.keys()}, holder)
        for one in objects:
            walk._value(schemas_in(one))
        # The list grows meanwhile, by the classes that annotations name.
        for one in walk._code:
            if declared := as_declared(one):
                whole = isinstance(one, type) and self._apart({}).whole(one, None).hash
                yield one.__name__, digest([walk._value(declared), whole])

    def _running(self, *, building: bool = False) -> Iterator[tuple[FunctionType, Text]]:
        """A constructor, and a setter that nothing calls, make settings and not state.

        With `building`, also the constructors that run when the rest does.
        """
        running = [(function, text) for function, text in self._texts if function.__name__ not in _BUILDERS]
        called = self._overrides.union(*(text.reads for _, text in running))
        for function, text in running:
            *_, outer, name = "", "<locals>", *function.__qualname__.split(".")
            is_method = outer != "<locals>" and not name.endswith("__")
            if not is_method or f".{name}" in called or function is self._code[0]:
                yield function, text
        for function, text in self._texts if building else ():
            *_, kind, name = "", *function.__qualname__.split(".")
            if name in _BUILDERS and not called.isdisjoint((kind, f".{kind}")):
                yield function, text

    def _note_state(self, function: FunctionType, text: Text) -> Iterator[str]:
        """Gives hashes of the expressions that such globals start from."""
        scope, owner = self._members_of[id(function)][1], function.__qualname__.rpartition(".")[0]
        refills = text.fills | _refills(text.node)
        for path in filter(None, text.assigns | refills):
            name, *attributes = path
            # The place and the value of each thing that the path may lead to.
            found: list[tuple[Any, Any]]
            if name in ("self", "cls"):
                known = (one for one, _ in self._members_of.values())
                found = [(None, one) for one in known if owner in (k.__qualname__ for k in _classes_of(one))]
            else:
                found = [(_place(function, name), scope.get(name))]
            for key in attributes:
                owners = [vars(one) if isinstance(one, ModuleType) else one for _, one in found]
                holders = [holder for one in owners for holder in (one, *type(one).__mro__)]
                held = [(one, self._members_of[id(one)][1]) for one in holders if id(one) in self._members_of]
                found = [(_place(one, key), members.get(key)) for one, members in held]
            changed = {place for place, _ in found if place and path in text.assigns}
            changed |= {id(one) for _, one in found if path in text.fills and isinstance(one, _CONTAINERS)}
            changed |= {id(one) for _, value in found if path in refills for one in filled_through(value)}
            self.changed |= changed
            if changed and (made := self._assignments_in(function.__globals__).found.get(("", name))):
                yield from made.hashes

    def _counts(self, name: Any, value: Any) -> bool:
        if not isinstance(name, str):
            return True
        is_key = issubclass(type(value), str | None) and names_a_key(name)
        is_cache = issubclass(type(value), dict) and name.lower().endswith(("cache", "memo"))
        return not (is_key or is_cache or name.lower().lstrip("_") in self._ignored)

    def _members(self, members: Mapping[str, Any], holder: Any = None) -> dict[str, Any]:
        """`holder` is the user's function, class or object that has them, or a module's globals."""
        for name, value in members.items():
            self._named[name].append(value)
        if holder is not None:
            self._members_of[id(holder)] = holder, {**self._members_of.get(id(holder), (0, {}))[1], **members}
        return {
            name: self._assigned(one, self._assignment(holder, name))
            for name, one in sorted(members.items())
            if self._counts(name, one) and _place(holder, name) not in self._state
        }

    def _assignment(self, holder: Any, name: str) -> Assignment | None:
        scopes: list[tuple[dict[str, Any], str]] = []
        if type(holder) is dict:
            scopes = [(holder, "")]
        elif isinstance(holder, FunctionType):
            is_own = name in (*holder.__code__.co_freevars, *holder.__code__.co_varnames)
            scopes = [(holder.__globals__, holder.__code__.co_qualname * is_own)]
        elif holder is not None:
            for kind in filter(self._is_users, _classes_of(holder)):
                scopes.append((getattr(sys.modules.get(kind.__module__), "__dict__", {}), kind.__qualname__))
        found = (self._assignments_in(own).found.get((top.partition(".")[0], name)) for own, top in scopes)
        return next(filter(None, found), None)

    def _assignments_in(self, namespace: dict[str, Any]) -> Assignments:
        file, spec = namespace.get("__file__") or "", namespace.get("__spec__")
        if (key := (file, id(spec), self._ignored)) not in _assignments:
            linecache.checkcache(file)
            # Kept before it is read, as modules may import each other.
            _assignments[key] = spec, (own := Assignments(namespace, self._ignored))
            own.read(lambda module: self._assignments_in(vars(module)) if self._is_users(module) else None)
        return _assignments[key][1]

    def _assigned(self, value: Any, made: Assignment | None) -> Any:
        """What varies counts by the expressions that made it, and by what is steady in it."""
        if not (made and made.varies) or isinstance(value, set | frozenset):
            return self._value(value)
        outer, self._varies = self._varies, Varies.NOT
        said: list[Any] = [made.hashes]
        if (key := (id(made), Varies.NOT)) not in self._seen:
            self._seen[key] = made, None
            read = {name: made.namespace.get(name) for name in made.reads}
            said.append(self._members(read, made.namespace))
        self._varies = max(outer, made.varies)
        said.append(self._value(value))
        self._varies = outer
        return said

    def _value(self, value: Any) -> Any:
        # A method reads the same before and after it is wrapped for recording.
        while type(value) is FunctionType and _origin(value)[0] == "mapl_flow.runtime.wrapping":
            value = value.__wrapped__  # type: ignore[attr-defined]
        kind = type(value)
        if issubclass(kind, Enum):
            return [value.name, self._value(value.value), self._value(kind)]
        if value is None or issubclass(kind, _SCALARS):
            return self._scalar(value)
        if id(value) in self._state:
            return "state"
        if (key := (id(value), self._varies)) not in self._seen and self._depth < _DEEPEST:
            self._seen[key] = value, "itself"
            self._depth += 1
            self._seen[key] = value, digest(self._object(value))
            self._depth -= 1
        return self._seen.get(key, (None, "deep"))[1]

    def _scalar(self, value: Any) -> Any:
        is_text = isinstance(value, str | PurePath)
        # Python refuses to write a very long number in decimal.
        is_long = isinstance(value, int) and value.bit_length() > _MOST_BITS
        text = str(value) if is_text else hex(value) if is_long else repr(value)
        # A time, an id and a temporary folder have digits or slashes. A short number is a setting.
        sign = r"\d{4}" if isinstance(value, Number) else r"[\d/\\]"
        if self._varies is Varies.BY_CHANCE and re.search(sign, text):
            return "chance"
        if is_text and self._varies and os.sep not in text[:3]:
            return digest(sorted(hide(text, ())))
        return _portable(text, self._folder) if is_text else text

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
        if parts := parts_of_type(value):
            # Python's caches take unions that differ only in order for the same.
            ordered = self._sorted(parts) if parts[0] in ("Union", "Literal") else parts
            return [self._value(one) for one in ordered] if parts[1:] else parts[0]
        if issubclass(kind, partial | partialmethod):
            return [self._value(value.func), self._value(value.args), self._members(value.keywords)]
        if issubclass(kind, MethodType | BuiltinMethodType):
            self._overrides.add(f".{value.__name__}")
            return [value.__name__, *map(self._value, (value.__self__, getattr(value, "__func__", None)))]
        if issubclass(kind, property | cached_property):
            return self._value(getattr(value, "fget", None) or value.func)
        if issubclass(kind, singledispatchmethod):
            return self._value(value.dispatcher)
        if kind is FunctionType and isinstance(registry := vars(value).get("registry"), Mapping):
            return self._value(registry)
        own = self._value(kind) if self._is_users(kind) else None
        if not own and (inner := inspect.getattr_static(value, "__wrapped__", None)):
            return self._value(inner if isinstance(inner, FunctionType) else value.__wrapped__)
        if kind is FunctionType:
            return [value.__name__, self._members(closure_of(value))]
        if issubclass(kind, _CONTAINERS):
            return [own, self._container(value)]
        if issubclass(kind, re.Pattern):
            return [self._value(value.pattern), int(value.flags)]
        if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            return self._read_once(value, lambda _: digest(value.tolist()))
        if kind.__name__ in ("DataFrame", "Series") and kind.__module__.partition(".")[0] == "pandas":
            return self._read_once(value, lambda _: digest(value.to_csv()))
        return [own or kind.__name__, self._members(settings_of(value, bool(own)), value if own else None)]

    def _container(self, value: Any) -> Any:
        def read(walk: _Walk) -> str:
            items = list(value)
            if isinstance(value, Mapping) and (documents := documents_in(value)):
                items = walk._sorted(documents)
            elif isinstance(value, Mapping):
                kept = {key: one for key, one in list(value.items()) if walk._counts(key, one)}
                keys = walk._sorted(kept)
                values = [kept[key] for key in keys]
                items = [*keys, *(walk._sorted(values) if walk._varies else values)]
            # Libraries list their tools in the order of a set.
            elif walk._varies or isinstance(value, set | frozenset) or all(map(is_tool, items)):
                items = walk._sorted(items)
            return digest([walk._value(item) for item in items])

        # An empty one is a cache, whoever fills it. A large one is a table, too slow to read for each run.
        is_cache = isinstance(value, defaultdict) or not (len(value) or isinstance(value, tuple | frozenset))
        is_read = (id(value), self._ignored, self._varies) in _readings
        if is_cache or is_read or len(value) > _MOST_ITEMS_READ_AGAIN:
            return self._read_once(value, read)
        return read(self)

    def _sorted(self, items: Iterable[Any]) -> list[Any]:
        def content(item: Any) -> str:
            if isinstance(item, _SCALARS):
                return str(self._scalar(item))
            walk: _Walk = self._apart(ChainMap({}, self._seen))
            return digest([walk._value(item), [one.__qualname__ for one in walk._code]])

        return sorted(items, key=content)

    def _apart(self, seen: MutableMapping[tuple[int, Varies], tuple[Any, Any]]) -> "_Walk":
        walk = _Walk(self._ignored, self._package, self._known, self._state, self._may_import)
        walk._folder, walk._depth, walk._varies, walk._seen = self._folder, self._depth, self._varies, seen
        return walk

    def _read_once(self, value: Any, read: Callable[["_Walk"], Any]) -> Any:
        """As it was when this process first saw it. Only the code in it is followed again."""
        if (key := (id(value), self._ignored, self._varies)) not in _readings:
            walk: _Walk = self._apart({(id(value), self._varies): (value, "itself")})
            _readings.setdefault(key, (value, read(walk), walk._code))
        _, said, code = _readings[key]
        return [said, [self._value(one) for one in code]]

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        text, file = text_of(code, self._ignored), Path(code.co_filename)
        self._texts.append((function, text))
        self._folder = str(file.parent)
        self._parts[f"{function.__qualname__.replace('<locals>.', '')} in {file.name}"].append(text.hash)
        outer = ChainMap(closure_of(function), function.__globals__)
        scope = {name: outer[name] for name in text.reads if name in outer and not name.endswith("__")}
        scope |= defaults_of(function)
        said = self._members(scope, function)
        for name, own in said.items():
            if issubclass(type(scope[name]), str | Number):
                self._parts[f"{name} in {file.name}"] = [own]
        imported = [*self._imported(function, text)]
        said |= {f"import {number}": one for number, one in enumerate(imported) if type(one) is str}
        modules: list[Any] = [*(scope.get(name) for name in said), *imported]
        attributes = {name: one for name, one in vars(function).items() if f".{name}" in text.reads}
        taken = [self._module(one, text, set()) for one in modules if issubclass(type(one), ModuleType)]
        return [text.hash, said, taken, self._members(attributes, function)]

    def _imported(self, function: FunctionType, text: Text) -> Iterator[ModuleType | str]:
        """The user's modules that it imports as it runs. They must count the same before its first call."""
        for level, name in text.imports:
            # What cannot be imported fails the function itself, with a better error.
            with suppress(Exception):
                whole = resolve_name("." * level + name, function.__globals__.get("__package__"))
                top = whole.partition(".")[0]
                if not self._may_import:
                    yield from (
                        hash_of(tree_in(file), self._ignored) for file in [users_source(whole)] if file
                    )
                elif self._is_users(sys.modules.get(top) or find_spec(top)):
                    yield import_module(whole)

    def _module(self, module: ModuleType, text: Text, within: set[str]) -> Any:
        """Only what the function takes from it."""
        if module.__name__ in within or not self._is_users(module):
            return None
        taken = {
            name: value
            for name, value in sorted(vars(module).items())
            if (f".{name}" in text.reads or "getattr" in text.reads) and not name.endswith("__")
        }
        inner = (one for one in taken.values() if isinstance(one, ModuleType))
        return [
            self._members(taken, vars(module)),
            [self._module(one, text, within | {module.__name__}) for one in inner],
        ]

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
            members["(schema)"] = schema_hash(kind)
        if inspect.getattr_static(kind, "__dataclass_fields__", None):
            # Versions of Python differ in what MISSING is.
            factories = (field.default_factory for field in fields(kind))
            members["(factories)"] = tuple(None if one is MISSING else one for one in factories)
        return [kind.__name__, [self._value(base) for base in kind.__bases__], self._members(members, kind)]

    def _is_users(self, value: Any) -> bool:
        name, file = _origin(value)
        if name == "builtins" and isinstance(value, type):
            # A class that `exec` made says that it is built in.
            return FunctionType in map(type, vars(value).values())
        return is_users_file(name.partition(".")[0], file, self._package)


@lru_cache(maxsize=4096)
def _refills(node: ast.AST | None) -> frozenset[tuple[str, ...]]:
    methods = (one for one in (ast.walk(node) if node else ()) if isinstance(one, ast.Attribute))
    paths = (path_of(one.value) for one in methods if REFILLS.fullmatch(one.attr))
    # A retriever stands for its store.
    return frozenset(path[:-1] if path[1:][-1:] == ("vectorstore",) else path for path in paths)


def _origin(value: Any) -> tuple[str, str]:
    """The module and the file of a function, a class, a module or a module's spec."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", ""), value.__code__.co_filename
    if isinstance(value, type):
        return value.__module__, getattr(sys.modules.get(value.__module__), "__file__", None) or ""
    if isinstance(value, ModuleType):
        return value.__name__, vars(value).get("__file__") or next(iter(vars(value).get("__path__", ())), "")
    return value.name, value.origin or next(iter(value.submodule_search_locations))


def _classes_of(value: Any) -> tuple[type, ...]:
    """Those of an object, or of a class with itself."""
    return (value if isinstance(value, type) else type(value)).__mro__


def _place(holder: Any, name: str) -> Any:
    """What a name in a function, a module or an object stands for, so that others' uses of it can be told."""
    if not isinstance(holder, FunctionType) or name in vars(holder):
        return id(holder), name
    if name in holder.__code__.co_freevars and holder.__closure__:
        return id(holder.__closure__[holder.__code__.co_freevars.index(name)])
    return id(holder.__globals__), name


@lru_cache(maxsize=4096)
def _portable(text: str, folder: str) -> str:
    """Without any key, and without the place of the user's project if it is a path within that."""
    for up, base in enumerate([Path(folder), *Path(folder).parents[:2]] if os.sep in text[:3] else ()):
        if len(base.parts) > 2 and (text + os.sep).startswith(f"{base}{os.sep}"):
            return "../" * up + text.removeprefix(str(base))
    return digest(hide(text, ()))
