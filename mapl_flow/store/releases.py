"""How each version scored, and which one is live."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection, select

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.records import BASE, now
from mapl_flow.store import tables
from mapl_flow.store.database import Database, lock
from mapl_flow.store.run_rows import from_row, to_row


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
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_scores(self, scores: Scores) -> None:
        with self._database.transaction(write=True) as connection:
            connection.execute(tables.evaluations.insert(), to_row(tables.evaluations, scores))

    def scores(self, team: str) -> list[Scores]:
        """Newest first."""
        query = select(tables.evaluations).filter_by(team=team).order_by(tables.evaluations.c.serial.desc())
        with self._database.transaction() as connection:
            return [from_row(Scores, row) for row in connection.execute(query).mappings()]

    def history(self, team: str) -> list[Promotion]:
        """Oldest first."""
        query = select(tables.promotions).filter_by(team=team).order_by(tables.promotions.c.serial)
        with self._database.transaction() as connection:
            return [from_row(Promotion, row) for row in connection.execute(query).mappings()]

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
        with self._database.transaction(write=True) as connection:
            lock(connection, "promotions")
            if (live := _live(connection, promotion.team)) != replacing:
                raise MaplFlowError(f"{live} has just taken the place of {replacing}. Nothing was changed.")
            connection.execute(tables.promotions.insert(), to_row(tables.promotions, promotion))


def _live(connection: Connection, team: str) -> str:
    table = tables.promotions
    query = select(table.c.version).filter_by(team=team).order_by(table.c.serial.desc()).limit(1)
    return connection.scalar(query) or BASE
