"""What an app asks of its store that must be answered though the run, or the database, is not there yet."""

import logging
import re
from dataclasses import replace
from typing import NamedTuple
from uuid import UUID

from sqlalchemy import select

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.records import Label, Preference, Run, plain_id
from mapl_flow.core.redaction import clean_label
from mapl_flow.store import tables
from mapl_flow.store.arrivals import EARLY_DAYS
from mapl_flow.store.deleted import deleted_before
from mapl_flow.store.label_checks import fitted
from mapl_flow.store.patience import PATIENCE, patience
from mapl_flow.store.run_rows import UnknownRunError, read_run, read_runs
from mapl_flow.store.sealing import SHOWN
from mapl_flow.store.spool_entries import Spooled
from mapl_flow.store.writer import Writer

logger = logging.getLogger(__name__)

_WHOLE_ID = re.compile("[0-9a-f]{32}")


class Found(NamedTuple):
    """What is known of a run. Feedback can be checked against one that `is_whole`: not a note, or a part."""

    id: str
    run: Run | None
    is_whole: bool


def look_up(writer: Writer, run_id: str | UUID, *, whole: bool = True) -> Found:
    """In the database, or else the spool. A whole id that neither has may be of a run still to come."""
    name = given.lower() if isinstance(given := plain_id(run_id), str) else ""
    entries = writer.find(name) if name else {}
    seen = {
        path: run
        for path, entry in entries.items()
        if isinstance(run := entry.record, Run) and (run.id.startswith(name) or name in run.app_run_ids)
    }
    ended = {path: run for path, run in seen.items() if path.parent == writer.spool.folder}
    is_whole, database = bool(_WHOLE_ID.fullmatch(name)), writer.database
    try:
        with patience(PATIENCE):
            # A server that hangs is not waited for again. A file can be read while it takes no writes.
            if writer.outage and (ended or (is_whole and not database.file)):
                raise MaplFlowError(writer.outage)
            # The run may have other parts in the database.
            if not (ended and database.is_being_rewritten):
                writer.flush(list(ended))
                try:
                    return Found((run := read_run(database, run_id, whole=whole)).id, run, is_whole=True)
                except UnknownRunError:
                    with database.transaction() as connection:
                        if not (seen or is_whole) or deleted_before(connection, [name]):
                            raise
    except InputError:
        raise
    except MaplFlowError as error:
        if not (seen or is_whole):
            raise
        writer.begin_outage(str(error))
    if not (runs := list((ended or seen).values())):
        return Found(name, None, is_whole=False)
    if len({run.id for run in runs}) > 1 and not is_whole:
        raise InputError(f'Several runs start with "{run_id}". Give more of the id.')
    run, is_one = replace(runs[-1], _store=database.name), [entries[path].kind for path in ended] == ["run"]
    # An app's id passes from a wrapper's run to its team's.
    return Found(name if is_whole and not is_one else run.id, run, is_one)


def give_label(writer: Writer, label: Label, *names: str | UUID) -> tuple[Label, list[Found]]:
    """The label as it is kept, and what is known of its runs. A preference has two names."""
    found = [look_up(writer, name, whole=len(names) == 1) for name in names]
    if is_checked := all(one.is_whole for one in found):
        label = fitted(label, [one.run for one in found if one.run])
    elif isinstance(label, Preference):
        label = replace(label, winner=found[0].id, loser=found[1].id)
    label = clean_label(label, found[0].run, writer.database.name)
    writer.give(replace(Spooled.of(found[0].id, label), is_checked=is_checked))
    # In an outage, or where runs are sampled, an unknown id is no sign of a mistake.
    for one in (one for one in found if not (one.run or writer.outage or writer.left_out)):
        logger.warning(
            'There is no run "%s..." in %s. Its feedback waits, and is dropped unless it comes in %d days.',
            *(one.id[:SHOWN], writer.database.name, EARLY_DAYS),
        )
    return label, found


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
