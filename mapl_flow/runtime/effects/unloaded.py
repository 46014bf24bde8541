"""The app's modules that a graph would be the first to import. They have no objects to look at yet."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from pkgutil import iter_modules
from types import CodeType, FunctionType
from typing import Any, NamedTuple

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
            with suppress(OSError, SyntaxError):
                if module not in sys.modules and (file := users_source(module)):
                    yield Unloaded(function.__code__, module, list(ast.walk(tree_in(file))))


def _imported_by(function: FunctionType) -> Iterator[str]:
    own = function.__globals__.get("__package__")
    for level, name in text_of(function.__code__).imports:
        with suppress(ImportError):
            yield resolve_name("." * level + name, own)
    yield from names_chosen_in(function)


def names_chosen_in(function: FunctionType) -> Iterator[str]:
    for start in imports_chosen_in(function):
        package = start.rpartition(".")[0] if start else function.__globals__.get("__package__")
        yield start
        # If the package is not loaded either, it may hold anything.
        yield package or ""
        folder = [str(Path(function.__code__.co_filename).parent)]
        folders = getattr(sys.modules.get(package), "__path__", []) if package else folder
        names = (one.name for one in iter_modules(folders, f"{package}." if package else ""))
        yield from (name for name in names if name.startswith(start))


def users_source(module: str) -> str:
    with suppress(ImportError, ValueError, KeyError):
        file = getattr(_spec_of(module), "origin", None)
        if file and file.endswith(".py") and is_users_file(module.partition(".")[0], file):
            return str(file)
    return ""


def tree_in(file: str) -> Any:
    return parsed(decode_source(Path(file).read_bytes()))


def _spec_of(module: str) -> ModuleSpec | None:
    """`find_spec` would import the package."""
    package = module.rpartition(".")[0]
    if not package or hasattr(sys.modules.get(package), "__path__"):
        return find_spec(module)
    folders = getattr(_spec_of(package), "submodule_search_locations", None)
    return PathFinder.find_spec(module, list(folders)) if folders else None
