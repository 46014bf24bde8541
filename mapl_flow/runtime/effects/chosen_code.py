"""Code that a function chooses by a name which it makes as it runs. It may be any whose name begins alike."""

import ast
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType

from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.process.own_code import is_users_module

_IMPORTING = {"import_module", ".import_module", "__import__", ".modules"}


def names_made_in(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.AST | None, str]]:
    """Each one's owner, or None if it is a global, and how it begins."""
    for node in nodes:
        match node:
            case ast.Call(ast.Name("getattr" | "setattr"), [owner, name, *_]):
                yield owner, _start_of(name)
            case ast.Subscript(space, name) | ast.Call(ast.Attribute(space, "get"), [name, *_]):
                match space:
                    case ast.Call(ast.Name("globals")):
                        yield None, _start_of(name)
                    case ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"):
                        yield owner, _start_of(name)
            case ast.Call(ast.Call(ast.Name("eval"), [name])) | ast.Call(
                ast.Name("eval" | "exec"), [ast.JoinedStr() as name]
            ):
                yield None, _start_of(name).partition("(")[0]


def imports_chosen_in(function: FunctionType) -> Iterator[str]:
    """How each module's name begins."""
    text = text_of(function.__code__)
    for node in text.nodes() if text.reads & _IMPORTING else ():
        match node:
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(_, "import_module"), [name, *_]
            ) | ast.Subscript(ast.Attribute(ast.Name("sys"), "modules"), name):
                known = function.__globals__.get(name.id) if isinstance(name, ast.Name) else None
                start = known if type(known) is str else _start_of(name)
                yield "" if start.startswith(".") else start


def modules_chosen_in(function: FunctionType) -> list[ModuleType]:
    """Those of the app's that are loaded."""
    starts = tuple(imports_chosen_in(function))
    loaded = (
        [(name, one) for name, one in list(sys.modules.items()) if name.startswith(starts)] if starts else []
    )
    return [one for name, one in loaded if getattr(one, "__file__", None) and is_users_module(name)]


def _start_of(name: ast.AST) -> str:
    match name:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr([first, *_]) | ast.BinOp(first, ast.Add()):
            return _start_of(first)
    return ""
