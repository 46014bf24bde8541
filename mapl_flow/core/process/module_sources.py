"""The source of one of the user's modules, found and read without importing it."""

import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any

from mapl_flow.core.process.code_text import parsed
from mapl_flow.core.process.own_code import is_users_file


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
