"""How each version scored, which one is live, and which one gets a share of the traffic."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Executable, and_, bindparam, func, select

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.process.fsync import replace_durably
from mapl_flow.core.records import BASE, derive_seed, digest, new_id, now
from mapl_flow.core.versions import Version
from mapl_flow.store import tables
from mapl_flow.store.database import Database, lock
from mapl_flow.store.deleted import edition
from mapl_flow.store.patience import patience as limited
from mapl_flow.store.run_rows import from_row, to_row
from mapl_flow.store.trainings import TrainingLog

logger = logging.getLogger(__name__)

# How the tags start that a release gives its runs.
SHARE = "share:"
Ending = Literal["promoted", "rolled back", "replaced"]


@dataclass(frozen=True)
class Scores:
    """One evaluation of a version, or of one agent in it. `scores` has each task's outcomes, by its id.

    Release 0.1 kept a task's mean in their place, or None if none of its runs was scored. It kept nothing
    of what the evaluation was made on: the last five fields, which evaluation/basis.py fills.
    """

    team: str
    version: str
    reward: str
    agent: str | None
    scores: Mapping[str, Sequence[float | str] | float | None]
    created_at: datetime = field(default_factory=now)
    app: str | None = None
    reward_place: str | None = None
    questions: Mapping[str, str] | None = None
    conversations: Mapping[str, str] | None = None
    retrieved: Mapping[str, Mapping[str, str]] | None = None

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


@dataclass(frozen=True)
class Release:
    """`version` gets a share of the threads, and `against`, the live version, gets the others.

    `shares` has each share that it has had. `risk` is the chance of a wrong promotion that is allowed.
    """

    id: str
    team: str
    version: str
    against: str
    shares: Sequence[float]
    risk: float
    ending: Ending | None = None
    created_at: datetime = field(default_factory=now)
    ended_at: datetime | None = None

    @property
    def share(self) -> float:
        return self.shares[-1]

    @property
    def percent(self) -> str:
        return f"{self.share * 100:g}%"

    def __str__(self) -> str:
        part = f"{self.percent} of the threads beside {self.against}"
        return (
            f"{self.version} had {part}, and was {self.ending}"
            if self.ending
            else f"{self.version} has {part}"
        )

    def version_for(self, thread: str) -> str:
        """Alike in every process. A larger share keeps a smaller one's threads. A new release draws anew."""
        return self.version if derive_seed(self.id, thread) / 2**63 < self.share else self.against

    def tag(self, version: str, share: float) -> str:
        """What marks a run as assigned by this release, and by no one's choice."""
        return f"{SHARE}{self.id}:{share}:{version}"

    @cached_property
    def tags(self) -> dict[str, tuple[bool, float]]:
        """For each of its tags, whether that is the new version's, and the share at the time."""
        sides = {self.version: True, self.against: False}
        return {self.tag(name, share): (new, share) for share in self.shares for name, new in sides.items()}


@dataclass(frozen=True)
class Traffic:
    """Who gets a team's runs."""

    live: str
    release: Release | None = None
    # It changes when a deletion takes examples out of any version.
    edition: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.live} with {one.version} on {one.percent}" if (one := self.release) else self.live


class OvertakenError(MaplFlowError):
    """Another process changed who gets the traffic, while this one was about to."""


class ReleaseLog:
    def __init__(self, database: Database, trainings: TrainingLog, volume: Path | None = None) -> None:
        """`volume` is a folder that outlasts a container, which that of the weights may not."""
        self._database, self._trainings, self._volume = database, trainings, volume

    def add_scores(self, scores: Scores) -> None:
        self._database.write(tables.evaluations.insert().values(to_row(tables.evaluations, scores)))

    def teams(self) -> list[str]:
        """Those that have an evaluation."""
        return sorted(self._database.scalars(select(tables.evaluations.c.team).distinct()))

    def promoted_teams(self) -> list[str]:
        return sorted(self._database.scalars(select(tables.promotions.c.team).distinct()))

    def scores(self, team: str) -> list[Scores]:
        """Newest first."""
        query = select(tables.evaluations).filter_by(team=team).order_by(tables.evaluations.c.serial.desc())
        return [from_row(Scores, row) for row in self._database.rows(query)]

    def history(self, team: str) -> list[Promotion]:
        """Oldest first."""
        query = select(tables.promotions).filter_by(team=team).order_by(tables.promotions.c.serial)
        return [from_row(Promotion, row) for row in self._database.rows(query)]

    def shares(self, team: str) -> list[Release]:
        """The team's releases to a share of traffic, oldest first."""
        query = select(tables.releases).filter_by(team=team).order_by(tables.releases.c.serial)
        return [from_row(Release, row) for row in self._database.rows(query)]

    def live(self, team: str) -> str:
        return self.traffic(team).live

    def live_at(self, team: str, at: datetime) -> str:
        """Asking makes no store where there is none."""
        if self._database.file and not self._database.file.exists():
            return BASE
        return next((one.version for one in reversed(self.history(team)) if one.created_at <= at), BASE)

    def traffic(self, team: str, *, patience: float | None = None) -> Traffic:
        """Asking makes no store where there is none. `patience` is for a server, which can hang."""
        if self._database.file and not self._database.file.exists():
            return Traffic(BASE)
        with limited(patience), self._database.transaction() as connection:
            return _traffic(connection, team)

    def add(self, promotion: Promotion, *, replacing: Traffic | str) -> None:
        """It ends any release."""
        with self._changing(promotion.team, replacing) as (connection, was):
            connection.execute(tables.promotions.insert(), to_row(tables.promotions, promotion))
            if was.release:
                _end(
                    connection,
                    was.release,
                    "promoted" if was.release.version == promotion.version else "replaced",
                )

    def set_share(self, team: str, version: str, share: float, risk: float, *, replacing: Traffic) -> None:
        """Begin a release, or change the share of the one that is going."""
        table = tables.releases
        with self._changing(team, replacing) as (connection, was):
            if going := was.release:
                connection.execute(
                    table.update().where(_is_going(team)).values(shares=[*going.shares, share])
                )
                return
            earlier = connection.scalar(select(func.count()).select_from(table).filter_by(team=team))
            release = Release(digest([team, version, earlier])[:8], team, version, was.live, [share], risk)
            connection.execute(table.insert(), to_row(table, release))

    def withdraw(self, release: Release) -> None:
        """End a release, and leave the live version as it is."""
        with self._changing(release.team, Traffic(release.against, release)) as (connection, _):
            _end(connection, release, "rolled back")

    @contextmanager
    def _changing(self, team: str, replacing: Traffic | str) -> Iterator[tuple[Connection, Traffic]]:
        """Refused if `replacing`, which the decision was made against, no longer holds."""
        expected = Traffic(replacing) if isinstance(replacing, str) else replacing
        with self._database.transaction(write=True) as connection:
            lock(connection, "promotions")
            if (found := _traffic(connection, team)) != expected:
                raise OvertakenError(f"{found} has just taken the place of {expected}. Nothing was changed.")
            yield connection, found
            note = _note(connection, team)
        self._write_note(team, note)

    def remember(self, team: str) -> None:
        """Note who gets the traffic beside the weights, for an app that starts while the store is down.

        No folder is made for a store that does not exist.
        """
        if not self._database.file or self._database.file.exists():
            with self._database.transaction() as connection:
                note = _note(connection, team)
            self._write_note(team, note)

    def _write_note(self, team: str, note: Mapping[str, Any]) -> None:
        for path in self._paths(team):
            self._write(path, json.dumps(note, default=str))

    def _write(self, path: Path, text: str) -> None:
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

    def remembered(self, team: str) -> tuple[Traffic, dict[str, Version]]:
        """With the versions that it names, but for base. Raises MaplFlowError if it is not known."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            newest = max(filter(Path.exists, self._paths(team)), key=lambda path: path.stat().st_mtime_ns)
            note = json.loads(newest.read_text())
            live, release = self._noted(team, note), None
            # A share's version that is not at hand gets no traffic.
            with suppress(OSError, ValueError, LookupError):
                live |= self._noted(team, note["shared"])
                began = datetime.fromisoformat(note["release"]["created_at"])
                release = from_row(Release, note["release"], created_at=began)
            return Traffic(note["version"], release), live
        raise MaplFlowError(f"{self._trainings.weights} has no note of it.")

    def _noted(self, team: str, note: Mapping[str, Any]) -> dict[str, Version]:
        if note["version"] == BASE:
            return {}
        if not (manifest := note.get("manifest")):
            files = list(self._trainings.team_folder(team).glob(f"*-{note['training'][:8]}/version.json"))
            manifest = json.loads(files[0].read_text(encoding="utf-8"))
        return {note["version"]: self._trainings.from_manifest(manifest)}

    def _paths(self, team: str) -> list[Path]:
        # Stores may share a folder of weights.
        name = f".live-{digest([self._database.name, team])[:16]}.json"
        return [folder / name for folder in (self._trainings.weights, self._volume) if folder]


def _is_going(team: Any) -> ColumnElement[bool]:
    return and_(tables.releases.c.team == team, tables.releases.c.ending.is_(None))


@cache
def _traffic_query() -> Executable:
    """Every run asks, so it is one statement, and is built once."""
    table, team = tables.promotions, bindparam("team", type_=tables.AnyText)
    last = select(table.c.version).filter_by(team=team).order_by(table.c.serial.desc()).limit(1)
    live = select(last.scalar_subquery().label("live"), edition.label("edition")).subquery()
    return select(live, tables.releases).outerjoin_from(live, tables.releases, _is_going(team))


def _traffic(connection: Connection, team: str) -> Traffic:
    row = connection.execute(_traffic_query(), {"team": team}).mappings().one()
    return Traffic(row["live"] or BASE, from_row(Release, row) if row["id"] else None, row["edition"])


def _end(connection: Connection, release: Release, ending: Ending) -> None:
    going = tables.releases.update().where(_is_going(release.team))
    connection.execute(going.values(ending=ending, ended_at=now()))


def _note(connection: Connection, team: str) -> dict[str, Any]:
    def of(name: str) -> dict[str, Any]:
        number = 0 if name == BASE else int(name.removeprefix("v"))
        manifest = connection.scalar(select(tables.versions.c.manifest).filter_by(team=team, number=number))
        own = {"version": name, "training": manifest and manifest["training"]}
        # A version of settings alone has no folder that every machine sees.
        if manifest and (manifest.get("settings") or not manifest["artifacts"]):
            own["manifest"] = {**manifest, "runs": [], "inputs": []}
        return own

    traffic = _traffic(connection, team)
    if not (release := traffic.release):
        return of(traffic.live)
    return of(traffic.live) | {"shared": of(release.version), "release": asdict(release)}
