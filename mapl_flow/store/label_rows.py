"""Rewards, corrections and preferences as rows."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, or_

from mapl_flow.core.records import Correction, Feedback, Preference, Run
from mapl_flow.store import tables
from mapl_flow.store.database import insert_all
from mapl_flow.store.run_rows import from_row, rows_with, to_row

Label = Feedback | Correction | Preference

# Each kind's table, and the column of its run.
LABEL_TABLES: dict[type, tuple[Table, str]] = {
    Feedback: (tables.rewards, "run"),
    Correction: (tables.corrections, "run"),
    Preference: (tables.preferences, "winner"),
}


def runs_of(run: str, record: Run | Label) -> tuple[str, ...]:
    """A preference is about its loser too."""
    return (run, record.loser) if isinstance(record, Preference) else (run,)


def has_label(connection: Connection, run: str, label: Label) -> bool:
    rows = rows_with(connection, *LABEL_TABLES[type(label)], [run])
    return any(from_row(type(label), row) == label for row in rows)


def add_label(connection: Connection, run: str, label: Label) -> None:
    table, column = LABEL_TABLES[type(label)]
    insert_all(connection, table, [to_row(table, label, **{column: run})])


def is_given(columns: Any) -> ColumnElement[bool]:
    """For a reward's or a preference's columns: the opposite of `is_scored`."""
    return or_(columns.source == "person", columns.name.is_(None), columns.name.not_like("%@______"))
