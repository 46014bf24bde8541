"""The logged runs in which some tasks used tools."""

from collections.abc import Collection

from sqlalchemy import func, select

from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Run
from mapl_flow.store import Store, tables
from mapl_flow.store.run_rows import read_runs, rows_with

# A common task may have been logged a million times.
_NEWEST = 10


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
