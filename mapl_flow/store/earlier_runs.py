"""What a job takes from its tasks' earlier runs: those not to make again, and what they were given."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, func, select

from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import FINISHED, Run
from mapl_flow.store import Store, tables
from mapl_flow.store.database import rows_in
from mapl_flow.store.lists import ListReader, heads_within
from mapl_flow.store.run_rows import read_runs, rows_with

# A common task may have been logged a million times.
_NEWEST = 10


class Finished(NamedTuple):
    id: str
    seed: int
    version: str
    # Of the team that made it. A run of release 0.1 has none.
    fingerprint: tuple[str, ...]


def finished_runs(store: Store, team: str, tasks: Collection[str]) -> dict[str, list[Finished]]:
    """For each task's id, its live runs that ended or wait for a person, newest first.

    Only a job gives a run a seed, so what an app or a server has recorded is not among them.
    """
    runs = tables.runs.c
    query = select(runs.task, runs.id, runs.seed, runs.version, runs.start).filter_by(
        team=team, origin="live"
    )
    query = query.where(runs.status.in_(FINISHED), runs.seed.is_not(None))
    store.writer.flush()
    with store.database.transaction() as connection:
        newest = rows_in(connection, query.order_by(runs.serial.desc()), runs.task, tasks)
        rows = _with_starts(connection, newest, ["team"])
    return grouped(
        (task, Finished(run, seed, version, tuple(start.get("team", ()))))
        for task, run, seed, version, start in rows
    )


def _with_starts(connection: Connection, rows: Iterable[Any], parts: Sequence[str]) -> list[Any]:
    """Each row ends with a run's start, of which only these parts are read."""
    found = [(own, {key: start[key] for key in parts if key in (start or ())}) for *own, start in rows]
    lists = ListReader(connection, heads_within([start for _, start in found]))
    return [(*own, lists.get_within(start)) for own, start in found]


def ends_of(store: Store, ids: Collection[str]) -> list[tuple[str, str, dict[str, Any]]]:
    """Each run's id, its stored output, and the parts of its start that another output is read from."""
    runs = tables.runs.c
    store.writer.flush()
    with store.database.transaction() as connection:
        rows = rows_in(connection, select(runs.id, runs.output, runs.start), runs.id, ids)
        return _with_starts(connection, rows, ["input", "checkpoints", "end"])


def unfinished_runs(store: Store, team: str, tasks: Collection[str]) -> list[str]:
    """The ids of the live runs that jobs began on these tasks and did not finish, newest first."""
    runs = tables.runs.c
    query = select(runs.id).filter_by(team=team, origin="live")
    query = query.where(runs.status.not_in(FINISHED), runs.seed.is_not(None))
    with store.database.transaction() as connection:
        return [row.id for row in rows_in(connection, query.order_by(runs.serial.desc()), runs.task, tasks)]


def runs_with_tools(store: Store, team: str, tasks: Collection[str]) -> dict[str, list[Run]]:
    """By a task's id, the team's newest live and imported runs of it that called a tool. Newest first."""
    runs, calls, database = tables.runs.c, tables.calls.c, store.database
    has_tool = select(calls.id).where(calls.run == runs.id, calls.kind == "tool").exists()
    store.writer.flush()
    with database.transaction() as connection:
        ids = list(connection.scalars(_newest(team, tasks, has_tool)))
        rows = sorted(rows_with(connection, tables.runs, "id", ids), key=lambda row: -row["serial"])
        found = read_runs(connection, rows, database.name, whole=True)
    return grouped((row["task"], run) for row, run in zip(rows, found, strict=True))


def app_starts(
    store: Store, team: str, tasks: Collection[str], parts: Sequence[str]
) -> dict[str, list[dict[str, Any]]]:
    """By a task's id, the starts of its newest logged runs that no job made. Newest first.

    Each also has its "run" and its "thread", and when it was, as "at".
    """
    runs = tables.runs.c
    query = select(runs.task, runs.id, runs.thread, runs.started_at, runs.start).order_by(runs.serial.desc())
    query = query.where(runs.id.in_(_newest(team, tasks, runs.seed.is_(None))))
    store.writer.flush()
    with store.database.transaction() as connection:
        rows = _with_starts(connection, connection.execute(query), parts)
    return grouped(
        (task, start | {"run": run, "thread": thread, "at": at.timestamp()})
        for task, run, thread, at, start in rows
    )


def _newest(team: str, tasks: Collection[str], condition: ColumnElement[bool]) -> Select[str]:
    """The ids of each task's live and imported runs."""
    runs = tables.runs.c
    age = func.row_number().over(partition_by=runs.task, order_by=runs.serial.desc())
    # "IS TRUE" keeps SQLite from searching by the team, where the tasks narrow far more.
    logged = (
        select(runs.id, runs.task, age.label("age"))
        .where(runs.task.in_(tasks), (runs.team == team).is_(True))
        .where(runs.origin.in_(("live", "imported")), condition)
        .subquery()
    )
    return select(logged.c.id).where(logged.c.age <= _NEWEST)
