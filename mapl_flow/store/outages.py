"""What an app asks of its store that must still be answered while the database is down."""

from collections.abc import Iterable
from dataclasses import replace
from uuid import UUID

from sqlalchemy import Connection, select

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import Run, plain_id
from mapl_flow.store import backlog, tables
from mapl_flow.store.database import is_outage
from mapl_flow.store.label_rows import Label, label_insert
from mapl_flow.store.run_rows import UnknownRunError, read_run, read_runs
from mapl_flow.store.spool_entries import Spooled
from mapl_flow.store.writer import Writer


def run_to_label(writer: Writer, run_id: str | UUID, *, whole: bool = True) -> Run:
    """From the store, or else from its spool. It may be one that this process has yet to write."""
    try:
        return _written(writer, run_id, whole)
    except MaplFlowError as error:
        if isinstance(error, InputError) and not isinstance(error, UnknownRunError):
            raise
        for peer in writer.peers():
            peer.write_early(plain_id(run_id))
            peer.secure()
        if not (isinstance(error, UnknownRunError) or _spooled(writer, plain_id(run_id))):
            raise
    return _written(writer, run_id, whole)


def _written(writer: Writer, run_id: str | UUID, whole: bool) -> Run:
    writer.secure()
    writer.spool.adopt()
    spooled = _spooled(writer, plain_id(run_id))
    if spooled and writer.backlog.outage:
        return spooled
    # Only then, as a request must not wait for the whole of a long spool.
    if spooled:
        writer.flush()
    try:
        return read_run(writer.database, run_id, whole=whole)
    except MaplFlowError:
        if spooled:
            return spooled
        raise


def _spooled(writer: Writer, run_id: str) -> Run | None:
    if not (isinstance(run_id, str) and run_id):
        return None
    entries = writer.spool.find(run=run_id.lower()) or writer.spool.find_by_app_id(run_id)
    runs = {entry.run: entry.record for entry in entries if isinstance(entry.record, Run)}
    return replace(runs.popitem()[1], _store=writer.database.name) if len(runs) == 1 else None


def write_label(writer: Writer, label: Label, *runs: Run) -> None:
    """On runs from `run_to_label`. It waits in the spool if one of them does, or if the store goes down."""
    if not any(writer.spool.find(run=run.id) for run in runs):
        try:
            writer.database.write(label_insert(runs[0].id, label))
            return
        except MaplFlowError as error:
            if not is_outage(error):
                raise
            writer.backlog.begin_outage(str(error))
    writer.spill(Spooled.of(runs[0].id, label))


def unfinished_run(writer: Writer, team: str, thread: str) -> Run | None:
    """A thread's last live run, if it has not ended well. It waits for no commit, and not long for a read."""
    database = writer.database

    def last_of(runs: Iterable[object]) -> Run | None:
        own = [
            r for r in runs if isinstance(r, Run) and (r.team, r.thread, r.origin) == (team, thread, "live")
        ]
        return own[-1] if own else None

    def stored(connection: Connection) -> Run | None:
        query = select(tables.runs).filter_by(team=team, thread=thread, origin="live")
        rows = connection.execute(query.order_by(tables.runs.c.serial.desc()).limit(1)).mappings().all()
        if not rows or rows[0]["status"] == "ok":
            return None
        return read_runs(connection, rows, database.name, whole=True)[0]

    # In the order that runs move, so that none slips past.
    run = last_of(writer.unwritten()) or last_of(entry.record for entry in writer.spool.find(thread=thread))
    if run:
        return None if run.status == "ok" else run
    if outage := writer.backlog.outage:
        raise MaplFlowError(outage)
    return database.within(backlog.PATIENCE, stored)
