"""What a loaded function says, in a form that comments, layout and the version of Python do not change."""

import ast
import dis
import linecache
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from mapl_flow.core.records import digest

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_UNSAID = {"ctx", "kind", "type_comment", "type_params", "annotation", "returns", "simple"}
_FILLS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "setdefault", "update"),
}
# What gives another value in each process.
_CLOCKS = {
    *("time", "time_ns", "monotonic", "perf_counter", "now", "utcnow", "today"),
    *("uuid1", "uuid4", "token_hex", "getpid", "mkdtemp"),
}
# In Python 3.11, `ast.parse` fails if two threads are within it at once.
_parsing = threading.RLock()


def parsed(source: str, mode: str = "exec") -> Any:
    with _parsing:
        return ast.parse(source, mode=mode)


@dataclass(frozen=True)
class Text:
    """A function's hash, and its use of the world outside it. An attribute's name starts with a dot."""

    hash: str
    reads: frozenset[str]
    assigns: frozenset[str] = frozenset()
    # What it changes in place, as `seen.add(...)` and `self.cache[key] = ...` do.
    fills: frozenset[str] = frozenset()
    # The level and the module of each import within it.
    imports: tuple[tuple[int, str], ...] = ()
    # For each global of its file that is set from a clock or by chance: how.
    clocked: Mapping[str, "Text"] = field(default_factory=dict)


def text_of(code: CodeType, ignored: frozenset[str] = frozenset()) -> Text:
    """Keyword arguments that are `ignored` are left out of the calls in it."""
    with _parsing:
        return _text_of(code, code.co_filename, ignored)


@lru_cache(maxsize=4096)
def _text_of(code: CodeType, file: str, ignored: frozenset[str]) -> Text:
    """`file` is part of the key, as code objects of two files can be equal."""
    linecache.checkcache(file)
    functions, clocked = _index("".join(linecache.getlines(file)))
    if node := functions.get(digest(_shape(code))):
        # Hundreds of `elif`s in a row are too deep to walk.
        with suppress(RecursionError):
            return _with_source(code, node, clocked, ignored)
    return _without_source(code)


def _with_source(
    code: CodeType, node: _Function, clocked: Mapping[str, Text], ignored: frozenset[str]
) -> Text:
    arguments = node.args
    names = [
        *arguments.posonlyargs,
        *arguments.args,
        arguments.vararg,
        *arguments.kwonlyargs,
        arguments.kwarg,
    ]
    # Defaults and decorators are not here: they have been evaluated, and count by their values.
    said = _plain([names, node.body], ignored)
    nodes = list(_within([node.body], ignored))
    local = {*code.co_varnames, *code.co_cellvars}
    declared = {name for one in nodes if isinstance(one, ast.Global) for name in one.names}
    outer = {s.argval for s in _steps(code) if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")} | declared
    outer |= set(code.co_freevars) - local

    def names_of(some: Iterable[Any]) -> frozenset[str]:
        found = (_name_of(one) for one in some)
        return frozenset(name for name in found if name.startswith(".") or name in outer)

    stores = [one for one in nodes if isinstance(getattr(one, "ctx", None), ast.Store | ast.Del)]
    filled = [one.value for one in nodes if isinstance(one, ast.Attribute) and one.attr in _FILLS]
    filled += [one for one in stores if isinstance(one, ast.Subscript)]
    imports = [(0, alias.name) for one in nodes if isinstance(one, ast.Import) for alias in one.names]
    taken = [(one, alias.name) for one in nodes if isinstance(one, ast.ImportFrom) for alias in one.names]
    imports += [(one.level, one.module or "") for one, _ in taken]
    imports += [(one.level, f"{one.module or ''}.{name}".lstrip(".")) for one, name in taken]
    return Text(
        digest(said),
        names_of(nodes) | {f".{name}" for _, name in taken},
        names_of(one for one in stores if not isinstance(one, ast.Subscript)),
        names_of(filled),
        tuple(dict.fromkeys(imports)),
        clocked,
    )


def _without_source(code: CodeType) -> Text:
    """For code that was typed in, or whose file was edited since. This hash varies with Python's version."""
    steps = list(_steps(code))

    def named(*kinds: str) -> frozenset[str]:
        own = (step for step in steps if step.opname in kinds)
        own = (step for step in own if "DEREF" not in step.opname or step.argval in code.co_freevars)
        return frozenset("." * step.opname.endswith(("ATTR", "METHOD", "FROM")) + step.argval for step in own)

    # As `seen.add`, `cache[key] = ...` and `counts[key] += 1` compile.
    filled = (
        "." * (step.opname == "LOAD_ATTR") + step.argval
        for step, first, second, third in zip(steps, steps[1:], steps[2:], steps[3:], strict=False)
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
        if (first.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.argval in _FILLS)
        or second.opname == "STORE_SUBSCR"
        or second.opname == third.opname == "COPY"
    )
    return Text(
        digest(_shape(code)),
        named("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"),
        named("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"),
        frozenset(filled),
        tuple((0, step.argval) for step in steps if step.opname == "IMPORT_NAME"),
    )


@lru_cache(maxsize=64)
def _index(source: str) -> tuple[Mapping[str, _Function], Mapping[str, Text]]:
    """A file's functions by what they compile to, so that no text is taken for code that it did not make."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}, {}
    starting: dict[tuple[str, int], list[_Function]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _Function):
            first = next(iter(getattr(node, "decorator_list", ())), node)
            starting.setdefault((getattr(node, "name", "<lambda>"), first.lineno), []).append(node)
    functions = {}
    for code in _nested(module):
        found = starting.get((code.co_name, code.co_firstlineno), [])
        # Lambdas may share a line. The walk gives inner ones last.
        if found := [node for node in found if len(found) == 1 or _is_within(code, node)]:
            functions[digest(_shape(code))] = found[-1]
    return functions, dict(_clocked(tree))


def _clocked(tree: ast.Module) -> Iterator[tuple[str, Text]]:
    pairs: list[tuple[Any, Any]] = [
        (n.target, n.value) for n in tree.body if isinstance(n, ast.AnnAssign) and n.value
    ]
    pairs += [(target, n.value) for n in tree.body if isinstance(n, ast.Assign) for target in n.targets]
    for target, value in pairs:
        calls = {_name_of(one.func).lstrip(".") for one in ast.walk(value) if isinstance(one, ast.Call)}
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs += zip(target.elts, value.elts, strict=False)
        elif calls & _CLOCKS:
            reads = frozenset(map(_name_of, ast.walk(value)))
            yield _name_of(target), Text(digest(_plain(value, frozenset())), reads)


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


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    return (step for one in _nested(code) for step in dis.get_instructions(one))


def _shape(value: Any) -> Any:
    """Compiled code without its file or lines."""
    if isinstance(value, CodeType):
        names = [value.co_qualname, value.co_names, value.co_varnames, value.co_freevars]
        return [value.co_code.hex(), value.co_exceptiontable.hex(), names, list(map(_shape, value.co_consts))]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)


def _name_of(node: Any) -> str:
    if isinstance(node, ast.Subscript):
        return _name_of(node.value)
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _fields(node: ast.AST) -> dict[str, Any]:
    """Each version of Python adds some that are empty in older code."""
    return {key: one for key, one in ast.iter_fields(node) if key not in _UNSAID and one not in (None, [])}


def _counts(node: Any, ignored: frozenset[str]) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return not is_docstring and not (isinstance(node, ast.keyword) and node.arg in ignored)


def _within(value: Any, ignored: frozenset[str]) -> Iterator[ast.AST]:
    if isinstance(value, list):
        for item in value:
            if _counts(item, ignored):
                yield from _within(item, ignored)
    elif isinstance(value, ast.AST):
        yield value
        yield from _within(list(_fields(value).values()), ignored)


def _plain(value: Any, ignored: frozenset[str]) -> Any:
    if isinstance(value, ast.JoinedStr):
        # Versions of Python differ in the empty texts that they put among an f-string's parts.
        return ["JoinedStr", _plain([one for one in value.values if getattr(one, "value", 0) != ""], ignored)]
    if isinstance(value, ast.AST):
        return [type(value).__name__, {key: _plain(one, ignored) for key, one in _fields(value).items()}]
    if isinstance(value, list):
        return [_plain(item, ignored) for item in value if _counts(item, ignored)]
    return ascii(value)
