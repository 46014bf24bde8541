"""The texts that the app's authors wrote: the strings in its code, and the prompt files near that."""

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from mapl_flow.core.process.fingerprints import is_users_file

# Not JSON or logs, which hold prompts as they were sent.
_PROMPT_FILES = (".txt", ".md", ".yaml", ".yml", ".toml", ".j2", ".jinja", ".jinja2", ".prompt", ".prompty")
_MOST_BYTES = 2**20


def texts_with(word: str) -> Iterator[str]:
    """An f-string gives the parts around its placeholders."""
    modules = set(_modules())
    # A notebook's cells are kept there, with no time of a file.
    cells = ["".join(kept[2]) for kept in linecache.cache.copy().values() if len(kept) > 1 and not kept[1]]
    for code in (one for one in (*map(_read, modules), *cells) if word in one):
        with suppress(SyntaxError, ValueError):
            constants = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
            yield from (one for one in constants if isinstance(one, str) and word in one)
    folders = {Path().absolute(), *(module.parent for module in modules)}
    near = {file for folder in folders for pattern in ("*.*", "*/*.*") for file in _found(folder, pattern)}
    yield from (text for file in near if file.suffix in _PROMPT_FILES and word in (text := _read(file)))


def _modules() -> Iterator[Path]:
    for name, module in sys.modules.copy().items():
        # To ask a lazy module for anything would load it.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and is_users_file(name.partition(".")[0], file):
            yield Path(file)


def _found(folder: Path, pattern: str) -> Iterator[Path]:
    with suppress(OSError):
        yield from folder.glob(pattern)


def _read(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _MOST_BYTES:
            return file.read_text("utf-8-sig", "replace")
    return ""
