"""What a job takes from its tasks' earlier runs: those that it need not make again, and tools' results."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import func, select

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
    # Of the team that made it. A run of release 0.1 has none.
    fingerprint: tuple[str, ...]


def finished_runs(store: Store, team: str, version: str, tasks: Collection[str]) -> dict[str, list[Finished]]:
    """For each task's id, its live runs that ended or wait for a person, newest first.

    Only a job gives a run a seed, so what an app or a server has recorded is not among them.
    """
    runs = tables.runs.c
    query = select(runs.task, runs.id, runs.seed, runs.start).filter_by(
        team=team, version=version, origin="live"
    )
    query = query.where(runs.status.in_(FINISHED), runs.seed.is_not(None))
    store.writer.flush()
    with store.database.transaction() as connection:
        newest = rows_in(connection, query.order_by(runs.serial.desc()), runs.task, tasks)
        rows = [(task, run, seed, (start or {}).get("team", [])) for task, run, seed, start in newest]
        lists = ListReader(connection, heads_within([made_by for *_, made_by in rows]))
    return grouped(
        (task, Finished(run, seed, tuple(lists.get_within(made_by)))) for task, run, seed, made_by in rows
    )


def unfinished_runs(store: Store, team: str, version: str, tasks: Collection[str]) -> list[str]:
    """The ids of the live runs that jobs began on these tasks and did not finish, newest first."""
    runs = tables.runs.c
    query = select(runs.id).filter_by(team=team, version=version, origin="live")
    query = query.where(runs.status.not_in(FINISHED), runs.seed.is_not(None))
    with store.database.transaction() as connection:
        return [row.id for row in rows_in(connection, query.order_by(runs.serial.desc()), runs.task, tasks)]


def runs_with_tools(store: Store, team: str, tasks: Collection[str]) -> dict[str, list[Run]]:
    """By a task's id, the team's newest live and imported runs of it that called a tool. Newest first."""
    runs, calls, database = tables.runs.c, tables.calls.c, store.database
    has_tool = select(calls.id).where(calls.run == runs.id, calls.kind == "tool").exists()
    age = func.row_number().over(partition_by=runs.task, order_by=runs.serial.desc())
    # "IS TRUE" keeps SQLite from searching by the team, where the tasks narrow far more.
    logged = (
        select(runs.id, runs.task, age.label("age"))
        .where(runs.task.in_(tasks), (runs.team == team).is_(True))
        .where(runs.origin.in_(("live", "imported")), has_tool)
        .subquery()
    )
    store.writer.flush()
    with database.transaction() as connection:
        ids = list(connection.scalars(select(logged.c.id).where(logged.c.age <= _NEWEST)))
        rows = sorted(rows_with(connection, tables.runs, "id", ids), key=lambda row: -row["serial"])
        found = read_runs(connection, rows, database.name, whole=True)
    return grouped((row["task"], run) for row, run in zip(rows, found, strict=True))
