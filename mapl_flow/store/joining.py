"""Runs that grow a request at a time. Each part is added in the store, so no process holds the run."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, RowMapping, func, select

from mapl_flow.core.records import MIXED, Call, Run
from mapl_flow.store import tables
from mapl_flow.store.database import insert_all, insert_new, lock
from mapl_flow.store.lists import ListWriter
from mapl_flow.store.releases import SHARE
from mapl_flow.store.run_rows import add_app_run_ids, call_row, task_row, write_runs

# Parents are looked for among this many of the latest calls, so a long run costs no more to add to.
_MOST_LOOKED_AT = 256


def join_run(connection: Connection, part: Run, lists: ListWriter) -> None:
    """The run has the task of the part that began first, and the output and status of the last to end.

    Servers that are cut off from the store may give its parts different versions. Then it counts for none.
    """
    lock(connection, "joining")
    stored = connection.execute(select(tables.runs).filter_by(id=part.id)).mappings().first()
    if stored is None:
        write_runs(connection, [part], lists, are_new=True)
        return
    start = min(stored["started_at"], part.started_at)
    was, end = _end(stored["started_at"], stored["latency"]), _end(part.started_at, part.latency)
    row: dict[str, Any] = {
        "started_at": start,
        "latency": (max(was, end) - start).total_seconds(),
        "outputs": {**stored["outputs"], **part.outputs},
        "thread": stored["thread"] or part.thread,
        # It is no longer one pass of a graph.
        "start": None,
    }
    if end >= was:
        row |= {"status": part.status, "error": part.error, "output": part.output}
    if (stored["team"], stored["version"]) != (part.team, part.version):
        row["version"], tags = MIXED, tables.tags
        part = replace(part, tags=tuple(tag for tag in part.tags if not tag.startswith(SHARE)))
        connection.execute(tags.delete().filter_by(run=part.id).where(tags.c.tag.startswith(SHARE)))
    tasks = {}
    if start < stored["started_at"]:
        row["task"], tasks[part.task.id] = part.task.id, task_row(part.task, lists)
    calls = [call_row(part, call, lists) for call in _placed(connection, part)]
    lists.write(connection)
    insert_new(connection, tables.tasks, tasks)
    connection.execute(tables.runs.update().filter_by(id=part.id), row)
    insert_all(connection, tables.calls, calls)
    add_app_run_ids(connection, [part])
    if part.tags:
        known = set(connection.scalars(select(tables.tags.c.tag).filter_by(run=part.id)))
        insert_all(connection, tables.tags, [{"run": part.id, "tag": t} for t in part.tags if t not in known])


def add_late_answers(connection: Connection, part: Run, lists: ListWriter) -> None:
    """For the calls that were stored as cut short, and have ended since. Each keeps its place in the run."""
    own = tables.calls.c
    query = select(own.id, own.address, own.parents).filter_by(run=part.id, status="cancelled")
    places = {row.id: row._asdict() for row in connection.execute(query)}
    ended = (call for call in part.calls if call.id in places and call.status != "cancelled")
    if rows := [call_row(part, call, lists) | places[call.id] for call in ended]:
        lists.write(connection)
        for row in rows:
            connection.execute(tables.calls.update().filter_by(id=row["id"]), row)
        # Or a deletion that is under way would take their text for unused.
        connection.execute(tables.runs.update().filter_by(id=part.id).values(generation=tables.generation))


def _placed(connection: Connection, part: Run) -> list[Call]:
    """The part's calls, with addresses of their own, behind the calls that had ended when it started."""
    own = tables.calls.c
    query = select(own.id, own.parents, own.status, own.started_at, own.latency).filter_by(run=part.id)
    latest = connection.execute(query.order_by(own.serial.desc()).limit(_MOST_LOOKED_AT)).mappings().all()
    tips = _tips(latest[::-1], part.started_at)
    count = select(func.count()).select_from(tables.calls).filter_by(run=part.id)
    if part.start:
        visit = f"{part.team}#{connection.scalar(count)}"
        return [replace(c, address=f"{visit}/{c.address}", parents=c.parents or tips) for c in part.calls]
    return [
        replace(c, address=f"{c.agent}#{connection.scalar(count.filter_by(agent=c.agent))}:0", parents=tips)
        for c in part.calls
    ]


def _tips(calls: Sequence[RowMapping], moment: datetime) -> tuple[str, ...]:
    ended = [c for c in calls if c["status"] == "ok" and _end(c["started_at"], c["latency"]) <= moment]
    followed = {parent for call in ended for parent in call["parents"]}
    return tuple(call["id"] for call in ended if call["id"] not in followed)


def _end(start: datetime, latency: float) -> datetime:
    return start + timedelta(seconds=latency)
