"""A folder in which runs wait while their store cannot be written. Several processes share it.

TIME_RUN_THREAD_UNIQUE.json    an entry that waits, as spool_entries.py has it. An app's ids follow THREAD.
... .refused                   one that is damaged, or that the store would not take
processes/NAME/                a process's half-written files, and a note of each run that it has going
processes/NAME.lock            held while that folder is in use. The system frees it if the process dies.
moving.lock                    held by whoever moves entries to the store, or removes them
"""

import os
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.process.fsync import sync
from mapl_flow.core.records import Run, digest, new_id
from mapl_flow.store.database import Database
from mapl_flow.store.spool_entries import NewerFormatError, Spooled

_MEGABYTES = 1000
# What the smallest file takes on disk.
_BLOCK = 4096
_LOCK_SECONDS = 60
# As many as a file's name has room for.
_MOST_APP_IDS = 12


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._most_bytes = _limit()
        self._lock = threading.RLock()
        self._claim: FileLock | None = None
        self._own = folder / "processes" / new_id()
        self._last_time = 0
        self._bytes, self._count_again_at = 0, 0.0

    def add(self, entry: Spooled) -> None:
        """It is on disk when this returns. Raises OSError if there is no room."""
        data = entry.encoded()
        with self._lock:
            size = max(len(data), _BLOCK)
            if self._size() + size > self._most_bytes:
                raise OSError(f"it is full, at {self._most_bytes / 1e6:g} MB (MAPL_FLOW_SPOOL_MB)")
            self._write(data, self.folder / self._name(entry), durable=True)
            self._bytes += size

    def note(self, run: Run) -> Path:
        """The run becomes an entry if this process ends before it has removed the file."""
        entry = Spooled("run", run.id, run)
        with self._lock:
            self._write(entry.encoded(), path := self._own / self._name(entry), durable=False)
        return path

    def leave(self) -> None:
        """Give up this process's folder, which has no notes left."""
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
                            note.replace(self.folder / note.name)
                        shutil.rmtree(folder, ignore_errors=True)
                    folder.with_suffix(".lock").unlink(missing_ok=True)

    def waiting(self, named: str = "") -> list[Path]:
        """Oldest first. `named` is the start of a part of their names, such as a run's id."""
        return _within(self.folder, ".json", holding=named and f"_{named}")

    def find(self, *, run: str = "", thread: str | None = None) -> list[Spooled]:
        """The waiting entries of runs whose id starts so, or of a thread. Oldest first."""
        found = (entry for _, entry in _read(self.waiting(run if thread is None else _short(thread))))
        return [entry for entry in found if entry and entry.run.startswith(run)]

    def find_by_app_id(self, given: str) -> list[Spooled]:
        found = (entry for _, entry in _read(self.waiting(_short(given))))
        return [entry for entry in found if entry and given in getattr(entry.record, "app_run_ids", ())]

    def entries(self) -> Iterator[tuple[Path, Spooled | None]]:
        """Every file that holds a run's text, notes too. None is for one that cannot be read."""
        self.adopt()
        notes = [note for folder in _within(self._own.parent) for note in _within(folder, ".json")]
        return _read([*_within(self.folder, ".json", ".refused"), *notes])

    def remove(self, runs: Collection[str]) -> int:
        """Remove the files of some runs and their feedback, and count them. The caller holds `locked`."""
        removed = 0
        for path, entry in self.entries():
            if any(run in runs for run in (entry.runs if entry else path.stem.split("_")[1:2])):
                path.unlink(missing_ok=True)
                removed += 1
        if removed:
            sync(self.folder)
        return removed

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No entry moves to the store meanwhile. Do not flush the store's writer within it."""
        if not self.folder.is_dir():
            yield
            return
        try:
            # The folder keeps others out. A lock that root's cron job has made must not keep the app out.
            held = FileLock(self.folder / "moving.lock", mode=0o666).acquire(timeout=_LOCK_SECONDS)
        except Timeout:
            raise MaplFlowError(f"The spool {self.folder} is busy. Try again.") from None
        except OSError as error:
            raise MaplFlowError(f"The spool {self.folder} could not be used: {error.strerror}") from None
        try:
            with held:
                yield
        finally:
            self._count_again_at = 0

    def _name(self, entry: Spooled) -> str:
        self._last_time = max(time.time_ns(), self._last_time + 1)
        run = entry.record
        names = (run.thread, *run.app_run_ids[-_MOST_APP_IDS:]) if isinstance(run, Run) else (None,)
        return f"{self._last_time:020}_{entry.run}_{'_'.join(map(_short, names))}_{new_id()[:8]}.json"

    def _write(self, data: bytes, path: Path, *, durable: bool) -> None:
        if not (self._claim and self._own.is_dir()):
            self._enter()
        partial = self._own / "writing.partial"
        try:
            partial.write_bytes(data)
            if durable:
                sync(partial)
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        if durable:
            sync(self.folder)

    def _enter(self) -> None:
        if not self.folder.is_dir():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            sync(self.folder.parent)
        self._own.parent.mkdir(exist_ok=True)
        # Before the folder is made, so that no other process takes it for a dead one's.
        claim = FileLock(self._own.with_suffix(".lock"), thread_local=False)
        if self._claim:
            self._claim.release()
        claim.acquire()
        self._claim = claim
        self._own.mkdir(exist_ok=True)

    def _size(self) -> int:
        """Other processes add files too. Counting them again takes a twentieth of the time at most."""
        if (began := time.monotonic()) >= self._count_again_at:
            self._bytes = 0
            for path in _within(self.folder, ".json", ".refused"):
                with suppress(FileNotFoundError):
                    self._bytes += max(path.stat().st_size, _BLOCK)
            self._count_again_at = began + 20 * (time.monotonic() - began)
        return self._bytes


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


def _limit() -> float:
    given = os.environ.get("MAPL_FLOW_SPOOL_MB") or _MEGABYTES
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e6
    raise InputError(f'MAPL_FLOW_SPOOL_MB is a number of megabytes, such as 1000, and cannot be "{given}".')


def _short(name: str | None) -> str:
    return digest(name)[:8]


def _within(folder: Path, *suffixes: str, holding: str = "") -> list[Path]:
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
    return [folder / name for name in sorted(n for n in names if holding in n and n.endswith(suffixes or ""))]


def _read(paths: list[Path]) -> Iterator[tuple[Path, Spooled | None]]:
    for path in paths:
        try:
            yield path, Spooled.decoded(path.read_bytes())
        except FileNotFoundError:
            continue
        except (ValueError, OSError, NewerFormatError):
            yield path, None
