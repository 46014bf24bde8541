"""What deletions leave behind, so that a run that arrives after its deletion is not stored.

Each is a key and a time, and covers what started before that time. A key is a run's id, or a hash.
"""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from itertools import product

from sqlalchemy import Connection, func, select

from mapl_flow.core.records import Run, digest
from mapl_flow.store import tables
from mapl_flow.store.database import insert_all, pages, rows_in
from mapl_flow.store.sealing import hidden_id
from mapl_flow.store.tables import deletions, early_labels

# The key of a mark that is left whenever versions lose examples. Apps read their version again after one.
EXAMPLES = "examples"
edition = select(func.max(deletions.c.serial)).filter_by(id=EXAMPLES).scalar_subquery()


def selector_key(team: str | None, thread: str | None, tag: str | None) -> str:
    """A tag or a thread's id may itself name a person."""
    return digest(["runs", team, thread, tag])


def task_key(task: str) -> str:
    return digest(["task", task])


def mark_deleted(connection: Connection, keys: Collection[str], before: datetime) -> None:
    """Feedback that waits for a run with one of these ids goes too."""
    insert_all(connection, deletions, [{"id": key, "before": before} for key in keys])
    early = early_labels.c
    for some in pages(set(map(hidden_id, keys))):
        connection.execute(early_labels.delete().where(early.run.in_(some) | early.other.in_(some)))


def deleted_before(connection: Connection, keys: Iterable[str]) -> dict[str, datetime]:
    own = deletions.c
    rows = rows_in(connection, select(own.id, own.before).order_by(own.before), own.id, set(keys))
    return {row.id: row.before for row in rows}


def deleted_sources(connection: Connection, sources: Collection[str]) -> set[str]:
    """Those of some examples' runs and tasks that were deleted, and have not come back."""
    marks, own = deleted_before(connection, [*sources, *map(task_key, sources)]), tables.runs.c
    marked = {one for one in sources if one in marks or task_key(one) in marks}
    there = (row[0] for key in (own.id, own.task) for row in rows_in(connection, select(key), key, marked))
    return marked.difference(there)


def undeleted(connection: Connection, runs: Sequence[Run]) -> list[Run]:
    """In a write transaction. The others are marked, so that their feedback and replays are refused too."""
    if not (runs and connection.scalar(select(deletions.c.serial).limit(1))):
        return list(runs)
    keys = [_keys(run) for run in runs]
    others = (key for run in runs for key in (run.source, _made_from(run)) if key)
    marks, kept = deleted_before(connection, (*(key for own in keys for key in own), *others)), []
    for run, own in zip(runs, keys, strict=True):
        times = [marks[key] for key in own if key in marks and run.started_at < marks[key]]
        if run.source in marks:
            times.append(marks[run.source])
        if (moment := marks.get(_made_from(run))) and _work_began(connection, run) < moment:
            times.append(moment)
        if not times:
            kept.append(run)
        elif run.id not in marks:
            mark_deleted(connection, (run.id, *run.app_run_ids), max(times))
            marks[run.id] = max(times)
    return kept


def _keys(run: Run) -> list[str]:
    selectors = product((None, run.team), {None, run.thread}, (None, *run.tags))
    return [run.id, *(selector_key(*selector) for selector in selectors)]


def _made_from(run: Run) -> str:
    return task_key(run.task.id) if run.origin in ("rollout", "eval") else ""


def _work_began(connection: Connection, run: Run) -> datetime:
    """A training goes on with the tasks that it read at its start."""
    began = connection.scalar(select(tables.trainings.c.started_at).filter_by(id=run.training))
    return began or run.started_at
