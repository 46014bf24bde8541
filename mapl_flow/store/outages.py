"""What an app asks of its store that must be answered though the run, or the database, is not there yet."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from uuid import UUID

from sqlalchemy import select

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import Label, Preference, Run, plain_id
from mapl_flow.core.redaction import clean_label
from mapl_flow.store import tables
from mapl_flow.store.deleted import deleted_before
from mapl_flow.store.label_checks import fitted
from mapl_flow.store.patience import PATIENCE, patience
from mapl_flow.store.run_rows import UnknownRunError, read_run, read_runs
from mapl_flow.store.spool_entries import Spooled
from mapl_flow.store.writer import Writer

_WHOLE_ID = re.compile("[0-9a-f]{32}")


def run_to_label(writer: Writer, run_id: str | UUID, *, whole: bool = True) -> Run | None:
    """From the database, or else the spool. None for a whole id whose run is going, or is still to come."""
    name = given.lower() if isinstance(given := plain_id(run_id), str) else ""
    found = _runs(writer, name, ended=True) if name else {}
    is_whole, database = bool(_WHOLE_ID.fullmatch(name)), writer.database
    try:
        with patience(PATIENCE):
            # A server that hangs is not waited for again. A file can be read while it takes no writes.
            if writer.outage and (found or (is_whole and not database.file)):
                raise MaplFlowError(writer.outage)
            # The run may have other parts in the database.
            writer.flush(list(found))
            try:
                return read_run(database, run_id, whole=whole)
            except UnknownRunError:
                with database.transaction() as connection:
                    if deleted_before(connection, [name]) or not (found or is_whole):
                        raise
    except InputError:
        raise
    except MaplFlowError as error:
        if not (found or is_whole):
            raise
        writer.begin_outage(str(error))
    runs = list(found.values())
    if len({run.id for run in runs}) > 1 and not is_whole:
        raise InputError(f'Several runs start with "{run_id}". Give more of the id.')
    return replace(runs[-1], _store=database.name) if runs and (len(runs) == 1 or not is_whole) else None


def _runs(writer: Writer, name: str, *, ended: bool) -> dict[Path, Run]:
    return {
        path: run
        for path, entry in writer.find(name).items()
        if isinstance(run := entry.record, Run) and (run.id.startswith(name) or name in run.app_run_ids)
        if path.parent == writer.spool.folder or not ended
    }


def give_label(writer: Writer, label: Label, *names: str | UUID) -> tuple[Label, Run | None]:
    """The label as it is kept, and what is known of its run. A preference has two names."""
    found: Sequence[Run | None] = [run_to_label(writer, name, whole=len(names) == 1) for name in names]
    ids = [run.id if run else plain_id(name) for run, name in zip(found, names, strict=True)]
    runs = [run for run in found if run]
    if is_checked := len(runs) == len(names):
        label = fitted(label, runs)
    elif isinstance(label, Preference):
        label = replace(label, winner=ids[0], loser=ids[1])
    run = found[0] or next((run for run in _runs(writer, ids[0], ended=False).values()), None)
    label = clean_label(label, run, writer.database.name)
    writer.give(replace(Spooled.of(ids[0], label), is_checked=is_checked))
    return label, run and replace(run, _store=writer.database.name)


def unfinished_run(writer: Writer, team: str, thread: str) -> Run | None:
    """A thread's last live run, if it has not ended well. It waits for no commit, and not long for a read."""
    database, own = writer.database, tables.runs.c
    # In the order that runs move, so that none slips past.
    ended = (
        entry.record for path, entry in writer.find(thread).items() if path.parent == writer.spool.folder
    )
    runs = [r for r in ended if isinstance(r, Run) and (r.team, r.thread, r.origin) == (team, thread, "live")]
    query = select(tables.runs).filter_by(team=team, thread=thread, origin="live")
    try:
        if writer.outage and (runs or not database.file):
            raise MaplFlowError(writer.outage)
        with patience(PATIENCE), database.transaction() as connection:
            rows = connection.execute(query.order_by(own.started_at.desc()).limit(1)).mappings().all()
            runs += read_runs(connection, rows, database.name, whole=bool(rows) and rows[0]["status"] != "ok")
    except MaplFlowError as error:
        writer.begin_outage(str(error))
        if not runs:
            raise
    last = max(runs, key=lambda run: (run.started_at, run.latency), default=None)
    return last if last and last.status != "ok" else None
