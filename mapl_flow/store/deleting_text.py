"""Removing runs' rows, and the text that no other run reaches, in turns that keep writers out only briefly.

The text is found in a read, while others write. A writer may use it again meanwhile, so each turn first
spares all that is reached from the runs that were written since the last: see `runs.generation`.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from graphlib import TopologicalSorter
from itertools import islice
from typing import TypeVar

from sqlalchemy import (
    CTE,
    Column,
    ColumnElement,
    Connection,
    MetaData,
    String,
    Table,
    Text,
    select,
    true,
    type_coerce,
    union_all,
)

from mapl_flow.core.records import TIE, now
from mapl_flow.store import tables
from mapl_flow.store.arrivals import drop_stale_labels
from mapl_flow.store.database import Database
from mapl_flow.store.deleted import deleted_before, mark_deleted, task_key
from mapl_flow.store.lists import heads_within
from mapl_flow.store.patience import AT_LENGTH, patience
from mapl_flow.store.tables import calls, contents, deletions, links, runs, tasks
from mapl_flow.store.ties import read_tie

Step = Callable[[Connection], object]
_Id = TypeVar("_Id")

_TURN_SECONDS = 0.2
# A writer that waits for SQLite looks again every 0.1 seconds.
_PAUSE_SECONDS = 0.12
_RUNS_AT_ONCE = 50
_IDS_AT_ONCE = 500
# Marks among the deletions. The first stays until the text of the runs that were removed has gone too.
UNSWEPT, _TURN = "unswept", "turn"
_ROWS_AT_ONCE = 2000
# The columns that hold a list's id, and those that hold JSON with such ids inside.
_HEADS = (tasks.c.messages, calls.c.messages, calls.c.tools, calls.c.prompt_ids)
_WITH_HEADS = (runs.c.start, calls.c.raw)
_inner = Table("mapl_flow_inner_heads", MetaData(), Column("id", String(32)), prefixes=["TEMPORARY"])


def remove_runs(database: Database, ids: Sequence[str], of_tasks: set[str], app_ids: Sequence[str]) -> None:
    """Last first, so that a replay is never left without the run by which it is found."""
    if ids:
        first: Step = partial(mark_deleted, keys=[UNSWEPT, *app_ids], before=now())
        steps = (partial(_remove_runs, some, of_tasks) for some in pieces(ids[::-1], _RUNS_AT_ONCE))
        in_turns(database, [first, drop_stale_labels, *steps])


def _remove_runs(ids: list[str], of_tasks: set[str], connection: Connection) -> None:
    own = of_tasks.intersection(connection.scalars(select(runs.c.task).where(runs.c.id.in_(ids))))
    app_ids = connection.scalars(select(tables.app_run_ids.c.id).where(tables.app_run_ids.c.run.in_(ids)))
    mark_deleted(connection, [*ids, *app_ids, *map(task_key, own)], now())
    connection.execute(tables.traces.delete().where(tables.traces.c.run.in_(ids)))
    connection.execute(tables.findings.update().where(tables.findings.c.replay.in_(ids)).values(replay=None))
    connection.execute(runs.delete().where(runs.c.id.in_(ids)))
    # What has been made from them since they were chosen.
    made = runs.c.source.in_(ids) | (runs.c.task.in_(own) & runs.c.origin.in_(("rollout", "eval")))
    for some in pieces(connection.scalars(select(runs.c.id).where(made)).all(), _RUNS_AT_ONCE):
        _remove_runs(some, set(), connection)


def sweep(database: Database) -> bool:
    """All that no run reaches, as one that was resumed or joined has left earlier forms of its text behind.

    False if no deletion has left it any work, not even one that was killed.
    """
    marks = select(deletions.c.serial).filter_by(id=UNSWEPT)
    if not (due := database.scalars(marks)):
        return False
    with database.transaction(write=True, alone=True) as connection:
        unused = _Unused(_new_generation(connection))
    with patience(AT_LENGTH), database.transaction() as connection:
        steps = unused.find(connection)
    # Finding it may have taken long, so the first runs to spare for are read outside any turn.
    with database.transaction(write=True, alone=True) as connection:
        generation = _new_generation(connection)
    with patience(AT_LENGTH), database.transaction() as connection:
        unused.spare(connection, generation)
    in_turns(database, steps, lambda connection: unused.spare(connection, _new_generation(connection)))
    database.write(deletions.delete().where(deletions.c.serial.in_(due)))
    return True


def _new_generation(connection: Connection) -> int:
    mark_deleted(connection, [_TURN], now())
    newest: int = connection.scalar(select(tables.generation))
    connection.execute(deletions.delete().filter_by(id=_TURN).where(deletions.c.serial < newest))
    return newest


class _Unused:
    def __init__(self, generation: int) -> None:
        self._since = generation
        self._spared: dict[Table, set[str]] = {tasks: set(), links: set(), contents: set()}

    def find(self, connection: Connection) -> list[Step]:
        """The steps that remove it."""
        idle = set(connection.scalars(select(tasks.c.id).except_(select(runs.c.task))))
        reached = _reached(connection, true())
        # With EXCEPT, as PostgreSQL answers a large NOT IN by a scan for each row.
        loose = select(links.c.id, links.c.previous).except_(select(reached.c.id, reached.c.previous))
        previous = {row.id: row.previous for row in connection.execute(loose)}
        texts = connection.scalars(select(contents.c.id).except_(select(reached.c.content))).all()
        _inner.drop(connection)
        # From a list's end, as a writer that finds a link takes all before it for stored.
        order = TopologicalSorter({link: [before] for link, before in previous.items()}).static_order()
        ends_first = [link for link in order if link in previous][::-1]
        rows = {tasks: list(idle), links: ends_first, contents: texts}
        return [
            *_loose_ties(connection),
            *_scores_of(connection, idle),
            *(
                partial(self._remove, t, some)
                for t, ids in rows.items()
                for some in pieces(ids, _IDS_AT_ONCE)
            ),
        ]

    def spare(self, connection: Connection, generation: int) -> None:
        written, self._since = runs.c.generation >= self._since, generation
        self._spared[tasks].update(connection.scalars(select(runs.c.task).where(written)))
        for row in connection.execute(select(_reached(connection, written))).all():
            self._spared[links].add(row.id)
            self._spared[contents].add(row.content)
        _inner.drop(connection)

    def _remove(self, table: Table, ids: list[str], connection: Connection) -> None:
        connection.execute(table.delete().where(table.c.id.in_(set(ids) - self._spared[table])))


def _reached(connection: Connection, which: ColumnElement[bool]) -> CTE:
    """The links of some runs' lists. Drop `_inner` after the last use."""
    ties = {runs: true(), tasks: tasks.c.id == runs.c.task, calls: calls.c.run == runs.c.id}
    _inner.create(connection)
    for column in _WITH_HEADS:
        query = select(column).where(ties[column.table], which, type_coerce(column, Text).contains('"list"'))
        values = connection.scalars(query.execution_options(yield_per=_ROWS_AT_ONCE))
        heads = ({"id": head} for value in values for head in heads_within(value))
        while some := list(islice(heads, _ROWS_AT_ONCE)):
            connection.execute(_inner.insert(), some)
    outer = (select(one).where(ties[one.table], which, one.is_not(None)) for one in _HEADS)
    last = select(links).where(links.c.id.in_(union_all(select(_inner.c.id), *outer)))
    reached = last.cte("reached", recursive=True)
    return reached.union(select(links).join(reached, links.c.id == reached.c.previous))


def _loose_ties(connection: Connection) -> Iterator[Step]:
    tags = tables.tags
    ties = connection.scalars(select(tags.c.tag).where(tags.c.tag.startswith(TIE))).all()
    gone = deleted_before(connection, (read_tie(tag)[0] for tag in ties))
    for some in pieces([tag for tag in ties if read_tie(tag)[0] in gone], _IDS_AT_ONCE):
        yield partial(Connection.execute, statement=tags.delete().where(tags.c.tag.in_(some)))


def _scores_of(connection: Connection, gone: Collection[str]) -> Iterator[Step]:
    table = tables.evaluations
    for row in connection.execute(select(table)).mappings().all():
        left = {
            key: {task: one for task, one in (row[key] or {}).items() if task not in gone}
            for key in ("scores", "questions", "conversations", "retrieved")
        }
        if len(left["scores"]) < len(row["scores"]):
            change = table.update().values(left) if left["scores"] else table.delete()
            yield partial(Connection.execute, statement=change.where(table.c.serial == row["serial"]))


def in_turns(database: Database, steps: Iterable[Step], first: Step | None = None) -> None:
    """No other writer is at work in a turn, as it would take a message that is about to go for stored."""
    left = list(steps)[::-1]
    while left:
        with database.transaction(write=True, alone=True) as connection:
            end = time.monotonic() + _TURN_SECONDS
            if first:
                first(connection)
            left.pop()(connection)
            while left and time.monotonic() < end:
                left.pop()(connection)
        time.sleep(_PAUSE_SECONDS * bool(left))


def pieces(ids: Sequence[_Id], size: int) -> Iterator[list[_Id]]:
    return (list(ids[start : start + size]) for start in range(0, len(ids), size))
