"""Rewards, corrections and preferences as rows."""

from typing import Any

from sqlalchemy import ColumnElement, Insert, Select, Table, exists, func, or_, select

from mapl_flow.core.records import Correction, Feedback, Preference, Run
from mapl_flow.core.records import Label as Label
from mapl_flow.store import tables
from mapl_flow.store.run_rows import to_row

# Each kind's table, and the column of its run.
LABEL_TABLES: dict[type, tuple[Table, str]] = {
    Feedback: (tables.rewards, "run"),
    Correction: (tables.corrections, "run"),
    Preference: (tables.preferences, "winner"),
}


def runs_of(run: str, record: Run | Label) -> tuple[str, ...]:
    """A preference is about its loser too."""
    return (run, record.loser) if isinstance(record, Preference) else (run,)


def label_insert(run: str, label: Label) -> Insert:
    table, column = LABEL_TABLES[type(label)]
    return table.insert().values(to_row(table, label, **{column: run}))


def is_standing(table: Table, *, last_word: bool = False) -> ColumnElement[bool]:
    """For a query of labels: `standing` of core/holding.py, and if asked its `last_words` too."""
    own, later = table.c, table.alias().c
    if table is tables.preferences:
        alike = (later.winner == own.winner) & (later.loser == own.loser)
        about = alike | ((later.winner == own.loser) & (later.loser == own.winner))
    else:
        part = "call" if table is tables.corrections else "agent"
        about = (later.run == own.run) & later[part].is_not_distinct_from(own[part])
    who, whoever = (func.coalesce(one.giver, one.name) for one in (own, later))
    at_once = (later.created_at == own.created_at) & (later.serial > own.serial)
    is_later = (later.created_at > own.created_at) | at_once
    replaced = exists().where(about, later.source == own.source, whoever.is_not_distinct_from(who), is_later)
    return ~own.withdrawn & ~(replaced if last_word else replaced.where(later.withdrawn)).correlate(table)


def preferences_about(run: str) -> Select[*tuple[Any, ...]]:
    table = tables.preferences
    return select(table).where(or_(table.c.winner == run, table.c.loser == run)).order_by(table.c.serial)


def is_given(columns: Any) -> ColumnElement[bool]:
    """For a label's columns: the opposite of `is_scored`."""
    return or_(columns.source == "person", columns.name.is_(None), columns.name.not_like("%@______"))
