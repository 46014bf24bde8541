"""The app's modules that a graph would be the first to import. They have no objects to look at yet."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from pkgutil import iter_modules
from types import CodeType, FunctionType
from typing import NamedTuple

from mapl_flow.core.process.code_text import parsed, text_of
from mapl_flow.core.process.own_code import is_users_file
from mapl_flow.runtime.effects.chosen_code import imports_chosen_in
from mapl_flow.runtime.effects.code_values import last_name
from mapl_flow.runtime.effects.polling_code import THREADS


class Unloaded(NamedTuple):
    importer: CodeType
    name: str
    nodes: list[ast.AST]

    def has_worker(self) -> bool:
        made = [one.func for one in self.nodes if isinstance(one, ast.Call)]
        made += [base for one in self.nodes if isinstance(one, ast.ClassDef) for base in one.bases]
        return ast.While in map(type, self.nodes) and any(last_name(one) in THREADS for one in made)

    def takes_any(self, names: set[str]) -> bool:
        """From another module."""
        taken = (one.name if isinstance(one, ast.alias) else getattr(one, "attr", "") for one in self.nodes)
        return not names.isdisjoint(taken)


def unloaded(functions: Iterable[FunctionType]) -> Iterator[Unloaded]:
    for function in functions:
        for module in _imported_by(function):
            # To look within a package would import that.
            package = module.rpartition(".")[0]
            is_next = module not in sys.modules and (not package or package in sys.modules)
            with suppress(OSError, SyntaxError):
                if is_next and (file := _users_source(module)):
                    tree = parsed(decode_source(Path(file).read_bytes()))
                    yield Unloaded(function.__code__, module, list(ast.walk(tree)))


def _imported_by(function: FunctionType) -> Iterator[str]:
    own = function.__globals__.get("__package__")
    for level, name in text_of(function.__code__).imports:
        with suppress(ImportError):
            yield resolve_name("." * level + name, own)
    for start in imports_chosen_in(function):
        package = start.rpartition(".")[0] if start else own
        # If the package is not loaded either, it may hold anything.
        yield package or ""
        folder = [str(Path(function.__code__.co_filename).parent)]
        folders = getattr(sys.modules.get(package), "__path__", []) if package else folder
        names = (one.name for one in iter_modules(folders, f"{package}." if package else ""))
        yield from (name for name in names if name.startswith(start))


def _users_source(module: str) -> str:
    with suppress(ImportError, ValueError):
        file = getattr(find_spec(module), "origin", None)
        if file and file.endswith(".py") and is_users_file(module.partition(".")[0], file):
            return str(file)
    return ""
