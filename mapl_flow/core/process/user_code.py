"""A user's own code, named as `file.py:name`."""

import re
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from mapl_flow.core.errors import InputError, describe, last_line, suggest
from mapl_flow.core.records import digest

_loaded: set[Path] = set()
# The folders that were added to the path, the latest first.
_folders: list[str] = []


def is_target(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[^\n]+\.py:\w+", value))


def load_target(target: str, folder: Path = Path()) -> Any:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f'"{target}" does not name a function or class. Write it as file.py:name.')
    path = folder / Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path before the colon.")
    module = _import_file(path)
    if not hasattr(module, name):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise InputError(f'{path} has no "{name}". ' + (suggest(name, own) if own else "Define it there."))
    return getattr(module, name)


def loaded_files() -> dict[str, Path]:
    """The user's files that have been run, and their neighbours, by their modules' names."""
    files = {name: getattr(module, "__file__", None) for name, module in list(sys.modules.items())}
    folders = {file.parent for file in _loaded}
    return {
        name: Path(file)
        for name, file in files.items()
        if file and name != "__main__" and Path(file).parent in folders
    }


def import_as(name: str, path: Path) -> None:
    """Make another process's name for a file hold here, where the file may have another time."""
    if not path.is_file():
        raise InputError(f"There is no file {path} on this machine.")
    sys.modules[name] = _import_file(path)


def _import_file(path: Path) -> ModuleType:
    """A file runs once until it is edited, whether it is named here or imported by a neighbour."""
    file = path.resolve()
    name = f"mapl_flow_user_{digest([str(file), file.stat().st_mtime_ns])}"
    if name in sys.modules:
        return sys.modules[name]
    _put_within_reach(file.parent)
    imported = sys.modules.get(file.stem)
    if file not in _loaded and imported and getattr(imported, "__file__", None) == str(file):
        module = sys.modules[name] = imported
    else:
        module = _execute(name, file, path)
        if file.stem.isidentifier() and (_origin(file.stem) or str(file)) == str(file):
            sys.modules[file.stem] = module
    _loaded.add(file)
    return module


def _origin(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) or name
    spec = find_spec(name)
    return (spec.origin or name) if spec else None


def _put_within_reach(folder: Path) -> None:
    """Let a file import its neighbours. They shadow another team's, and no installed package."""
    others = [entry for entry in _folders if entry != str(folder)]
    for file in folder.glob("*.py"):
        if str(Path(getattr(sys.modules.get(file.stem), "__file__", None) or "").parent) in others:
            del sys.modules[file.stem]
    if str(folder) in _folders or str(folder) not in sys.path:
        _folders[:] = [str(folder), *others]
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]


def _execute(name: str, file: Path, shown: Path) -> ModuleType:
    spec = spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        line = last_line(error, str(file))
        place = f"{shown}, line {line}" if line else shown
        raise InputError(f"{place} could not be run: {describe(error)}") from error
    return module
