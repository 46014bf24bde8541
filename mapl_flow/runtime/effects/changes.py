"""Which names some of the app's functions change, also by way of other names for the same object."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from types import CodeType

from mapl_flow.core.process.code_text import FILLS, Text, called_as, text_of
from mapl_flow.runtime.effects.code_values import last_name

ADDING = ("append", "appendleft", "extend", "extendleft", "insert")
# A variable in a function, or with no function an attribute of any object, or what a function returns.
Name = tuple[CodeType | None, str]
_METHODS = {*FILLS, *ADDING, "__setitem__", "subtract"}
# These change their first argument.
_FUNCTIONS = (
    *("heappush", "heappushpop", "heapreplace", "heappop", "insort", "insort_left", "insort_right"),
    *("iadd", "ior", "setitem"),
)
_READING = ("len", "print", "bool", "str", "list", "dict", "set", "sorted", "dumps")
_LITERALS = (ast.List, ast.Tuple, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
# These give a part of their object.
PARTS = ("get", "setdefault", "values", "items")


class Change(Enum):
    # By a method that can be watched, on the variable's own list.
    ADDED = auto()
    ASSIGNED = auto()
    # By `+=` on a local variable. That changes a list, but not a text or a number that is within one.
    IN_PLACE = auto()
    OTHER = auto()
    # It counts only if a worker is sure to act on it: given to a call, put into something else, or set.
    TOUCHED = auto()


def changed_names(
    nodes: Mapping[CodeType, Sequence[ast.AST]], codes: Collection[CodeType]
) -> list[tuple[Name, Change]]:
    """By the functions in `codes`. An object may come to them through any of the others."""
    sources: dict[Name, set[Name]] = defaultdict(set)
    aliases: dict[Name, set[Name]] = defaultdict(set)
    for name, value, code in bindings(nodes):
        sources[name].update(names_of(value, code))
        aliases[name].update(names_of(value, code) if isinstance(value, ast.Name | ast.Attribute) else ())
    found = list(dict.fromkeys(one for code in codes for one in _changes(nodes[code], code)))
    seen = set(found)
    # The list grows meanwhile.
    for changed, change in found:
        earlier = (aliases if change is Change.IN_PLACE else sources)[changed]
        new = {(one, change) for one in earlier if change is not Change.ASSIGNED} - seen
        seen |= new
        found += new
    return found


def bindings(nodes: Mapping[CodeType, Sequence[ast.AST]]) -> Iterator[tuple[Name, ast.AST, CodeType]]:
    """Each name that is given a value, with that value and the function in which it is written."""
    by_name = defaultdict(list)
    for code in nodes:
        *outer, name = code.co_qualname.split(".")
        by_name[outer[-1] if name == "__init__" and outer else called_as(code)].append(code)
    for code, own in nodes.items():
        for names, value in (one for node in own for one in _bound_by(node, code, by_name)):
            yield from ((one, value, code) for one in names)


def not_live_nodes(text: Text, skipped: Collection[ast.AST | None]) -> Iterator[ast.AST]:
    """A function's nodes, but for those that run only if `is_live()`."""
    found: list[ast.AST] = [text.node] if text.node else []
    parts: list[object]
    # The list grows meanwhile.
    for node in found:
        yield node
        match node:
            case ast.If(test, body, otherwise) | ast.IfExp(test, body, otherwise):
                holds = _when_not_live(test)
                parts = [test, [] if holds is False else body, [] if holds else otherwise]
            case ast.BoolOp(ast.And(), values):
                last = next(
                    (at for at, one in enumerate(values) if _when_not_live(one) is False), len(values)
                )
                parts = [values[: last + 1]]
            case _:
                parts = [value for _, value in ast.iter_fields(node)]
        for part in parts:
            for one in part if isinstance(part, list) else [part]:
                found += [one] if isinstance(one, ast.AST) and one not in skipped else []
                leaves = isinstance(one, ast.If) and isinstance(one.body[-1], ast.Return | ast.Raise)
                if isinstance(one, ast.If) and leaves and _when_not_live(one.test):
                    break


def _when_not_live(test: ast.AST) -> bool | None:
    """Its value then, if that is known."""
    match test:
        case ast.Call(function, []) if last_name(function) == "is_live":
            return False
        case ast.UnaryOp(ast.Not(), inner) if (value := _when_not_live(inner)) is not None:
            return not value
        case ast.BoolOp(kind, values) if isinstance(kind, ast.Or) in map(_when_not_live, values):
            return isinstance(kind, ast.Or)
    return None


def _changes(nodes: Sequence[ast.AST], code: CodeType) -> Iterator[tuple[Name, Change]]:
    text = text_of(code)
    if not text.node and any(f".{name}" in text.reads for name in _METHODS):
        # With no source, it may change all that it names.
        yield from (((None, one[1:]) if one[0] == "." else (code, one), Change.ADDED) for one in text.reads)
    made = {last_name(one.targets[0]) for one in nodes if isinstance(one, ast.Assign) and _is_new(one.value)}
    for node in nodes:
        yield from ((name_, Change.TOUCHED) for one in _touched_by(node) for name_ in names_of(one, code))
        changed, change = [], Change.OTHER
        match node:
            case ast.AugAssign(ast.Name(name), _, more) if (name,) not in text.assigns:
                changed = (
                    [] if isinstance(more, ast.Constant | ast.JoinedStr) else names_of(ast.Name(name), code)
                )
                change = change if isinstance(more, _LITERALS) else Change.IN_PLACE
            case ast.Attribute(ast.Name(name), _, ast.Store()) if name in made:
                pass
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
                changed, change = [(None, name)], Change.ASSIGNED
            case ast.Attribute(items, name, ast.Load()) if name in _METHODS:
                changed, change = names_of(items, code), Change.ADDED if name in ADDING else change
            case ast.Subscript(items, _, ast.Store() | ast.Del()) | ast.AugAssign(items):
                changed = names_of(items, code)
            case ast.Call(function, [items, *_]) if last_name(function) in _FUNCTIONS:
                changed = names_of(items, code)
            case ast.Attribute(_, _, ast.Store()) if code.co_name not in ("__init__", "__post_init__"):
                changed, change = names_of(node, code), Change.ASSIGNED
            case ast.Name(name, ast.Store()) if (name,) in text.assigns:
                changed, change = names_of(node, code), Change.ASSIGNED
        yield from ((name_, change) for name_ in changed)


def _is_new(value: ast.AST) -> bool:
    return isinstance(value, ast.Call) and last_name(value.func)[:1].isupper()


def _touched_by(node: ast.AST) -> Sequence[ast.AST]:
    match node:
        case ast.Call(ast.Attribute(event, "set"), [], []):
            return [event]
        case ast.Call(function, arguments, options) if last_name(function) not in _READING:
            return [*arguments, *(one.value for one in options)]
        case ast.List(parts) | ast.Tuple(parts) | ast.Dict(_, parts):
            return parts
    return []


def _bound_by(
    node: ast.AST, code: CodeType, by_name: Mapping[str, Sequence[CodeType]]
) -> list[tuple[list[Name], ast.AST]]:
    pairs: list[tuple[list[Name], ast.AST]] = []
    match node:
        case ast.Assign(targets, value):
            pairs = [(names_of(one, code), value) for one in targets if not isinstance(one, ast.Subscript)]
        case (
            ast.AnnAssign(target, _, ast.AST() as value)
            | ast.NamedExpr(target, value)
            | ast.For(target, value)
            | ast.comprehension(target, value)
            | ast.withitem(value, ast.AST() as target)
        ):
            pairs = [(names_of(target, code), value)]
        case ast.Return(ast.AST() as value) | ast.Yield(ast.AST() as value):
            pairs = [([(None, called_as(code))], value)]
        case ast.alias(name, given):
            pairs = [([(code, given or name)], ast.Attribute(ast.Constant(None), name))]
        case ast.Call(function, arguments, keywords):
            # The function may be an argument, as of `to_thread`, `submit` or `partial`.
            for at, named_ in enumerate([function, *arguments[:2]]):
                for called in by_name.get(last_name(named_), ()):
                    names = [
                        it for it in called.co_varnames[: called.co_argcount] if it not in ("self", "cls")
                    ]
                    named = [
                        *zip(names, arguments[at:], strict=False),
                        *((it.arg, it.value) for it in keywords),
                    ]
                    pairs += [([(called, name)], value) for name, value in named if name]
    return pairs


def names_of(node: ast.AST, code: CodeType) -> list[Name]:
    """Of the objects that this may be, or be a part of."""
    match node:
        case ast.Name(name):
            return [(code, name)]
        case ast.Call(ast.Attribute(whole, name)) if name in PARTS:
            return [(None, name), *names_of(whole, code)]
        case ast.Attribute(_, name) | ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return [(None, name)]
        case ast.Subscript(_, ast.Slice(), ast.Load()):
            return []
        case ast.Subscript(whole) | ast.Await(whole) | ast.NamedExpr(_, whole):
            return names_of(whole, code)
        case ast.IfExp(_, first, second):
            return [*names_of(first, code), *names_of(second, code)]
        case ast.BoolOp(_, parts) | ast.Tuple(parts):
            return [name for part in parts for name in names_of(part, code)]
    return []
