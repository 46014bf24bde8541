"""Which files are the app's own, and which are a library's."""

import csv
import os
import re
import sys
import sysconfig
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType

_OURS = ("mapl_flow", "mapl_graphs", "mapl_trainers")
_FRAMEWORKS = re.compile(r"langchain(_\w+)?|langgraph(_supervisor|_swarm)?|deepagents")
_IN_SITE = re.compile(r".*[/\\](site|dist)-packages[/\\][^/\\]+")
_apps: set[Path] = set()
# Libraries' files that hold a worker which polls. For a run's effects, they count as the app's.
workers_files: set[str] = set()


@lru_cache(maxsize=4096)
def is_users_file(top: str, file: str, package: str = "") -> bool:
    """`top` starts its module's name. An installed `package` counts as the user's."""
    if top in _OURS:
        return False
    if installed := _installed_as(file):
        return top == package or installed in _apps
    if not Path(file).is_absolute():
        # With no file, it was typed in, or else is compiled into Python or a library.
        return top not in sys.modules or top == "__main__" or top.startswith("mapl_flow_user_")
    return not file.startswith(sysconfig.get_path("stdlib") + os.sep)


def is_users_module(name: str) -> bool:
    return is_users_file(name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or "")


def is_apps_code(module: str, code: CodeType) -> bool:
    return code.co_filename in workers_files or is_users_file(module.partition(".")[0], code.co_filename)


def count_as_app(file: str) -> None:
    """An app may be installed as any library is. Its whole package is then the user's."""
    installed = _installed_as(file)
    if installed and installed not in _apps and not _FRAMEWORKS.fullmatch(installed.name):
        _apps.add(installed)
        is_users_file.cache_clear()


@lru_cache(maxsize=2**15)
def _installed_as(file: str) -> Path | None:
    """The package, or the single module, that the file was installed in."""
    if found := _IN_SITE.match(file):
        return Path(found[0])
    path = Path(file)
    for folder in path.parents if path.is_absolute() else ():
        if (within := path.relative_to(folder)).as_posix() in _installed_in(folder):
            return folder / within.parts[0]
    return None


@lru_cache(maxsize=4096)
def _installed_in(folder: Path) -> frozenset[str]:
    """`pip install --target` puts libraries in any folder, also among the app's own files."""
    files: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        with suppress(OSError), record.open(encoding="utf-8", errors="replace", newline="") as rows:
            files.update(row[0] for row in csv.reader(rows) if row)
    return frozenset(files)
