"""Trainings as they are read while they run: how far each has come, and its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select

from mapl_flow.core.grouping import grouped
from mapl_flow.core.versions import BY_HAND
from mapl_flow.store import Store, tables
from mapl_flow.store.run_rows import from_row
from mapl_flow.store.trainings import TrainingRecord


@dataclass(frozen=True)
class Progress:
    """`metrics` and `stepped_at` are its last step's, and `version` is the one that it made."""

    serial: int
    record: TrainingRecord
    step: int
    metrics: Mapping[str, float]
    stepped_at: datetime | None
    version: str | None


def trainings(store: Store, *, size: int, before: int | None = None, id: str | None = None) -> list[Progress]:
    """Newest first. A version that was made by hand has a row, which is no training's."""
    store.trainings.mark_abandoned()
    table, steps, versions = tables.trainings, tables.training_steps, tables.versions
    earlier = steps.alias()
    last = select(func.max(earlier.c.step)).where(earlier.c.training == table.c.id).scalar_subquery()
    query = (
        select(table, steps.c.step, steps.c.metrics, steps.c.created_at, versions.c.number)
        .select_from(table)
        .outerjoin(steps, (steps.c.training == table.c.id) & (steps.c.step == last))
        .outerjoin(versions, versions.c.training == table.c.id)
        .where(table.c.algorithm != BY_HAND)
    )
    if before is not None:
        query = query.where(table.c.serial < before)
    if id is not None:
        query = query.where(table.c.id == id)
    return [
        Progress(
            row["serial"],
            from_row(TrainingRecord, row),
            row["step"] or 0,
            row["metrics"] or {},
            row["created_at"],
            f"v{row['number']}" if row["number"] else None,
        )
        for row in store.database.rows(query.order_by(table.c.serial.desc()).limit(size))
    ]


def curves(store: Store, training: str) -> dict[str, list[tuple[int, float]]]:
    """Each metric's steps and values."""
    steps = tables.training_steps.c
    query = select(steps.step, steps.metrics).filter_by(training=training).order_by(steps.step)
    rows = store.database.rows(query)
    return grouped((name, (row["step"], value)) for row in rows for name, value in row["metrics"].items())
