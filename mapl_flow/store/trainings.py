"""Trainings, their metrics, and the versions that they make."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from sqlalchemy import Connection, func, select

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.process.fsync import sync, sync_tree, write_durably
from mapl_flow.core.records import now
from mapl_flow.core.versions import AgentSettings, Artifact, Version
from mapl_flow.store import tables
from mapl_flow.store.database import Database, lock
from mapl_flow.store.deleted import deleted_sources
from mapl_flow.store.run_rows import from_row, to_row

# A training is abandoned when its process dies without a word.
TrainingStatus = Literal["running", "finished", "failed", "interrupted", "abandoned"]
# Format 2 has settings. A release that knows only 1 refuses it, and so cannot answer without them.
_MANIFEST_FORMAT = 2
# Another process holds a dead training's lock for as long as it takes to mark it.
_LOCK_SECONDS = 2


@dataclass(frozen=True)
class TrainingRecord:
    id: str
    team: str
    algorithm: str
    parent: str
    config: Mapping[str, Any]
    tasks: str | None  # a hash of their ids, or None for a training from logged runs
    reward: str | None
    status: TrainingStatus = "running"
    error: str | None = None
    started_at: datetime = field(default_factory=now)


class TrainingLog:
    def __init__(self, database: Database, weights: Path) -> None:
        self._database = database
        self.weights = weights

    def team_folder(self, team: str) -> Path:
        return self.weights / re.sub(r"[^\w-]+", "_", team)[:64]

    def folder(self, record: TrainingRecord | Version) -> Path:
        """Where a training keeps its checkpoint and then its version."""
        training = record.training if isinstance(record, Version) else record.id
        return self.team_folder(record.team) / f"{record.algorithm}-{training[:8]}"

    def _lock_file(self, record: TrainingRecord) -> Path:
        folder = self.folder(record)
        return folder.with_name(f"{folder.name}.lock")

    @contextmanager
    def running(self, record: TrainingRecord) -> Iterator[None]:
        """Begin a training, under a lock that the system frees if this process is killed."""
        path = self._lock_file(record)
        # First, so that a store that is refused gets no folder of weights.
        self.mark_abandoned()
        try:
            held = FileLock(path).acquire(timeout=_LOCK_SECONDS)
        except Timeout:
            raise InputError(
                f"The training to resume, {record.id[:8]}, is still running. Stop it first."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.weights} cannot hold weights: {error.strerror}. Name a folder in MAPL_FLOW_WEIGHTS."
            ) from None
        with held:
            self.begin(record)
            try:
                yield
            finally:
                # If the store could not be told of the end, the file stays, for `mark_abandoned`.
                with suppress(MaplFlowError, OSError):
                    if record.id not in {one.id for one in self._running()}:
                        path.unlink()

    def _running(self) -> list[TrainingRecord]:
        rows = self._database.rows(select(tables.trainings).filter_by(status="running"))
        return [from_row(TrainingRecord, row) for row in rows]

    def mark_abandoned(self) -> None:
        """Nothing can be told of a training whose lock is on another machine's disk, so it is left."""
        for record in self._running():
            if (path := self._lock_file(record)).exists():
                with suppress(OSError, MaplFlowError), FileLock(path, timeout=0):
                    self.stop(record.id, "abandoned", "Its process ended before it did.")

    def begin(self, record: TrainingRecord) -> None:
        """Add a training, or mark one as running again."""
        with self._database.transaction(write=True) as connection:
            row = to_row(tables.trainings, record)
            if not connection.execute(tables.trainings.update().filter_by(id=record.id), row).rowcount:
                connection.execute(tables.trainings.insert(), row)

    def stop(self, training: str, status: TrainingStatus, error: str | None) -> None:
        """One that has listed its version stays finished. To resume it would write over that version."""
        running = tables.trainings.update().filter_by(id=training, status="running")
        self._database.write(running.values(status=status, error=error))

    def unfinished(self, team: str, algorithm: str) -> list[TrainingRecord]:
        """Newest first."""
        table = tables.trainings
        query = select(table).filter_by(team=team, algorithm=algorithm).where(table.c.status != "finished")
        rows = self._database.rows(query.order_by(table.c.serial.desc()))
        return [from_row(TrainingRecord, row) for row in rows]

    def add_step(self, training: str, step: int, metrics: Mapping[str, float]) -> None:
        table = tables.training_steps
        self._database.write(
            # A resumed training repeats the steps after its checkpoint.
            table.delete().where(table.c.training == training, table.c.step >= step),
            table.insert().values(training=training, step=step, metrics=dict(metrics), created_at=now()),
        )

    def finish(self, record: TrainingRecord, unnamed: Version) -> Version:
        """Name the version and list it. Its files are on disk first, so it is never half there."""
        folder = self.folder(record)
        sync_tree(folder)
        for above in (folder.parent, self.weights, self.weights.parent):
            sync(above)
        with self._database.transaction(write=True) as connection:
            version = self._list(connection, unnamed, folder)
            connection.execute(tables.trainings.update().filter_by(id=record.id).values(status="finished"))
        return version

    def add(self, unnamed: Version) -> Version:
        """Name and list a version that no training made. It has no files."""
        record = TrainingRecord(
            unnamed.training, unnamed.team, unnamed.algorithm, unnamed.parent, {}, None, None, "finished"
        )
        with self._database.transaction(write=True) as connection:
            connection.execute(tables.trainings.insert(), to_row(tables.trainings, record))
            return self._list(connection, unnamed)

    def _list(self, connection: Connection, unnamed: Version, folder: Path | None = None) -> Version:
        table, team = tables.versions, unnamed.team
        lock(connection, "versions")
        number = (connection.scalar(select(func.max(table.c.number)).filter_by(team=team)) or 0) + 1
        # Its parent may have lost examples since it was read.
        gone = deleted_sources(connection, {one.source for one in unnamed.examples if one.source})
        version = replace(unnamed, name=f"v{number}")
        version = version.without([one for one in version.examples if one.source in gone])
        if folder:
            write_durably(folder / "version.json", json.dumps(self.to_manifest(version), indent=1))
        row = {"team": team, "number": number, "training": version.training}
        connection.execute(table.insert().values(**row, manifest=self.to_manifest(version)))
        return version

    def rewrite(self, version: Version) -> None:
        """Bring its file up to date, if it has one here."""
        if (file := self.folder(version) / "version.json").exists():
            write_durably(file, json.dumps(self.to_manifest(version), indent=1))

    def versions(self, team: str) -> list[Version]:
        query = select(tables.versions.c.manifest).filter_by(team=team).order_by(tables.versions.c.number)
        return [self.from_manifest(manifest) for manifest in self._database.scalars(query)]

    def teams(self) -> list[str]:
        """Those that have a version."""
        return sorted(self._database.scalars(select(tables.versions.c.team).distinct()))

    def to_manifest(self, version: Version) -> dict[str, Any]:
        # Paths are relative, so that a store can be moved together with its weights.
        artifacts = {
            name: {"kind": artifact.kind, "path": artifact.path.relative_to(self.weights).as_posix()}
            for name, artifact in version.artifacts.items()
        }
        return {
            "format": _MANIFEST_FORMAT if version.settings else 1,
            **vars(version),
            "artifacts": artifacts,
            "settings": {name: asdict(own) for name, own in version.settings.items()},
            "created_at": version.created_at.isoformat(),
        }

    def from_manifest(self, manifest: Any) -> Version:
        if manifest["format"] > _MANIFEST_FORMAT:
            raise InputError(f"Version {manifest['name']} was made by a newer mapl-flow. Upgrade to use it.")
        listed, settings = manifest["artifacts"].items(), manifest.get("settings", {}).items()
        version: Version = from_row(
            Version,
            manifest,
            artifacts={name: Artifact(own["kind"], self.weights / own["path"]) for name, own in listed},
            settings={name: AgentSettings.from_json(own) for name, own in settings},
            runs=tuple(manifest["runs"]),
            inputs=tuple(manifest["inputs"]),
            created_at=datetime.fromisoformat(manifest["created_at"]),
        )
        return version
