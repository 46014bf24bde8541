"""What labelling reads and writes: runs that share a task, ties, and the scales of ratings."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, Select, exists, func, literal, or_, select

from mapl_flow.core.holding import standing
from mapl_flow.core.records import PARTIAL_PROMPTS, TIE, Origin, Preference
from mapl_flow.core.scales import Scales, Span
from mapl_flow.store import Store, tables
from mapl_flow.store.database import insert_new, rows_in
from mapl_flow.store.findings import trial_rows
from mapl_flow.store.label_rows import is_standing, preferences_about
from mapl_flow.store.run_rows import from_row
from mapl_flow.store.ties import read_tie

_STRETCH = 2_000
_STRETCHES = 25
_RUNS_PER_TASK = 8
_runs = tables.runs.c
_COLUMNS = ("serial", "id", "team", "task", "origin", "source", "output", "outputs")


@dataclass(frozen=True)
class Answered:
    """A run that ended well. `trainable` says that its calls hold what a trainer needs."""

    serial: int
    id: str
    team: str
    task: str
    origin: Origin
    source: str | None
    output: str
    outputs: Mapping[str, str]
    reward: float | None
    trainable: bool


@dataclass(frozen=True)
class Pool:
    """Runs of some tasks, the pairs of them that people have labelled, and each task's count of those."""

    runs: list[Answered]
    labelled: set[frozenset[str]]
    labels: Counter[str]


def pools(store: Store, team: str | None) -> Iterator[Pool]:
    """The tasks of the newest runs, then those of the runs before them, and so on up to a limit."""
    store.writer.flush()
    own: list[ColumnElement[bool]] = [] if team is None else [_runs.team == team]
    within = own
    for _ in range(_STRETCHES):
        with store.database.transaction() as connection:
            serials = select(_runs.serial).where(*within).order_by(_runs.serial.desc())
            floor = connection.scalar(serials.offset(_STRETCH - 1).limit(1))
            tasks = select(_runs.task).where(*within, _runs.serial >= (floor or 0), _runs.origin != "eval")
            runs = [run for run in _answered(connection, tasks.correlate(None)) if team in (None, run.team)]
            labelled = _labelled(connection, {run.task for run in runs})
        yield Pool(runs, set(labelled), Counter(labelled.values()))
        if floor is None:
            return
        within = [*own, _runs.serial < floor]


def _answered(connection: Connection, tasks: Select[str]) -> list[Answered]:
    calls = tables.calls.c
    # `credit` replays a run with an agent silenced. Nobody needs to be asked about those.
    silenced = exists().where(
        calls.run == _runs.id, calls.answered_by == "replacement", calls.output == "", calls.tool_calls == []
    )
    usable = [_runs.status == "ok", _runs.origin != "eval", or_(_runs.source.is_(None), ~silenced)]
    # Nor about all that `blame` tried, but for the repair.
    found = tables.findings.c
    usable.append(~trial_rows() | exists().where(found.run == _runs.source, found.replay == _runs.id))
    alike = (_runs.task, _runs.team, _runs.source.is_(None))
    place = func.row_number().over(partition_by=alike, order_by=_runs.serial.desc())
    rivals = func.count().over(partition_by=alike[:2])
    ranked = (
        select(_runs.id, _runs.source, place.label("place"), rivals.label("rivals"))
        .where(_runs.task.in_(tasks), *usable)
        .subquery()
    )
    newest = select(ranked.c.id, ranked.c.source).where(ranked.c.place <= _RUNS_PER_TASK, ranked.c.rivals > 1)
    ids = {one for row in connection.execute(newest) for one in row if one}

    rewards, tags = tables.rewards.c, tables.tags.c
    reward = (
        select(rewards.value)
        .where(rewards.run == _runs.id, rewards.agent.is_(None), rewards.value.is_not(None))
        .where(is_standing(tables.rewards))
        .order_by((rewards.source == "person").desc(), rewards.serial.desc())
        .limit(1)
    )
    answers = exists().where(calls.run == _runs.id, calls.kind == "model", calls.status == "ok")
    partial = exists().where(tags.run == _runs.id, tags.tag.concat("") == PARTIAL_PROMPTS)
    query = select(
        *(_runs[name] for name in _COLUMNS),
        reward.scalar_subquery().label("reward"),
        (answers & ~partial).label("trainable"),
    ).where(*usable)
    return [from_row(Answered, row._asdict()) for row in rows_in(connection, query, _runs.id, ids)]


def _labelled(connection: Connection, tasks: set[str]) -> dict[frozenset[str], str]:
    """The task of each pair that a person has given a preference or a tie."""
    stated, tags = tables.preferences.c, tables.tags.c
    own = select(_runs.task, _runs.id).where(_runs.task.in_(tasks))
    preferred = own.add_columns(stated.loser).where(stated.winner == _runs.id, stated.source == "person")
    preferred = preferred.where(is_standing(tables.preferences))
    tied = own.add_columns(tags.tag).where(tags.run == _runs.id, tags.tag.startswith(TIE))
    found = {frozenset((run, other)): task for task, run, other in connection.execute(preferred)}
    return found | {frozenset((run, read_tie(tag)[0])): task for task, run, tag in connection.execute(tied)}


def is_labelled(connection: Connection, one: str, other: str) -> bool:
    """Whether a person has given the two runs a preference or a tie."""
    stated, tags, both = tables.preferences.c, tables.tags.c, (one, other)
    preferred = select(stated.serial).where(stated.winner.in_(both), stated.loser.in_(both))
    preferred = preferred.where(stated.source == "person", is_standing(tables.preferences))
    tied = select(tags.serial).where(tags.run == one, tags.tag.concat("").startswith(f"{TIE}{other}:"))
    return any(connection.execute(query.limit(1)).first() for query in (preferred, tied))


def remove_verdicts(store: Store, preferences: Sequence[Preference]) -> None:
    """Preferences that a reward gave, and no longer gives."""
    if preferences:
        with store.database.transaction(write=True) as connection:
            for one in preferences:
                same = {key: getattr(one, key) for key in ("winner", "loser", "source", "name")}
                connection.execute(tables.preferences.delete().filter_by(**same))


def preferences_of(store: Store, run: str) -> list[Preference]:
    """Those that the run won or lost, oldest first."""
    return standing([from_row(Preference, row) for row in store.database.rows(preferences_about(run))])


def scales_of(store: Store, team: str, until: datetime | None = None) -> Scales:
    """From all of a team's ratings, so that a rating means the same whichever runs are read."""
    own = tables.rewards.c
    query = (
        select(own.name, func.min(own.value), func.max(own.value), func.count())
        .where(own.source == "person", own.scale.is_(None), own.value.is_not(None))
        .where(exists().where(_runs.id == own.run, _runs.team.concat("") == literal(team, tables.AnyText())))
        .where(is_standing(tables.rewards, last_word=True), *([own.created_at <= until] if until else []))
        .group_by(own.name)
    )
    with store.database.transaction() as connection:
        return Scales({name: Span(*span) for name, *span in connection.execute(query)})


def rated_replays(store: Store, team: str | None) -> set[str]:
    """The ids of the replays that a person has rated or corrected, but for those of an evaluation's runs."""
    found: set[str] = set()
    for table in (tables.rewards, tables.corrections):
        given = select(table.c.run).where(table.c.source == "person", is_standing(table))
        query = select(_runs.id, _runs.team, _runs.origin).where(
            _runs.id.in_(given), _runs.source.is_not(None)
        )
        rows = store.database.rows(query)
        found |= {r["id"] for r in rows if r["origin"] == "counterfactual" and team in (None, r["team"])}
    return {run for run in found if not stems_from_evaluation(store, run)}


def noted_files(store: Store, marks: Collection[str]) -> set[str]:
    """Those of some hashes that imports of feedback have left."""
    own = tables.feedback_files.c.id
    with store.database.transaction() as connection:
        return {row.id for row in rows_in(connection, select(own), own, marks)}


def note_files(store: Store, marks: Collection[str]) -> None:
    with store.database.transaction(write=True) as connection:
        insert_new(connection, tables.feedback_files, {mark: {"id": mark} for mark in marks})


def stems_from_evaluation(store: Store, run: str) -> bool:
    """Whether it is an evaluation's run, or a replay of one at any remove."""
    seen: set[str] = set()
    with store.database.transaction() as connection:
        while run and run not in seen:
            seen.add(run)
            row = connection.execute(select(_runs.origin, _runs.source).filter_by(id=run)).first()
            if row and row.origin == "eval":
                return True
            run = row.source if row else ""
    return False
