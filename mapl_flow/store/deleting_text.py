"""Removing runs' rows, and the text that no other run reaches."""

from collections.abc import Collection
from itertools import islice
from typing import Any

from sqlalchemy import Column, Connection, MetaData, String, Table, Text, select, type_coerce, union_all

from mapl_flow.core.records import TIE
from mapl_flow.store import tables
from mapl_flow.store.database import pages
from mapl_flow.store.labels import read_tie
from mapl_flow.store.lists import heads_within
from mapl_flow.store.tables import calls, contents, links, runs, tasks

_ROWS_AT_ONCE = 2000
# The columns that hold a list's id, and those that hold JSON with such ids inside.
_HEADS = (tasks.c.messages, calls.c.messages, calls.c.tools, calls.c.prompt_ids)
_WITH_HEADS = (runs.c.start, calls.c.raw)
_inner = Table("mapl_flow_inner_heads", MetaData(), Column("id", String(32)), prefixes=["TEMPORARY"])


def remove_runs(connection: Connection, ids: Collection[str]) -> None:
    """No other writer may be at work, as it would take a message that is about to go for stored."""
    tags = tables.tags.c
    ties = connection.execute(select(tags.serial, tags.tag).where(tags.tag.startswith(TIE))).all()
    for serial in (serial for serial, tag in ties if read_tie(tag)[0] in ids):
        connection.execute(tables.tags.delete().filter_by(serial=serial))
    for some in pages(ids):
        connection.execute(tables.traces.delete().where(tables.traces.c.run.in_(some)))
        shown = tables.findings.update().where(tables.findings.c.replay.in_(some))
        connection.execute(shown.values(replay=None))
        connection.execute(runs.delete().where(runs.c.id.in_(some)))
    # All that no run reaches, as a run that was resumed or joined has left earlier forms of its text behind.
    _remove_tasks(connection)
    _remove_lists(connection)


def _remove_tasks(connection: Connection) -> None:
    unused = ~select(runs.c.id).where(runs.c.task == tasks.c.id).exists()
    gone = set(connection.scalars(select(tasks.c.id).where(unused)))
    connection.execute(tasks.delete().where(unused))
    table = tables.evaluations
    for serial, scores in connection.execute(select(table.c.serial, table.c.scores)).all():
        left = {task: score for task, score in scores.items() if task not in gone}
        if len(left) < len(scores):
            change = table.update().values(scores=left) if left else table.delete()
            connection.execute(change.where(table.c.serial == serial))


def _remove_lists(connection: Connection) -> None:
    _inner.create(connection)
    for column in _WITH_HEADS:
        query = select(column).where(type_coerce(column, Text).contains('"list"'))
        values = connection.scalars(query.execution_options(yield_per=_ROWS_AT_ONCE))
        heads = ({"id": head} for value in values for head in heads_within(value))
        while some := list(islice(heads, _ROWS_AT_ONCE)):
            connection.execute(_inner.insert(), some)
    held = union_all(*(select(one.label("id")).where(one.is_not(None)) for one in (_inner.c.id, *_HEADS)))
    reached = select(held.subquery().c.id).cte("reached", recursive=True, nesting=True)
    reached = reached.union(select(links.c.previous).join(reached, links.c.id == reached.c.id))
    # With EXCEPT, as PostgreSQL answers a large NOT IN by a scan for each row.
    connection.execute(links.delete().where(links.c.id.in_(select(links.c.id).except_(select(reached.c.id)))))
    unused: Any = select(contents.c.id).except_(select(links.c.content))
    connection.execute(contents.delete().where(contents.c.id.in_(unused)))
    _inner.drop(connection)
