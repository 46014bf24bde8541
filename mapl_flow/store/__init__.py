"""The store: every run, its feedback, and the versions trained from it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, cast, get_args
from uuid import UUID

from sqlalchemy import func, select

from mapl_flow.core.corrections import unplaced_correction
from mapl_flow.core.errors import InputError, finite, suggest
from mapl_flow.core.holding import standing, withdrawal
from mapl_flow.core.records import (
    BASE,
    BLAME,
    MIXED,
    THUMB,
    Contribution,
    Correction,
    Feedback,
    Finding,
    Labeller,
    Message,
    Origin,
    Preference,
    Run,
    Scale,
    Source,
    Status,
)
from mapl_flow.core.redaction import Cleaner, L, Redact
from mapl_flow.core.scales import checked_scale
from mapl_flow.core.team_redaction import recall_redactions
from mapl_flow.core.versions import LATEST, LIVE, Version
from mapl_flow.store import tables
from mapl_flow.store.arrivals import waiting_labels
from mapl_flow.store.database import Database, insert_all, parse_url
from mapl_flow.store.findings import replace_findings, team_findings
from mapl_flow.store.label_rows import (
    LABEL_TABLES,
    Label,
    is_given,
    is_standing,
    label_insert,
    preferences_about,
)
from mapl_flow.store.listening import listeners as listeners
from mapl_flow.store.listening import tell, tell_later
from mapl_flow.store.outages import give_label, look_up
from mapl_flow.store.releases import ReleaseLog
from mapl_flow.store.run_rows import find_run, from_row, narrowed, read_run, read_runs, rows_with, to_row
from mapl_flow.store.spool import spool_folder
from mapl_flow.store.taking_back import label_meant, withdraw
from mapl_flow.store.ties import ties_of
from mapl_flow.store.trainings import TrainingLog
from mapl_flow.store.writer import Writer

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage

_HOME = Path(".mapl-flow")
_PAGE = 200
LabelKind = Literal["reward", "preference", "tie", "correction"]
# A run knows its store by name, as a URL may hold a password.
_opened: dict[str, "Store"] = {}


class Store:
    """`url` is a database URL or a SQLite file: by default $MAPL_FLOW_STORE, or .mapl-flow/store.db.

    `weights` is a folder: by default $MAPL_FLOW_WEIGHTS, or one beside a SQLite file or in .mapl-flow.
    Wherever a run's id is asked for, its first few characters will do. So will the app's own `run_id`.
    """

    def __init__(
        self, url: str | os.PathLike[str] | None = None, *, weights: str | os.PathLike[str] | None = None
    ) -> None:
        if not isinstance(url, str | os.PathLike | None):
            raise InputError(
                f"A store is given as a Store, a URL or a path, and not as a {type(url).__name__}."
            )
        location = url or os.environ.get("MAPL_FLOW_STORE") or _HOME / "store.db"
        self.database = Database(parse_url(os.fspath(location)))
        self.home = home = self.database.file.parent if self.database.file else _HOME.resolve()
        recall_redactions(home)
        folder = weights or os.environ.get("MAPL_FLOW_WEIGHTS") or home / "weights"
        self.writer = Writer.of(self.database, spool_folder(self.database, home))
        self.trainings = TrainingLog(self.database, Path(folder).expanduser().resolve())
        volume = self.writer.spool.folder.parent if os.environ.get("MAPL_FLOW_SPOOL") else None
        self.releases = ReleaseLog(self.database, self.trainings, volume)
        _opened[self.database.name] = self

    def __repr__(self) -> str:
        return f"Store({self.database.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Write what is waiting, and close the connections. The store opens again if it is used."""
        self.writer.close()
        for database in (self.database, self.writer.database):
            database.engine.dispose()

    def run(self, run_id: str | UUID) -> Run:
        self.writer.flush()
        return read_run(self.database, run_id, whole=True)

    def runs(
        self,
        *,
        team: str | None = None,
        version: str | None = None,
        origin: Origin | Sequence[Origin] | None = None,
        status: Status | None = None,
        task: str | None = None,
        training: str | None = None,
        thread: str | None = None,
        tag: str | None = None,
        source: str | None = None,
        limit: int | None = None,
        newest_first: bool = False,
        calls: bool = True,
    ) -> Iterator[Run]:
        """Runs in the order that they were stored, a page at a time. `calls=False` leaves out their calls."""
        table = tables.runs
        given = {"team": team, "version": version, "status": status, "task": task, "training": training}
        given |= {"thread": thread, "source": source, "tag": tag}
        for key, value in given.items():
            if not isinstance(value, str | None):
                raise InputError(f"{key} must be a name or an id, and not a {type(value).__name__}.")
        query = narrowed(select(table), **given)
        if status is not None:
            _check_choice("status", status, get_args(Status))
        if origin is not None:
            origins = [origin] if isinstance(origin, str) else origin
            known = [_check_choice("origin", one, get_args(Origin)) for one in origins]
            query = query.where(table.c.origin.in_(known))
        page = query = query.order_by(table.c.serial.desc() if newest_first else table.c.serial)
        self.writer.flush()
        while limit is None or limit > 0:
            with self.database.transaction() as connection:
                rows = connection.execute(page.limit(min(limit or _PAGE, _PAGE))).mappings().all()
                runs = read_runs(connection, rows, self.database.name, whole=calls)
            yield from runs
            if len(rows) < _PAGE:
                return
            last = rows[-1]["serial"]
            page = query.where(table.c.serial < last if newest_first else table.c.serial > last)
            limit = limit and limit - len(rows)

    def by_id(self, ids: Iterable[str], *, calls: bool = True) -> dict[str, Run]:
        """Some runs by their whole ids, in a few queries for them all."""
        wanted = list(dict.fromkeys(ids))
        found: dict[str, Run] = {}
        self.writer.flush()
        with self.database.transaction() as connection:
            for start in range(0, len(wanted), _PAGE):
                rows = rows_with(connection, tables.runs, "id", wanted[start : start + _PAGE])
                found |= {run.id: run for run in read_runs(connection, rows, self.database.name, whole=calls)}
        return {run_id: found.get(run_id) or self.run(run_id) for run_id in wanted}

    def teams(self) -> list[str]:
        self.writer.flush()
        return sorted(self.database.scalars(select(tables.runs.c.team).distinct()))

    def last_serial(self) -> int:
        self.writer.flush()
        return self.database.scalars(select(func.max(tables.runs.c.serial)))[0] or 0

    def stored_after(self, serial: int, team: str) -> set[str]:
        """The ids of a team's runs that came later than `last_serial` gave this."""
        query = select(tables.runs.c.id).filter_by(team=team).where(tables.runs.c.serial > serial)
        return set(self.database.scalars(query))

    def feedback_count(self, team: str) -> int:
        """The rewards, preferences and corrections of a team's runs, but not its reward's or a model's."""
        runs, total = tables.runs, 0
        with self.database.transaction() as connection:
            for table, column in LABEL_TABLES.values():
                query = select(func.count()).select_from(table.join(runs, runs.c.id == table.c[column]))
                query = query.where(is_given(table.c), table.c.source != "model", is_standing(table))
                total += connection.scalar(query.where(runs.c.team == team)) or 0
        return total

    def set_credits(self, by_run: Mapping[str, Sequence[Contribution]]) -> None:
        """A credit takes the place of the agent's earlier one by the same rule, baseline and reward."""
        table = tables.credits
        with self.database.transaction(write=True) as connection:
            for run, credits in by_run.items():
                for credit in credits:
                    same = {key: getattr(credit, key) for key in ("agent", "rule", "baseline", "reward")}
                    connection.execute(table.delete().filter_by(run=run, **same))
                insert_all(connection, table, [to_row(table, credit, run=run) for credit in credits])

    def set_blame(
        self,
        run_id: str,
        finding: Finding,
        correction: Correction | None = None,
        *,
        redact: Redact | None = None,
    ) -> None:
        """They take the place of the run's earlier finding, and of the correction that came with that."""
        self.writer.flush()
        with self.database.transaction(write=True) as connection:
            row = find_run(connection, run_id, self.database.name)
            run, clean = row["id"], Cleaner(redact).of(row["team"])
            finding, correction = clean.finding(finding), correction and clean.label(correction)
            replace_findings(connection, {run: finding})
            if correction:
                connection.execute(label_insert(run, replace(correction, source="model", name=BLAME)))

    def findings(self, team: str, version: str | None = None) -> dict[str, Finding]:
        """What `blame` has found, by the run's id, newest runs first."""
        return team_findings(self.database, team, version)

    def add_reward(
        self,
        run_id: str | UUID,
        value: float,
        *,
        source: Source = "person",
        name: str | None = None,
        agent: str | None = None,
        metrics: Mapping[str, float] | None = None,
        comment: str | None = None,
        scale: Scale | None = None,
        giver: str | None = None,
    ) -> bool:
        """Reward a run, or one agent in it. `name` says which person, judge or function gave it.

        `scale` is the lowest and highest value that they can give. True and False are thumbs. In any
        feedback, `giver` is an id of the person, for when `name` does not tell people apart.
        Returns whether the run is known. If it is not, the reward waits for it: see `waiting_feedback`.
        """
        scale = checked_scale(finite(value, "A reward"), THUMB if isinstance(value, bool) else scale)
        _check_choice("source", source, get_args(Source))
        numbers = {key: finite(number, f'The metric "{key}"') for key, number in (metrics or {}).items()}
        feedback = Feedback(
            finite(value, "A reward"),
            source,
            name,
            agent,
            numbers,
            comment=_comment(comment),
            scale=scale,
            giver=giver,
        )
        return self._give(feedback, run_id)[1]

    def add_feedback(self, run: str, feedback: Feedback) -> None:
        teams = self.database.scalars(select(tables.runs.c.team).filter_by(id=run))
        self.database.write(label_insert(run, Cleaner().of(next(iter(teams), None)).label(feedback)))

    def add_correction(
        self,
        run_id: str | UUID,
        text: "str | AIMessage | Message",
        *,
        agent: str | None = None,
        call: str | None = None,
        source: Labeller = "person",
        name: str | None = None,
        giver: str | None = None,
    ) -> Correction:
        """Say what an answer should have been: text, or a message with tool calls.

        `call` is a model call's id, the start of it, or its address. Without it, text corrects the last
        answer of `agent`, and a tool call the answer that called that tool. A run of one agent needs neither.
        """
        correction = unplaced_correction(text, agent=agent, call=call, source=source, name=name)
        return self._give(replace(correction, giver=giver), run_id)[0]

    def add_preference(
        self,
        winner: str | UUID,
        loser: str | UUID,
        *,
        source: Source = "person",
        name: str | None = None,
        comment: str | None = None,
        giver: str | None = None,
    ) -> bool:
        """Say that one run is better than another run of the same task. Returns whether both are known."""
        _check_choice("source", source, get_args(Source))
        names = str(winner), str(loser)
        preference = Preference(*names, source, name, comment=_comment(comment), giver=giver)
        return self._give(preference, winner, loser)[1]

    def _give(self, given: L, *names: str | UUID) -> tuple[L, bool]:
        label, found = give_label(self.writer, given, *names)
        if (is_known := all(one.run for one in found)) and found[0].run:
            tell(found[0].run, label)
        else:
            tell_later(self.writer, label, tuple(one.id for one in found))
        return cast(L, label), is_known

    def waiting_feedback(self) -> dict[str, int]:
        """How many pieces of feedback lack their run, or do not fit it, by the start of the id they name."""
        self.writer.flush()
        with self.database.transaction() as connection:
            return waiting_labels(connection)

    def take_back(
        self,
        run_id: str | UUID,
        kind: LabelKind,
        *,
        name: str | None = None,
        source: str | None = None,
        agent: str | None = None,
        call: str | None = None,
        other: str | UUID | None = None,
    ) -> Label:
        """Take back one giver's "reward", "preference", "tie" or "correction" of a run, and return it.

        `name` is the name or the `giver` that it came with, and `agent` the one that it was for. If they
        gave several, say which with `call`, or with the `other` run of a preference or a tie.
        """
        _check_choice("kind of feedback", kind, get_args(LabelKind))
        # Like the reward itself, this may come before its run, or while the database is down.
        if kind == "reward" and (
            not look_up(self.writer, run_id, whole=False).is_whole or self.writer.outage
        ):
            given = cast(Source, _check_choice("source", source or "person", get_args(Source)))
            return give_label(self.writer, withdrawal(Feedback(None, given, name, agent)), run_id)[0]
        run = self.run(run_id)
        stated = standing(
            [from_row(Preference, row) for row in self.database.rows(preferences_about(run.id))]
        )
        labels: dict[str, Sequence[Label]] = {"reward": run.feedback, "correction": run.corrections}
        labels["tie"] = [Preference(run.id, rival, "person", who) for rival, who in ties_of(run)]
        rival = None if other is None else self.run(other).id
        label = label_meant(
            run, kind, labels.get(kind, stated), name=name, source=source, agent=agent, call=call, other=rival
        )
        with self.database.transaction(write=True) as connection:
            withdraw(connection, run.id, kind, label)
        return label

    def preferences(self, *, team: str | None = None) -> list[Preference]:
        """Oldest first. With `team`, those whose winner is that team's."""
        table = tables.preferences
        query = select(table).order_by(table.c.serial)
        if team is not None:
            query = query.join(tables.runs, tables.runs.c.id == table.c.winner).filter_by(team=team)
        self.writer.flush()
        return standing([from_row(Preference, row) for row in self.database.rows(query)])

    def versions(self, team: str) -> list[Version]:
        """A team's versions, oldest first."""
        return self.trainings.versions(team)

    def version(self, team: str, name: str) -> Version | None:
        """A version by its name, or `latest` or `live`. None is the untrained team, `base`."""
        named: dict[str, Version | None] = {BASE: None, **{v.name: v for v in self.versions(team)}}
        named[LATEST] = list(named.values())[-1]
        named[LIVE] = named.get(self.releases.live(team)) if name == LIVE else None
        if name == MIXED:
            raise InputError(
                f'"{MIXED}" is no version. It marks a run that several versions of "{team}" answered, which '
                "cannot be replayed."
            )
        if name not in named:
            raise InputError(
                f'Team "{team}" has no version "{name}" in {self.database.name}. {suggest(name, named)}'
            )
        return named[name]


StoreLike = Store | str | os.PathLike[str] | None


def as_store(store: StoreLike) -> Store:
    return store if isinstance(store, Store) else Store(store)


def store_of(run: Run | str, given: StoreLike) -> Store:
    """The store that was given, or else the one that the run was read from."""
    known = _opened.get(run.store or "") if isinstance(run, Run) else None
    return known if known and given is None else as_store(given)


def _check_choice(what: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f'There is no {what} "{value}". {suggest(value, choices)}')
    return value


def _comment(given: str | None) -> str | None:
    if not isinstance(given, str | None):
        raise InputError(f"A comment is text, and not a {type(given).__name__}.")
    return Cleaner().text(given.strip()) or None if given else None
