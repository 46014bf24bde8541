"""Runs whose calls lack their prompts and tokens, which are most of what there is to read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import select

from mapl_flow.core.records import Call, Run
from mapl_flow.store import tables
from mapl_flow.store.database import Database, rows_in

_COLUMNS = ("id", "agent", "address", "kind", "status", "answered_by", "settings", "model", "version")
_ANSWER = ("output", "tool_calls", "finish_reason")


def with_brief_calls(database: Database, runs: Sequence[Run]) -> list[Run]:
    """A call's `logprobs` is empty if it has some, and otherwise None."""
    table = tables.calls
    query = select(table.c.run, table.c.logprobs.is_not(None), *(table.c[c] for c in (*_COLUMNS, *_ANSWER)))
    calls: dict[str, list[Call]] = defaultdict(list)
    with database.transaction() as connection:
        rows = rows_in(connection, query.order_by(table.c.serial), table.c.run, {run.id for run in runs})
        for run, scored, *values in rows:
            given = dict(zip((*_COLUMNS, *_ANSWER), values, strict=True))
            calls[run].append(Call(**given, logprobs=() if scored else None))
    return [replace(run, calls=tuple(calls[run.id])) for run in runs]
