"""The runs that a job need not make again."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import select

from mapl_flow.store import Store, tables
from mapl_flow.store.database import rows_in


def finished_runs(store: Store, team: str, version: str, tasks: Collection[str]) -> dict[str, dict[str, int]]:
    """For each task's id, the ids and seeds of its live runs that ended or wait for a person, newest first.

    Only a job gives a run a seed, so what an app or a server has recorded is not among them.
    """
    runs = tables.runs.c
    query = select(runs.task, runs.id, runs.seed).filter_by(team=team, version=version, origin="live")
    query = query.where(runs.status.in_(("ok", "interrupted")), runs.seed.is_not(None))
    found: dict[str, dict[str, int]] = defaultdict(dict)
    store._writer.flush()
    with store._database.transaction() as connection:
        for task, run, seed in rows_in(connection, query.order_by(runs.serial.desc()), runs.task, tasks):
            found[task][run] = seed
    return found
