"""Rewards, corrections and preferences as rows."""

from typing import Any

from sqlalchemy import ColumnElement, Insert, Table, or_

from mapl_flow.core.records import Correction, Feedback, Preference, Run
from mapl_flow.store import tables
from mapl_flow.store.run_rows import to_row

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


def label_insert(run: str, label: Label) -> Insert:
    table, column = LABEL_TABLES[type(label)]
    return table.insert().values(to_row(table, label, **{column: run}))


def is_given(columns: Any) -> ColumnElement[bool]:
    """For a label's columns: the opposite of `is_scored`."""
    return or_(columns.source == "person", columns.name.is_(None), columns.name.not_like("%@______"))
