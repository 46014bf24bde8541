"""The files and environment variables that the user's functions read, as far as their text shows."""

# The paths here are patterns, and any text may be taken for one.
# ruff: noqa: PTH100, PTH109, PTH111, PTH116, PTH118, PTH119, PTH120, PTH123, PTH207

import ast
import glob
import hashlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from functools import lru_cache
from itertools import islice, product
from pathlib import PurePath
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from mapl_flow.core.credentials import names_a_key
from mapl_flow.core.process.code_text import Text, path_of
from mapl_flow.core.process.object_settings import files_read_by, template_folders

# In a path: a part that differs from task to task, and one that the run being scored has made.
_ANY, _OF_THE_RUN = "*", "\0"
_READERS = re.compile(r"open|read|read_\w+|load\w*|genfromtxt|from_file|parse|\w+Loader")
_WRITERS = re.compile(r"write_\w+|to_\w+|save\w*|dump|touch|unlink|remove|rename|replace")
_KEEP_A_PATH = ("str", "fspath", "resolve", "absolute", "abspath", "realpath", "expanduser", "sorted", "list")
_JOINERS = ("Path", "join", "joinpath", "glob", "rglob")
# An `if` that ends in one of these, or in `raise`, decides no value.
_ASIDES = ("exit", "_exit", "kill", "sleep", "print", "debug", "info", "warning")
_OF_THE_MACHINE = re.compile(
    r"PATH|HOME|USER|PWD|TMPDIR|(.*_)?(PROXY|URL|API_BASE|ENDPOINT|HOST|HOSTNAME|PORT)"
    r"|(.*_)?(POD|NODE|REPLICA|INSTANCE|WORKER|JOB|RUN|SESSION)_(ID|NAME)",
    re.I,
)
_OF_TEMPLATES = ("get_template", "select_template", "get_or_select_template")
_TEMPLATE_SUFFIXES = (".j2", ".jinja", ".jinja2")
_INCLUDE = re.compile(r"\{%[-+]?\s*(?:include|extends|import|from)\s(.*?)%\}", re.DOTALL)
_MOST_VALUES, _MOST_FILES, _MOST_BYTES = 50, 10_000, 2**26
# A function that keeps what it has read goes on with the file as it was.
_first_seen: WeakKeyDictionary[FunctionType, dict[str, str]] = WeakKeyDictionary()


class OutsideReads:
    """The functions lead to `objects`. `named` has the values of globals, attributes and arguments."""

    def __init__(
        self, texts: Iterable[tuple[FunctionType, Text]], named: Mapping[str, list[Any]], objects: list[Any]
    ) -> None:
        self._texts, self._objects = dict(texts), objects
        self.nodes = [(own, node) for own, text in self._texts.items() for node in _deciding(text.node)]
        self._calls = [(own, node) for own, node in self.nodes if isinstance(node, ast.Call)]
        self._named = named
        # The expressions that a function's own name may stand for. "name()" is what a function returns.
        self.given: dict[tuple[FunctionType | None, str], list[tuple[FunctionType, Any]]] = defaultdict(list)
        self._found: dict[int, list[Any]] = {}
        for own, node in self.nodes:
            self._bind(own, node)

    def variables(self) -> Iterator[tuple[str, str]]:
        for own, node in self.nodes:
            for name in self._strings(own, key) if (key := _variable_in(node)) else ():
                if name in os.environ and not (names_a_key(name) or _OF_THE_MACHINE.fullmatch(name)):
                    yield name, self._seen_by(own).setdefault(name, os.environ[name])

    def files(self) -> Iterator[tuple[str, str]]:
        """The name and a hash of each. One that they also write is state, such as a cache or a log."""
        uses = [(own, *use) for own, call in self._calls for use in self._uses(own, call)]
        uses += [(own, path, False) for own, path in self._templates()]
        written = [_whole(path) for _, path, writes in uses if writes and path.strip(_ANY + os.sep)]
        for own, path in dict.fromkeys((own, path) for own, path, writes in uses if not writes):
            seen = self._seen_by(own)
            for file in _files_at(path, os.path.dirname(own.__code__.co_filename)):
                if not any(file == other or fnmatch(file, other) for other in written):
                    name = os.path.basename(file)
                    yield name, seen.setdefault(file, name * (_ANY in path) + file_hash(file))
        for name, file in (found for one in self._objects for found in files_read_by(one)):
            if not any(fnmatch(file, other) for other in written):
                yield name, name + file_hash(file)

    def _templates(self) -> Iterator[tuple[FunctionType, str]]:
        """The paths of the Jinja templates that are asked for, and of those that they include."""
        folders = [folder for one in self._objects for folder in template_folders(one)]
        asked = []
        for own, call in self._calls:
            first = next(iter([*call.args, *(one.value for one in call.keywords)]), None)
            if callee(call) == "FileSystemLoader":
                folders += [os.path.abspath(one) for one in self._strings(own, first) if _ANY not in one]
            elif callee(call) in _OF_TEMPLATES:
                asked += [(own, name) for name in self._strings(own, first)]
        for own, text in self._texts.items():
            # A template that is compiled already has the names among its constants.
            if not text.node and any(f".{name}" in text.reads for name in _OF_TEMPLATES):
                texts = [one for one in own.__code__.co_consts if isinstance(one, str)]
                asked += [(own, one) for one in texts if re.fullmatch(r"[\w./-]+", one)]
        # The list grows meanwhile.
        for own, name in asked:
            names = [name, *(name + suffix for suffix in _TEMPLATE_SUFFIXES if name.endswith(_ANY))]
            for path in (os.path.join(folder, one.lstrip("/")) for folder in folders for one in names):
                yield own, path
                files = _files_at(path, os.path.dirname(own.__code__.co_filename))
                included = [(own, one) for file in files for one in _included(file, file_hash(file))]
                asked += [one for one in dict.fromkeys(included) if one not in asked]

    def _seen_by(self, own: FunctionType) -> dict[str, str]:
        callers = [own]
        # The list grows meanwhile.
        for function in callers:
            if _keeps(self._texts[function]):
                return _first_seen.setdefault(function, {})
            found = (caller for caller, call in self._calls if callee(call) == _called_as(function))
            callers += [one for one in dict.fromkeys(found) if one not in callers]
        return {}

    def _bind(self, own: FunctionType, node: ast.AST) -> None:
        match node:
            case (
                ast.Assign([ast.Name(name)], value)
                | ast.AnnAssign(ast.Name(name), _, value)
                | ast.NamedExpr(ast.Name(name), value)
                | ast.For(ast.Name(name), value)
                | ast.comprehension(ast.Name(name), value)
            ):
                self.given[own, name].append((own, value))
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value) if own.__name__ == "__init__":
                self.given[None, f".{name}"].append((own, value))
            case ast.Return(value):
                self.given[None, f"{own.__name__}()"].append((own, value))
            case ast.FunctionDef(name, given) | ast.AsyncFunctionDef(name, given):
                names = [one.arg for one in (*given.posonlyargs, *given.args)]
                names = names[names[:1] in (["self"], ["cls"]) :]
                called = _called_as(own) if name == "__init__" else name
                for caller, call in (one for one in self._calls if callee(one[1]) == called):
                    passed = (
                        *zip(names, call.args, strict=False),
                        *((k.arg, k.value) for k in call.keywords),
                    )
                    for parameter, value in passed:
                        self.given[own, str(parameter)].append((caller, value))

    def _uses(self, own: FunctionType, call: ast.Call) -> Iterator[tuple[str, bool]]:
        """Each path that a call may be given, and whether it writes there."""
        name = callee(call)
        if not ((writes := bool(_WRITERS.fullmatch(name))) or _READERS.fullmatch(name)):
            return
        given = [*call.args, *(one.value for one in call.keywords if one.arg != "encoding")]
        receiver = getattr(call.func, "value", None)
        of_a_path = receiver and self._strings(own, receiver) not in ([], [_ANY])
        if name in ("rename", "replace"):
            # A text's `replace` has two arguments, and a path's has one.
            of_a_path, given = False, given if len(given) == 1 or path_of(receiver) == ("os",) else []
        if name == "open":
            modes = (mode for one in given[0 if of_a_path else 1 :] for mode in self._strings(own, one))
            writes = any(re.fullmatch(r"[rbt]*[wax+][bt+]*", mode) for mode in modes)
            writes |= path_of(call.func)[:1] in (("shelve",), ("dbm",))
        for node in [receiver] if of_a_path else given[: 1 + writes]:
            yield from ((path, writes) for path in self._strings(own, node))

    def _strings(self, own: FunctionType, node: Any) -> list[str]:
        values = (one for value in self._values(own, node) for one in _items(value))
        return list(dict.fromkeys(str(one) if isinstance(one, str | PurePath) else _ANY for one in values))

    def _values(self, own: FunctionType, node: Any) -> list[Any]:
        if id(node) not in self._found:
            # A name may be assigned from itself.
            self._found[id(node)] = []
            self._found[id(node)] = list(islice(self._evaluate(own, node), _MOST_VALUES)) or [_ANY]
        return self._found[id(node)]

    def _evaluate(self, own: FunctionType, node: Any) -> Iterable[Any]:
        def each(make: Callable[..., str], *parts: Any) -> Iterator[str]:
            return (make(*texts) for texts in product(*(self._strings(own, part) for part in parts)))

        def given(*key: Any) -> list[Any]:
            return [value for one in self.given.get(key, ()) for value in self._values(*one)]

        if key := _variable_in(node):
            found = [os.environ[name] for name in self._strings(own, key) if name in os.environ]
            return found or [one for default in getattr(node, "args", ())[1:] for one in each(str, default)]
        if path_of(node)[:1] == ("run",):
            return [_OF_THE_RUN]
        match node:
            case ast.Constant(value):
                return [value]
            case ast.Name("__file__"):
                return [own.__code__.co_filename]
            case ast.Name(name):
                return [*given(own, name), *self._named.get(name, ())]
            case ast.Attribute(path, "parent") | ast.Call(_, [path]) if callee(node) in ("", "dirname"):
                return each(os.path.dirname, path)
            case ast.Subscript(ast.Attribute(path, "parents"), ast.Constant(int(up))):
                return each(lambda text: os.path.normpath(text + "/.." * (up + 1)), path)
            case ast.Attribute(_, name):
                return [*self._named.get(name, ()), *given(None, f".{name}")]
            case ast.Subscript(holder, key):
                keys, tables = self._strings(own, key), self._values(own, holder)
                found = [one[k] for one in tables if isinstance(one, dict) for k in keys if k in one]
                return found or (tables if keys == [_ANY] else ())
            case ast.List(parts) | ast.Tuple(parts) | ast.BoolOp(_, parts):
                return [value for part in parts for value in self._values(own, part)]
            case ast.IfExp(_, first, second):
                return [*self._values(own, first), *self._values(own, second)]
            case ast.FormattedValue(value):
                return self._values(own, value)
            case ast.JoinedStr(parts):
                return each(lambda *texts: "".join(texts), *parts)
            case ast.BinOp(left, ast.Add() | ast.Div() as sign, right):
                return each(os.path.join if isinstance(sign, ast.Div) else str.__add__, left, right)
            case ast.Call(called, arguments):
                name = callee(node)
                receiver: Any = getattr(called, "value", None)
                is_method = receiver and path_of(receiver)[:1] not in (("os",), ("pathlib",), ("glob",))
                parts = [receiver, *arguments] if is_method else arguments
                if parts and name in (*_JOINERS, *_KEEP_A_PATH):
                    return each(os.path.join, *(parts if name in _JOINERS else parts[:1]))
                if name == "with_name" and len(parts) == 2:
                    return each(lambda path, new: os.path.join(os.path.dirname(path), new), *parts)
                if name in ("cwd", "getcwd", "home"):
                    return ["~" if name == "home" else "."]
                if name == "format" and is_method:
                    return each(lambda text: re.sub(r"\{.*?\}", _ANY, text), receiver)
                return given(None, f"{name}()")
        return ()


def _deciding(node: Any) -> Iterator[ast.AST]:
    """The nodes of a function that may have a part in its result."""
    if isinstance(node, ast.If) and not node.orelse:
        last = node.body[-1]
        if isinstance(last, ast.Raise) or (isinstance(last, ast.Expr) and callee(last.value) in _ASIDES):
            yield from (one for statement in node.body for one in _deciding(statement))
            return
    if node:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _deciding(child)


def callee(node: Any) -> str:
    return getattr(node.func, "attr", getattr(node.func, "id", "?")) if isinstance(node, ast.Call) else ""


def _called_as(function: FunctionType) -> str:
    """A constructor is called by its class's name."""
    return function.__qualname__.split(".")[-2:][0] if function.__name__ == "__init__" else function.__name__


def _variable_in(node: Any) -> Any:
    """The expression that names an environment variable, if the node reads one."""
    match node:
        case ast.Call(_, [key, *_]) if callee(node) == "getenv":
            return key
        case (
            ast.Subscript(holder, key)
            | ast.Call(ast.Attribute(holder, "get"), [key, *_])
            | ast.Compare(key, [ast.In() | ast.NotIn()], [holder])
        ) if path_of(holder)[-1:] == ("environ",):
            return key
    return None


def _items(value: Any) -> Iterable[Any]:
    held = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return list(islice(held, _MOST_VALUES))


def _keeps(text: Text) -> bool:
    """Whether a function is cached, or first asks if it has stored something already."""
    decorators = (getattr(one, "func", one) for one in getattr(text.node, "decorator_list", ()))
    tests = (
        getattr(one, "test", one) for one in _deciding(text.node) if isinstance(one, ast.If | ast.BoolOp)
    )
    asked = {path_of(one) for test in tests for one in ast.walk(test)}
    stored = {path for path in text.assigns | text.fills if path and (path[1:] or path[0] in text.reads)}
    return bool(asked & stored) or any("cache" in "".join(path_of(one)) for one in decorators)


def _whole(path: str) -> str:
    return path if path.startswith(_ANY) or _OF_THE_RUN in path else os.path.abspath(os.path.expanduser(path))


def _files_at(path: str, home: str) -> list[str]:
    """A pattern counts only within a folder of its own, as the project's holds all manner of files."""
    whole = _whole(path)
    folder = os.path.dirname(whole.partition(_ANY)[0])
    is_vague = _ANY in whole and any(PurePath(one).is_relative_to(folder) for one in (os.getcwd(), home))
    is_vague &= not path.endswith(_TEMPLATE_SUFFIXES)
    if is_vague or is_state(path) or not folder or _OF_THE_RUN in path:
        return []
    pattern = re.sub(r"\*+", _ANY, _ANY.join(map(glob.escape, whole.split(_ANY))))
    return list(filter(os.path.isfile, sorted(glob.glob(pattern))[:_MOST_FILES]))


@lru_cache(maxsize=1024)
def _included(template: str, _: str) -> list[str]:
    """It is given the file's hash too, so that an edited one is read again."""
    with suppress(OSError), open(template, encoding="utf-8", errors="replace") as file:
        tags = _INCLUDE.findall(file.read(_MOST_BYTES))
        # A name that is computed may be any.
        named = (re.findall(r"""["'](.+?)["']""", tag) * ("~" not in tag and "+" not in tag) for tag in tags)
        return [name for names in named for name in names or [_ANY]]
    return []


def is_state(path: str) -> bool:
    return path.startswith("/proc/") or "cache" in "".join(PurePath(path).parts[-2:]).lower()


def file_hash(file: str) -> str:
    with suppress(OSError):
        status = os.stat(file)
        # To read a pipe would take what it holds.
        if stat.S_ISREG(status.st_mode):
            return _content(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return ""


@lru_cache(maxsize=2 * _MOST_FILES)
def _content(file: str, size: int, *_: int) -> str:
    with open(file, "rb") as opened:
        return f"{size}:{hashlib.sha256(opened.read(_MOST_BYTES)).hexdigest()}"
