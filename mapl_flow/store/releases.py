"""How each version scored, and which one is live."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import Connection, select

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.process.fsync import replace_durably
from mapl_flow.core.records import BASE, digest, new_id, now
from mapl_flow.core.versions import Version
from mapl_flow.store import tables
from mapl_flow.store.database import Database, lock
from mapl_flow.store.run_rows import from_row, to_row
from mapl_flow.store.trainings import TrainingLog

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """One evaluation of a version, or of one agent in it. `scores` has each task's outcomes, by its id.

    Release 0.1 kept a task's mean in their place, or None if none of its runs was scored.
    """

    team: str
    version: str
    reward: str
    agent: str | None
    scores: Mapping[str, Sequence[float | str] | float | None]
    created_at: datetime = field(default_factory=now)

    @property
    def outcomes(self) -> dict[str, Sequence[Any]]:
        return {
            task: own if isinstance(own, Sequence) else ["failed" if own is None else own]
            for task, own in self.scores.items()
        }


@dataclass(frozen=True)
class Promotion:
    """`version` became the live one."""

    team: str
    version: str
    kind: Literal["promote", "force", "rollback"]
    created_at: datetime = field(default_factory=now)


class ReleaseLog:
    def __init__(self, database: Database, trainings: TrainingLog) -> None:
        self._database, self._trainings = database, trainings

    def add_scores(self, scores: Scores) -> None:
        self._database.write(tables.evaluations.insert().values(to_row(tables.evaluations, scores)))

    def teams(self) -> list[str]:
        """Those that have an evaluation."""
        return sorted(self._database.scalars(select(tables.evaluations.c.team).distinct()))

    def scores(self, team: str) -> list[Scores]:
        """Newest first."""
        query = select(tables.evaluations).filter_by(team=team).order_by(tables.evaluations.c.serial.desc())
        return [from_row(Scores, row) for row in self._database.rows(query)]

    def history(self, team: str) -> list[Promotion]:
        """Oldest first."""
        query = select(tables.promotions).filter_by(team=team).order_by(tables.promotions.c.serial)
        return [from_row(Promotion, row) for row in self._database.rows(query)]

    def live(self, team: str, *, patience: float | None = None) -> str:
        """Asking makes no store where there is none. `patience` is for a server, which can hang."""
        if self._database.file and not self._database.file.exists():
            return BASE
        if patience and not self._database.file:
            return self._database.within(patience, lambda connection: _live(connection, team))
        with self._database.transaction() as connection:
            return _live(connection, team)

    def add(self, promotion: Promotion, *, replacing: str) -> None:
        """Refused if `replacing`, which the decision was made against, is no longer live."""
        named = {version.name: version for version in self._trainings.versions(promotion.team)}
        with self._database.transaction(write=True) as connection:
            lock(connection, "promotions")
            if (live := _live(connection, promotion.team)) != replacing:
                raise MaplFlowError(f"{live} has just taken the place of {replacing}. Nothing was changed.")
            connection.execute(tables.promotions.insert(), to_row(tables.promotions, promotion))
        self.remember(promotion.team, named.get(promotion.version))

    def remember(self, team: str, version: Version | None) -> None:
        """Note the live version beside the weights, for an app that starts while the store is down.

        None is base. No folder is made for a store that does not exist.
        """
        if self._database.file and not self._database.file.exists():
            return
        path = self._path(team)
        note: dict[str, Any] = {"version": str(version or BASE), "training": version and version.training}
        # A version of settings alone has no folder that every machine sees.
        if version and (version.settings or not version.artifacts):
            note["manifest"] = self._trainings.to_manifest(version)
        text = json.dumps(note)
        with suppress(OSError):
            if path.read_text() == text:
                return
        # Several processes take up a promotion at once.
        partial = path.with_suffix(f".{new_id()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(text)
            replace_durably(partial, path)
        except OSError as error:
            logger.warning("The live version could not be noted in %s: %s.", path.parent, error.strerror)
            for stale in (partial, path):
                with suppress(OSError):
                    stale.unlink()

    def remembered(self, team: str) -> Version | None:
        """Raises MaplFlowError if it is not known."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            note = json.loads(self._path(team).read_text())
            if note["version"] == BASE:
                return None
            if "manifest" in note:
                return self._trainings.from_manifest(note["manifest"])
            for file in self._trainings.team_folder(team).glob(f"*-{note['training'][:8]}/version.json"):
                return self._trainings.from_manifest(json.loads(file.read_text(encoding="utf-8")))
        raise MaplFlowError(f"{self._trainings.weights} has no note of it.")

    def has_weights(self, team: str) -> bool:
        """Or a note of its live version."""
        return self._path(team).exists() or any(self._trainings.team_folder(team).glob("*/version.json"))

    def _path(self, team: str) -> Path:
        # Stores may share a folder of weights.
        return self._trainings.weights / f".live-{digest([self._database.name, team])[:16]}.json"


def _live(connection: Connection, team: str) -> str:
    table = tables.promotions
    query = select(table.c.version).filter_by(team=team).order_by(table.c.serial.desc()).limit(1)
    return connection.scalar(query) or BASE
