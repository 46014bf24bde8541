"""What a loaded function says, in a form that comments, layout and the version of Python do not change."""

import ast
import dis
import linecache
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from mapl_flow.core.records import digest

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_UNSAID = {"ctx", "kind", "type_comment", "type_params", "annotation", "returns", "simple", "is_lazy"}
FILLS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "setdefault", "update"),
}
_READING = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
# In Python 3.11, `ast.parse` fails if two threads are within it at once.
_parsing = threading.RLock()


def parsed(source: str, mode: str = "exec") -> Any:
    with _parsing, warnings.catch_warnings(action="ignore"):
        return ast.parse(source, mode=mode)


@dataclass(frozen=True)
class Text:
    """A function's hash, and its use of the world outside it."""

    hash: str
    # An attribute's name starts with a dot.
    reads: frozenset[str]
    # The level and the module of each import within it.
    imports: tuple[tuple[int, str], ...]
    # Each is a name and the attributes that follow it, such as ("self", "calls").
    assigns: frozenset[tuple[str, ...]]
    # What it changes in place, as `seen.add(...)` and `self.cache[key] = ...` do.
    fills: frozenset[tuple[str, ...]] = frozenset()
    node: _Function | None = field(default=None, compare=False)

    def nodes(self) -> Iterator[ast.AST]:
        """None, if its source is not known."""
        return ast.walk(self.node) if self.node else iter(())


def closure_of(function: Any) -> dict[str, Any]:
    """Without the names that have no value yet."""
    held = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            held[name] = cell.cell_contents
    return held


def defaults_of(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    by_place = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(by_place) | (function.__kwdefaults__ or {})


def text_of(code: CodeType, ignored: frozenset[str] = frozenset()) -> Text:
    """Keyword arguments that are `ignored` are left out of the calls in it."""
    with _parsing:
        return _text_of(code, code.co_filename, ignored)


@lru_cache(maxsize=4096)
def _text_of(code: CodeType, file: str, ignored: frozenset[str]) -> Text:
    """`file` is part of the key, as code objects of two files can be equal."""
    linecache.checkcache(file)
    text = _without_source(code)
    if node := _functions("".join(linecache.getlines(file))).get(text.hash):
        # Hundreds of `elif`s in a row are too deep to walk.
        with suppress(RecursionError):
            return _with_source(text, node, ignored)
    return text


def _without_source(code: CodeType) -> Text:
    """For code that was typed in, or whose file was edited since. This hash varies with Python's version."""
    steps = [step for one in _nested(code) for step in dis.get_instructions(one)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]

    def named(*kinds: str) -> Iterator[str]:
        for step in steps:
            if step.opname in kinds and ("DEREF" not in step.opname or step.argval in code.co_freevars):
                yield "." * step.opname.endswith(("ATTR", "METHOD", "FROM")) + step.argval

    # The two steps before an import load its level, and the names that it takes, which may be modules.
    imports = (
        (level.argval, f"{step.argval}.{name}".strip("."))
        for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
        for name in ("", *(taken.argval or ()))
    )
    assigns = frozenset((name,) for name in named("STORE_GLOBAL", "STORE_DEREF"))
    return Text(digest(_shape(code)), frozenset(named(*_READING)), tuple(dict.fromkeys(imports)), assigns)


def _with_source(compiled: Text, node: _Function, ignored: frozenset[str]) -> Text:
    given = node.args
    arguments = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    nodes = list(nodes_within(node.body, ignored))
    names = {getattr(one, key, None) for one in nodes for key in ("id", "attr", "name")}
    stores = [one for one in nodes if isinstance(getattr(one, "ctx", None), ast.Store | ast.Del)]
    filled = [one.value for one in nodes if isinstance(one, ast.Attribute) and one.attr in FILLS]
    return Text(
        # Defaults and decorators are not here: they have been evaluated, and count by their values.
        hash_of([arguments, node.body], ignored),
        frozenset(name for name in compiled.reads if name.lstrip(".") in names),
        compiled.imports,
        compiled.assigns | {path_of(one) for one in stores if isinstance(one, ast.Attribute)},
        frozenset(map(path_of, [*filled, *(one for one in stores if isinstance(one, ast.Subscript))])),
        node,
    )


@lru_cache(maxsize=64)
def _functions(source: str) -> Mapping[str, _Function]:
    """A file's functions by what they compile to, so that no text is taken for code that it did not make."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = parsed(source)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    starting: dict[tuple[str, int], list[_Function]] = {}
    classes: list[ast.ClassDef] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            classes.append(node)
        if isinstance(node, _Function):
            first = next(iter(getattr(node, "decorator_list", ())), node)
            starting.setdefault((getattr(node, "name", "<lambda>"), first.lineno), []).append(node)
    # The inner ones first.
    for kind in reversed(classes):
        for node in (one for one in ast.walk(kind) if isinstance(one, ast.Attribute)):
            node.attr = _mangled(node.attr, kind.name)
    functions = {}
    for code in _nested(module):
        found = starting.get((code.co_name, code.co_firstlineno), [])
        # Lambdas may share a line. The walk gives inner ones last.
        if found := [node for node in found if len(found) == 1 or _is_within(code, node)]:
            functions[digest(_shape(code))] = found[-1]
    return functions


def called_as(code: CodeType) -> str:
    """A function's name, as the nodes of its callers have it."""
    *_, outer, name = "", *code.co_qualname.split(".")
    return _mangled(name, outer) if outer.isidentifier() else name


def _mangled(name: str, kind: str) -> str:
    """Within a class, Python compiles `self.__items` as `self._Class__items`."""
    is_private = name.startswith("__") and not name.endswith("__") and kind.lstrip("_")
    return f"_{kind.lstrip('_')}{name}" if is_private else name


def _is_within(code: CodeType, node: _Function) -> bool:
    body: Any = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return any(
        None not in (line, column) and start <= (line, column) < (last, last_column) <= end
        for line, last, column, last_column in code.co_positions()
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _shape(value: Any) -> Any:
    """Compiled code without its file or lines."""
    if isinstance(value, CodeType):
        names = [value.co_qualname, value.co_names, value.co_varnames, value.co_freevars]
        return [value.co_code.hex(), value.co_exceptiontable.hex(), names, list(map(_shape, value.co_consts))]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)


def path_of(node: Any) -> tuple[str, ...]:
    """`a.b[0].c` gives ("a", "b"). What starts with no name gives nothing."""
    path: tuple[str, ...] = ()
    while isinstance(node, ast.Attribute | ast.Subscript):
        path, node = (node.attr, *path) if isinstance(node, ast.Attribute) else (), node.value
    return (node.id, *path) if isinstance(node, ast.Name) else ()


def _fields(node: ast.AST) -> dict[str, Any]:
    """Each version of Python adds some that are empty in older code."""
    return {key: one for key, one in ast.iter_fields(node) if key not in _UNSAID and one not in (None, [])}


def _counts(node: Any, ignored: frozenset[str]) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return not is_docstring and not (isinstance(node, ast.keyword) and node.arg in ignored)


def nodes_within(value: Any, ignored: frozenset[str]) -> Iterator[ast.AST]:
    if isinstance(value, list):
        for item in value:
            if _counts(item, ignored):
                yield from nodes_within(item, ignored)
    elif isinstance(value, ast.AST):
        yield value
        yield from nodes_within(list(_fields(value).values()), ignored)


def hash_of(nodes: Any, ignored: frozenset[str]) -> str:
    return digest(_plain(nodes, ignored))


def _plain(value: Any, ignored: frozenset[str]) -> Any:
    if isinstance(value, ast.JoinedStr):
        # Versions of Python differ in the empty texts that they put among an f-string's parts.
        return ["JoinedStr", _plain([one for one in value.values if getattr(one, "value", 0) != ""], ignored)]
    if isinstance(value, ast.AST):
        return [type(value).__name__, {key: _plain(one, ignored) for key, one in _fields(value).items()}]
    if isinstance(value, list):
        return [_plain(item, ignored) for item in value if _counts(item, ignored)]
    return ascii(value)
