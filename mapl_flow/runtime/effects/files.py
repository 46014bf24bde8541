"""Changes to files. Temporary ones, devices, logs and libraries' caches are no effect of the app."""

import gc
import io
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from mapl_flow.runtime.effects.callers import (
    IMPORTS,
    caller_of_hook,
    guarding,
    is_called_by_app,
    judge,
    module_of,
)
from mapl_flow.runtime.job_scope import sandbox_of
from mapl_flow.runtime.wrapping import Method

# What an event does, and which of its arguments are paths that it changes.
_CHANGES = {
    "open": ("write to", (0,)),
    "os.rename": ("move", (0, 1)),
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), ("remove", (0,))),
    **dict.fromkeys(("os.truncate", "os.chmod", "os.chown", "os.utime"), ("change", (0,))),
    **dict.fromkeys(("os.link", "os.symlink"), ("make", (1,))),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# All that these write is temporary, a log, a lock, a download or compiled code.
_KEEPERS = (
    *("logging", "loguru", "structlog", "langchain_core.callbacks.file", "coverage", "tempfile", *IMPORTS),
    *("filelock", "portalocker", "tiktoken", "huggingface_hub", "fastembed", "nltk.downloader", "litellm"),
    *("torch.hub", "torch._dynamo", "torch._inductor", "triton", "numba", "matplotlib.font_manager"),
)
_CACHES = {".cache", "Caches", "__pycache__"}
_DEVICES = ("/dev/null", "/dev/std", "/dev/tty", "/dev/fd/")

# Made by any run that is not live, as the app may keep one for its next run.
_temporary: set[Path] = set()
# What the app has opened for writing outside such runs, since open files were last looked for.
_opened: deque[Any] = deque(maxlen=1000)
# No run may begin while another job is still looking for the files that it has taken from that.
_searching = threading.RLock()


def _change(event: str, arguments: tuple[Any, ...]) -> None:
    if isinstance(arguments[0], int) or (event == "open" and not arguments[2] & _WRITING):
        return
    if not guarding():
        # `os.open` has no mode, and makes no file object. A lock that is held so must not set off a search.
        is_file = event == "open" and arguments[1] is not None
        if is_file and not module_of(caller_of_hook(("pathlib", "tempfile"))).startswith("mapl_flow."):
            _opened.append(Path(os.fsdecode(arguments[0])).absolute())
        return
    is_removal = event in ("os.remove", "os.rmdir")
    # `rmtree` was judged as a whole, and names what is in its folder by a descriptor.
    if is_removal and arguments[1] not in (None, -1) and not is_called_by_app():
        return
    verb, places = _CHANGES[event]
    for given in (arguments[place] for place in places):
        if verb != "remove" or os.path.lexists(given):
            judge_change(verb, given)
    if is_removal:
        _temporary.discard(_whole(arguments[0]))


def _make(event: str, arguments: tuple[Any, ...]) -> None:
    """An empty folder or database harms nothing, but may be a temporary one."""
    if sandbox_of() and (event.startswith("tempfile.") or is_temporary(arguments[0])):
        _temporary.add(_whole(arguments[0]))


EVENTS = {
    **dict.fromkeys(_CHANGES, _change),
    **dict.fromkeys(("tempfile.mkstemp", "tempfile.mkdtemp", "os.mkdir", "sqlite3.connect"), _make),
}


def is_temporary(given: Any) -> bool:
    """What `tempfile` has made for such a run, or what one has made right in the temporary folder."""
    path = _whole(given)
    # `gettempdir` would write a file to find the folder.
    if path.parent == Path(tempfile.tempdir or "/tmp").resolve() and not os.path.lexists(path):
        _temporary.add(path)
    return not _temporary.isdisjoint((path, *path.parents))


def _whole(given: Any) -> Path:
    path = Path(os.fsdecode(given))
    return path.parent.resolve() / path.name


def judge_change(verb: str, given: Any) -> None:
    path = _whole(given)
    if os.fsdecode(given).startswith((os.devnull, *_DEVICES)) or is_temporary(path):
        return
    is_cache = not _CACHES.isdisjoint(path.parts) and not is_called_by_app(tuple(sys.stdlib_module_names))
    if not (is_cache or path.suffix == ".lock"):
        judge(f'{verb} "{path.name}"', _KEEPERS)


def watch_open_files() -> None:
    """A write to a file that is open already raises no event, so each such file's own method is replaced."""
    with _searching:
        _watch_at_first()
        if paths := {_opened.pop() for _ in range(len(_opened))}:
            # Looking through all objects is slow, and most files are closed at once.
            descriptors = _identities(Path("/dev/fd").glob("*"))
            if not descriptors or descriptors & _identities(paths):
                _watch_all()


@cache
def _watch_at_first() -> None:
    _watch_all()


def _identities(paths: Any) -> set[int]:
    found = set()
    for path in paths:
        with suppress(OSError):
            found.add(path.stat().st_ino)
    return found


def _watch_all() -> None:
    # By id, as a metaclass can make its classes unhashable.
    kinds = set(map(id, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)))
    # A server freezes what it has loaded, which hides that from the list.
    is_frozen = gc.get_freeze_count()
    gc.unfreeze()
    files = [one for one in gc.get_objects() if id(type(one)) in kinds]
    if is_frozen:
        gc.freeze()
    # A lower layer writes what has been judged, and perhaps long before.
    lower = {id(getattr(one, layer, None)) for one in files for layer in ("buffer", "raw")}
    for file in files:
        with suppress(ValueError):
            if id(file) not in lower and file.writable() and isinstance(getattr(file, "name", 0), str | Path):
                path = Path(file.name).absolute()
                if path.is_file():
                    file.write = partial(_write, weakref.ref(file), path)


def _write(reference: Any, path: Path, data: Any) -> Any:
    file = reference()
    if guarding() and file not in (sys.stdout, sys.stderr):
        judge_change("write to", path)
    return type(file).write(file, data)


def _write_rows(original: Method, writer: Any, /, *arguments: Any) -> Any:
    """A CSV writer holds its file's method as that was when it was made."""
    for held in gc.get_referents(writer) if guarding() else ():
        if isinstance(file := getattr(held, "__self__", None), io.TextIOWrapper):
            file.write("")
    return original(writer, *arguments)


WRAPPERS: dict[str, Method] = {"_csv: Writer: writerow writerows": _write_rows}
