"""The statements by which a function may change a variable or a container."""

import ast
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from mapl_flow.core.process.code_text import text_of
from mapl_flow.runtime.effects.changes import ADDING
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.polling_code import FILLING, TAKING

_STORING = re.compile(rf"{'|'.join(FILLING)}|a?add_\w+|a?(put|mset|save_context)|put_nowait|subtract")
_TAKING = (*TAKING, "get_nowait", "delete", "mdelete")
# These change their first argument.
_STORING_IN = re.compile(r"heap(push|replace)\w*|insort\w*|at")
_LITERALS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_CONTAINERS = re.compile(r"(?i)dict$|^(list|set|deque|counter|iter)$|cache$|history$|memory|frame$")
_TAKING_FROM = ("heappop", "next", "anext")


class Write(NamedTuple):
    code: CodeType
    statement: ast.AST
    # The container, or the variable that gets another value.
    place: ast.AST
    is_variable: bool = False
    # None if something is taken away.
    value: ast.AST | None = None

    @property
    def method(self) -> str:
        return last_name(self.statement.func) if isinstance(self.statement, ast.Call) else ""

    @property
    def is_in_place(self) -> bool:
        """As in `items += more`, which changes a list and replaces a number."""
        return (
            isinstance(self.statement, ast.AugAssign)
            and self.place is self.statement.target
            and isinstance(self.place, ast.Name)
            and not self.is_variable
        )

    @property
    def is_adding(self) -> bool:
        return self.method in (*ADDING, "put", "put_nowait", "at")

    @property
    def direction(self) -> int:
        """1 if it adds, -1 if it takes away, and 0 if it replaces a variable's value."""
        if not self.value or isinstance(getattr(self.statement, "op", None), ast.Sub):
            return -1
        return int(not (self.is_variable and isinstance(self.statement, ast.Assign)))

    @property
    def is_count(self) -> bool:
        match self.statement:
            case ast.AugAssign(_, ast.Add(), ast.Constant(1)) | ast.Assign(
                _, ast.BinOp(_, ast.Add(), ast.Constant(1))
            ):
                return True
            case ast.Assign(_, ast.BinOp(ast.BinOp(_, ast.Add(), ast.Constant(1)), ast.Mod())):
                return True
        return False


def writes_in(node: ast.AST, code: CodeType) -> Iterator[Write]:
    targets: list[ast.AST] = []
    value: ast.AST | None = None
    match node:
        case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), value]):
            targets.append(ast.Attribute(owner, name))
        case ast.Call(function, [place, *_, value]) if _STORING_IN.fullmatch(last_name(function)):
            yield Write(code, node, place, value=value)
        case ast.Call(function, [place, *_]) if last_name(function) in _TAKING_FROM:
            yield Write(code, node, place)
        case ast.Call(ast.Attribute(place, method), arguments, options) if _STORING.fullmatch(method):
            yield from (Write(code, node, place, value=one) for one in [*arguments, *options][-1:])
        case ast.Call(ast.Attribute(place, method)) if method in _TAKING:
            yield Write(code, node, place)
        case ast.AugAssign(place, ast.Add(), ast.List() as more):
            yield Write(code, node, place, value=more)
        case ast.AugAssign(ast.Name(name) as place, _, more) if (name,) not in text_of(code).assigns:
            yield Write(code, node, place, value=more)
        case ast.Delete(gone):
            targets += gone
        case ast.Assign(several, value):
            targets += several
        case ast.AugAssign(single, _, value) | ast.AnnAssign(single, _, ast.AST() as value):
            targets.append(single)
    # The list grows meanwhile.
    for target in targets:
        match target:
            case ast.Tuple(parts):
                targets += parts
            case ast.Subscript(place):
                yield Write(code, node, place, value=value)
            case ast.Attribute():
                yield Write(code, node, target, is_variable=True, value=value)
            case ast.Name(name) if (name,) in text_of(code).assigns:
                yield Write(code, node, target, is_variable=True, value=value)


def is_container_made(value: ast.AST) -> bool:
    """As far as its words say."""
    return isinstance(value, _LITERALS) or (
        isinstance(value, ast.Call) and bool(_CONTAINERS.search(last_name(value.func)))
    )


def is_cached(code: CodeType) -> bool:
    decorators = getattr(text_of(code).node, "decorator_list", ())
    return any("cache" in last_name(getattr(one, "func", one)) for one in decorators)
