"""A user's own code, named as `file.py:name`, or for a graph as `package.module:name`."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from mapl_flow.core.errors import InputError, describe, last_line, suggest
from mapl_flow.core.process.own_code import count_as_app
from mapl_flow.core.records import digest

_INIT = "__init__.py"
_loaded: set[Path] = set()
# The folders that were added to the path, the latest first.
_folders: list[str] = []
# Those of the project that was entered last.
_project: list[Path] = []


def is_target(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[^\n]+\.py:\w+", value))


def is_module_target(value: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", value)) and not is_target(value)


def load_target(target: str, folder: Path = Path()) -> Any:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f'"{target}" does not name a function or class. Write it as file.py:name.')
    path = folder / Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path before the colon.")
    return _member(_import_file(path), name, path)


def load_module_target(target: str, folder: Path) -> Any:
    """The module is installed, or else is in the folder or its `src`."""
    dotted, _, name = target.rpartition(":")
    _put_within_reach(folder.resolve(), folder.resolve() / "src")
    with _explained(dotted, ""):
        module = import_module(dotted)
        count_as_app(getattr(module, "__file__", None) or "")
        return _member(module, name, dotted)


def _member(module: ModuleType, name: str, shown: Path | str) -> Any:
    if not hasattr(module, name):
        own = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", "") == module.__name__ or "Graph" in type(value).__name__
        ]
        raise InputError(f'{shown} has no "{name}". ' + (suggest(name, own) if own else "Define it there."))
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
    own = file.parent if file.name == _INIT else file.with_suffix("")
    root = next(folder for folder in own.parents if not (folder / _INIT).is_file() or folder == folder.parent)
    _put_within_reach(root, own.parent)
    module, full_name = _imported(file, own.name), name
    if not module and (own.parent / _INIT).is_file() and own.name.isidentifier():
        full_name = f"{_import_file(own.parent / _INIT).__name__}.{own.name}"
        # A package often imports its own modules.
        module = _imported(file, own.name)
    is_plain = own.name.isidentifier() and (_origin(own.name) or str(file)) == str(file)
    if not module:
        if file.name == _INIT and is_plain and full_name == name:
            full_name = own.name
        module = _execute(full_name, file, path)
    if is_plain:
        sys.modules[own.name] = module
    sys.modules[name] = module
    _loaded.add(file)
    return module


def _imported(file: Path, stem: str) -> ModuleType | None:
    """As other code has imported it, in a package or not."""
    if file in _loaded:
        return None
    alike = (module for name, module in list(sys.modules.items()) if name.rpartition(".")[2] == stem)
    return next((one for one in alike if Path(getattr(one, "__file__", None) or "").resolve() == file), None)


def _origin(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) or name
    spec = find_spec(name)
    return (spec.origin or name) if spec else None


def use_project(folders: Iterable[Path]) -> None:
    """Code within these can import from all of them, and they come before a file's own neighbours."""
    _project[:] = [folder.resolve() for folder in folders if folder.is_dir()]
    _put_within_reach(*_project)


def _put_within_reach(*folders: Path) -> None:
    """Let code import what is in these. That shadows another team's modules, and no installed package."""
    if any(folders[-1].is_relative_to(folder) for folder in _project):
        folders = (*_project, *folders)
    own = [str(folder) for folder in dict.fromkeys(folders) if folder.is_dir()]
    others = [entry for entry in _folders if entry not in own]
    for folder in map(Path, own):
        for found in (*folder.glob("*.py"), *(file.parent for file in folder.glob(f"*/{_INIT}"))):
            _forget(found.stem, others)
    _folders[:] = [*(entry for entry in own if entry in _folders or entry not in sys.path), *others]
    sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]
    invalidate_caches()


def _forget(name: str, folders: list[str]) -> None:
    """A module or a package, if it came from one of these folders."""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    if str(file.parent.parent if file.name == _INIT else file.parent) in folders:
        for one in [one for one in sys.modules if one.partition(".")[0] == name]:
            del sys.modules[one]


def _execute(name: str, file: Path, shown: Path) -> ModuleType:
    spec = spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    try:
        with _explained(shown, str(file)):
            spec.loader.exec_module(module)
    except InputError:
        del sys.modules[name]
        raise
    package, _, own = name.rpartition(".")
    if package in sys.modules:
        vars(sys.modules[package]).setdefault(own, module)
    return module


def _is_in_project(file: str) -> bool:
    return "-packages" not in file and file != __file__ and any(map(Path(file).is_relative_to, _project))


@contextmanager
def _explained(shown: Path | str, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        line = last_line(error, file)
        place = f"{shown}, line {line}" if line else shown
        frames = [frame for frame in extract_tb(error.__traceback__) if _is_in_project(frame.filename)]
        if frames and frames[-1].filename != file:
            place = f"{os.path.relpath(frames[-1].filename)}, line {frames[-1].lineno}"
        fix = ". Install it where mapl-flow is installed." * isinstance(error, ModuleNotFoundError)
        raise InputError(f"{place} could not be run: {describe(error)}{fix}") from error
