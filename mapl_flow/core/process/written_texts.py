"""The texts that the app's authors wrote: the strings in its code, and the prompt files near that."""

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import ModuleType

from mapl_flow.core.process.code_text import parsed
from mapl_flow.core.process.own_code import is_users_file

_PROMPT_FILE = re.compile(r".*\.(txt|md|json|ya?ml|toml|j2|jinja2?|prompty?)")
# Hidden things, libraries, and what holds prompts as they were sent.
_NOT_WRITTEN = re.compile(r"(?i)\..*|.*-packages|node_modules|v?env|(log|run|output|transcript)s?(\W.*)?")
_MOST_BYTES, _MOST_FOLDERS, _DEEPEST = 2**20, 2000, 4
# The names of their modules, of which there are thousands.
_of_libraries: set[str] = set()


def texts_with(word: str) -> Iterator[str]:
    """What code puts into a string, by an f-string or by `+`, is given as `{}`."""
    modules = set(_modules())
    # A notebook's cells are kept there, with no time of a file.
    cells = ["".join(kept[2]) for kept in linecache.cache.copy().values() if len(kept) > 1 and not kept[1]]
    for code in (one for one in (*map(_read, modules), *cells) if word in one):
        yield from (text for text in _templates_in(code) if word in text)
    folders = {Path().absolute(), *(module.parent for module in modules)}
    files = {file for top in folders for file in _prompt_files(top)}
    yield from (text.replace("\\n", "\n") for text in map(_read, files) if word in text)


@lru_cache(maxsize=512)
def _templates_in(code: str) -> tuple[str, ...]:
    try:
        return tuple(text for text in map(_template, ast.walk(parsed(code))) if text != "{}")
    except (SyntaxError, ValueError, RecursionError):
        return ()


def _template(node: ast.AST) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(map(_template, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _template(left) + _template(right)
    return "{}"


def _modules() -> Iterator[Path]:
    loaded = sys.modules.copy()
    for name in loaded.keys() - _of_libraries:
        # To ask a lazy module for anything would load it.
        file = vars(loaded[name]).get("__file__") if type(loaded[name]) is ModuleType else None
        if isinstance(file, str) and is_users_file(name.partition(".")[0], file):
            yield Path(file)
        elif file:
            _of_libraries.add(name)


def _prompt_files(top: Path) -> Iterator[Path]:
    for folder, inner, names in islice(os.walk(top), _MOST_FOLDERS):
        goes_on = len(Path(folder).parts) - len(top.parts) < _DEEPEST
        inner[:] = [name for name in inner if goes_on and not _NOT_WRITTEN.fullmatch(name)]
        own = (name for name in names if _PROMPT_FILE.fullmatch(name) and not _NOT_WRITTEN.fullmatch(name))
        yield from (Path(folder, name) for name in own)


def _read(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _MOST_BYTES:
            return file.read_text("utf-8-sig", "replace")
    return ""
