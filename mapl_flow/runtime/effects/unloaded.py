"""The app's modules that a graph would be the first to import. They have no objects to look at yet."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from pkgutil import iter_modules
from types import CodeType, FunctionType
from typing import NamedTuple

from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.process.module_sources import tree_in, users_source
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
