"""Adding the spool's entries to the database: in any order, and any number of times.

A process can die between a commit and a file's removal, and two may move the same file at once.
"""

import logging
from collections.abc import Container, Sequence
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import Connection, func, select

from mapl_flow.core.errors import InputError
from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.records import Label, Run, now
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.tally import counted
from mapl_flow.store import tables
from mapl_flow.store.database import insert_new, lock, rows_in
from mapl_flow.store.deleted import deleted_before, undeleted
from mapl_flow.store.joining import add_late_answers, join_run
from mapl_flow.store.label_checks import fitted_late
from mapl_flow.store.label_rows import LABEL_TABLES, label_insert
from mapl_flow.store.lists import Link, ListWriter
from mapl_flow.store.run_rows import UnknownRunError, find_run, from_row, read_runs, rows_with, write_runs
from mapl_flow.store.sealing import SHOWN, hidden_id, seal, unseal
from mapl_flow.store.spool_entries import Spooled
from mapl_flow.store.tables import early_labels

logger = logging.getLogger(__name__)

# How long feedback waits for its run.
EARLY_DAYS = 7
_NEWEST = 1000


def add_entries(connection: Connection, entries: Sequence[Spooled], seen: Prefixes[Link]) -> None:
    runs = undeleted(connection, [entry.record for entry in entries if isinstance(entry.record, Run)])
    parts = {id(entry.record) for entry in entries if entry.kind == "part"}
    ids = tables.runs.c.id
    known = {row.id for row in rows_in(connection, select(ids), ids, {run.id for run in runs})}
    new: dict[str, Run] = {}
    later = [run for run in runs if run.id in known or new.setdefault(run.id, run) is not run]
    if later:
        lock(connection, "joining", briefly=True)
    if new:
        write_runs(connection, list(new.values()), ListWriter(seen), are_new=True)
    for run in later:
        _update(connection, replace(run, feedback=()), ListWriter(seen), is_part=id(run) in parts)
    attach_early_labels(connection, runs)
    scores = [Spooled.of(run.id, label) for run in later for label in run.feedback]
    for entry in (*scores, *entries):
        _add_label(connection, entry)


def attach_early_labels(connection: Connection, runs: Sequence[Run]) -> None:
    """Call it last in the transaction that stores the runs."""
    # Or a run and its feedback, each not yet committed, could miss each other.
    lock(connection, "labels", briefly=True)
    names = {hidden_id(name): name for run in runs for name in (run.id, *run.app_run_ids)}
    query = select(early_labels).order_by(early_labels.c.created_at)
    for row in list(rows_in(connection, query, early_labels.c.run, names)):
        connection.execute(early_labels.delete().filter_by(id=row.id))
        _add_label(connection, unseal(row.id, row.entry, names[row.run]))


def waiting_labels(connection: Connection) -> dict[str, int]:
    own = early_labels.c
    query = select(own.id_start, func.count()).group_by(own.id_start).order_by(func.min(own.created_at))
    return dict(connection.execute(query).all())


def drop_stale_labels(connection: Connection) -> None:
    own = early_labels.c
    is_stale = own.created_at < now() - timedelta(days=EARLY_DAYS)
    if runs := sorted(connection.scalars(select(own.id_start, own.run).where(is_stale).distinct())):
        connection.execute(early_labels.delete().where(is_stale))
        amount, some = counted(len(runs), "run"), ", ".join(runs[:5])
        logger.warning("Dropped the feedback for %s not stored in %d days: %s", amount, EARLY_DAYS, some)


def drop_labels_of(connection: Connection, left_out: Container[str]) -> None:
    """Only the process that left a run out knows that it will never come. It has their hidden ids."""
    own = early_labels.c
    rows = connection.execute(select(own.id, own.run).order_by(own.created_at.desc()).limit(_NEWEST))
    if ids := [row.id for row in rows if row.run in left_out]:
        connection.execute(early_labels.delete().where(own.id.in_(ids)))


def _update(connection: Connection, run: Run, lists: ListWriter, *, is_part: bool) -> None:
    """Unless the stored run has come further, as one has that another process resumed meanwhile."""
    stored = set(connection.scalars(select(tables.calls.c.id).filter_by(run=run.id)))
    own = {call.id for call in run.calls}
    if stored.isdisjoint(own) and (is_part or (stored and own)):
        join_run(connection, run, lists)
    elif not is_part and run.status != "abandoned":
        latency = connection.scalar(select(tables.runs.c.latency).filter_by(id=run.id)) or 0
        if stored <= own and run.latency >= latency:
            write_runs(connection, [run], lists)
        else:
            add_late_answers(connection, run, lists)


def _add_label(connection: Connection, entry: Spooled) -> None:
    if isinstance(label := entry.record, Run):
        return
    rows = []
    try:
        for name in entry.runs:
            rows.append(find_run(connection, name, ""))
        if not entry.is_checked:
            label = fitted_late(label, read_runs(connection, rows, "", whole=True))
        # Whoever gave it may not have known its team's `redact`. A correction has just passed that.
        if not (entry.is_checked or entry.kind == "correction"):
            label = Cleaner().label(label, rows[0]["team"])
    except UnknownRunError:
        _hold(connection, entry, entry.runs[len(rows)])
    except InputError as error:
        # It may fit a part of the run that is still to come.
        logger.error("A %s that came before run %s does not fit it. %s", entry.kind, entry.run, error)
        _hold(connection, entry, entry.run)
    else:
        _insert_once(connection, rows[0]["id"], label)


def _insert_once(connection: Connection, run: str, label: Label) -> None:
    rows = rows_with(connection, *LABEL_TABLES[type(label)], [run])
    if label not in (from_row(type(label), row) for row in rows):
        connection.execute(label_insert(run, label))


def _hold(connection: Connection, entry: Spooled, awaited: str) -> None:
    drop_stale_labels(connection)
    if not deleted_before(connection, entry.runs):
        nonce, sealed = seal(entry, awaited)
        other = next((hidden_id(name) for name in entry.runs if name != awaited), None)
        names = {"run": hidden_id(awaited), "other": other, "id_start": awaited[:SHOWN]}
        insert_new(
            connection, early_labels, {nonce: {"id": nonce, **names, "entry": sealed, "created_at": now()}}
        )
