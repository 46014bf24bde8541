"""The folder that every run and all feedback pass through on their way to the database. Processes share it.

TIME_RUN_THREAD_UNIQUE.json    an entry that waits, as spool_entries.py has it. An app's ids follow THREAD.
... .refused                   one that is damaged, or that the database would not take
processes/NAME/                a process's half-written files, and a note of each run that it has going
processes/NAME.lock            held while that folder is in use. The system frees it if the process dies.
moving.lock                    held by whoever is moving the entries that others have left

A file outlasts its process as soon as it is written, and its machine once it is synced.
"""

import os
import shutil
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.fsync import sync
from mapl_flow.core.records import Run, digest, new_id
from mapl_flow.store.database import Database
from mapl_flow.store.spool_entries import NewerFormatError, Spooled

_MEGABYTES = 1000
# What the smallest file takes on disk.
_BLOCK = 4096
# As many as a file's name has room for.
_MOST_APP_IDS = 12
# `open` makes twice as many system calls, and the caller waits for each.
_APPENDING = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._most_bytes = _limit()
        self._lock = threading.RLock()
        self._claim: FileLock | None = None
        self._own = folder / "processes" / new_id()
        self._last_time = 0
        self._bytes, self._count_again_at = 0, 0.0

    def path_for(self, entry: Spooled) -> Path:
        return self.folder / self._name(entry)

    def add(self, entry: Spooled, path: Path | None = None, note: str | None = None) -> None:
        """Raises OSError if there is no room. A run's note becomes its entry, which saves making a file."""
        data, path = entry.encoded(), path or self.path_for(entry)
        if self._bytes + (size := max(len(data), _BLOCK)) > self._most_bytes:
            raise OSError(f"it is full, at {self._most_bytes / 1e6:g} MB (MAPL_FLOW_SPOOL_MB)")
        with self._lock:
            os.replace(self._append(note or f"{path.name[:20]}.partial", data), path)  # noqa: PTH105
        self._bytes += size

    def note(self, entry: Spooled) -> str:
        """Returns its name. It becomes an entry if this process ends before it has removed the file."""
        self._bytes += len(data := entry.encoded())
        with self._lock:
            self._append(name := self._name(entry), data)
        return name

    def remove_note(self, name: str) -> None:
        with suppress(OSError):
            (self._own / name).unlink()

    def sync(self, paths: Iterable[Path]) -> None:
        for path in (*paths, self.folder, self.folder.parent):
            # It may have been moved.
            with suppress(OSError):
                sync(path)

    def leave(self) -> None:
        """Give up this process's folder, if it has no notes left."""
        with self._lock, suppress(OSError):
            if self._claim:
                self._own.rmdir()
                claim, self._claim = self._claim, None
                claim.release()
                Path(claim.lock_file).unlink(missing_ok=True)
                self._own = self._own.with_name(new_id())

    def adopt(self) -> None:
        """Make entries of the notes of processes that have died."""
        for folder in _within(self._own.parent):
            if not folder.suffix and folder != self._own:
                with suppress(OSError):
                    with FileLock(folder.with_suffix(".lock"), timeout=0):
                        for note in _within(folder, ".json"):
                            if note.stat().st_size:
                                note.replace(self.folder / note.name)
                        shutil.rmtree(folder, ignore_errors=True)
                    folder.with_suffix(".lock").unlink(missing_ok=True)

    def turn(self) -> FileLock:
        """The folder keeps strangers out. A lock that root's cron job has made must not keep the app out."""
        return FileLock(self.folder / "moving.lock", mode=0o666, timeout=0)

    def waiting(self) -> list[Path]:
        """Oldest first."""
        return _within(self.folder, ".json")

    def named(self, name: str) -> Iterator[Path]:
        """The notes and entries that may be of a run's id or its start, of an app's id, or of a thread."""
        marks = (f"_{name}", f"_{_short(name)}")
        # One folder after another, and notes first, as a run may end meanwhile.
        folders = (*_within(self._own.parent), self.folder)
        return (path for folder in folders for path in _within(folder, ".json", marks=marks))

    def entries(self) -> Iterator[tuple[Path, Spooled | None]]:
        """Every file that holds a run's text, notes too."""
        self.adopt()
        notes = [note for folder in _within(self._own.parent) for note in _within(folder, ".json")]
        return read_entries([*_within(self.folder, ".json", ".refused"), *notes])

    def remove(self, runs: Collection[str]) -> None:
        """The files of some runs and their feedback."""
        for path, entry in self.entries():
            if any(run in runs for run in (entry.runs if entry else path.stem.split("_")[1:2])):
                path.unlink(missing_ok=True)
        self.sync(())

    def measure(self) -> None:
        """Other processes add and remove files too. Counting them takes a twentieth of the time at most."""
        if (began := time.monotonic()) >= self._count_again_at:
            size = 0
            for path in _within(self.folder, ".json", ".refused"):
                with suppress(OSError):
                    size += max(path.stat().st_size, _BLOCK)
            self._bytes, self._count_again_at = size, began + 20 * (time.monotonic() - began)

    def _name(self, entry: Spooled) -> str:
        self._last_time = moment = max(time.time_ns(), self._last_time + 1)
        run = entry.record
        names = (run.thread, *run.app_run_ids[-_MOST_APP_IDS:]) if isinstance(run, Run) else (None,)
        return f"{moment:020}_{entry.run}_{'_'.join(map(_short, names))}_{self._own.name[:8]}.json"

    def _append(self, name: str, data: bytes) -> str:
        path = f"{self._own}{os.sep}{name}"
        try:
            file = os.open(path, _APPENDING, 0o666)
        except (FileNotFoundError, NotADirectoryError):
            self._enter()
            file = os.open(path, _APPENDING, 0o666)
        try:
            try:
                while data:
                    data = data[os.write(file, data) :]
            finally:
                os.close(file)
        except OSError:
            Path(path).unlink(missing_ok=True)
            raise
        return path

    def _enter(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._own.parent.mkdir(exist_ok=True)
        # Before the folder is made, so that no other process takes it for a dead one's.
        claim = FileLock(self._own.with_suffix(".lock"), thread_local=False)
        if self._claim:
            self._claim.release()
        claim.acquire()
        self._claim = claim
        self._own.mkdir(exist_ok=True)


def spool_folder(database: Database, home: Path) -> Path:
    """Stores may share a root. A SQLite file's own folder is named so that the two can be moved together."""
    given = os.environ.get("MAPL_FLOW_SPOOL")
    if database.file and not given:
        return home / "spool" / database.file.name
    url = database.engine.url
    # A password or a timeout may change during an outage, and the store is still the same.
    where = [url.query.get(key) for key in ("host", "hostaddr", "port", "dbname", "service", "options")]
    root = Path(given).expanduser().resolve() if given else home / "spool"
    return root / digest([url.host, url.port or 5432, url.database or url.username, where])[:16]


def read_entries(paths: Iterable[Path]) -> Iterator[tuple[Path, Spooled | None]]:
    """Those that are still there. None is for one that cannot be read."""
    for path in paths:
        try:
            yield path, Spooled.decoded(path.read_bytes())
        except FileNotFoundError:
            continue
        except (ValueError, OSError, NewerFormatError):
            yield path, None


def _limit() -> float:
    given = os.environ.get("MAPL_FLOW_SPOOL_MB") or _MEGABYTES
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e6
    raise InputError(f'MAPL_FLOW_SPOOL_MB is a number of megabytes, such as 1000, and cannot be "{given}".')


@lru_cache(maxsize=8)
def _short(name: str | None) -> str:
    return digest(name)[:8]


def _within(folder: Path, *suffixes: str, marks: tuple[str, str] = ("", "")) -> list[Path]:
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
    found = (
        name for name in names if (marks[0] in name or marks[1] in name) and name.endswith(suffixes or "")
    )
    return [folder / name for name in sorted(found)]
