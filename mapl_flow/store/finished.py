"""The runs that a job need not make again."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import select

from mapl_flow.store import Store, tables

_TASKS_IN_A_QUERY = 500


def finished_runs(store: Store, team: str, version: str, tasks: Collection[str]) -> dict[str, dict[str, int]]:
    """For each task's id, the ids and seeds of its live runs that ended or wait for a person, newest first.

    Only a job gives a run a seed, so what an app or a server has recorded is not among them.
    """
    runs, wanted = tables.runs.c, list(tasks)
    query = select(runs.task, runs.id, runs.seed).filter_by(team=team, version=version, origin="live")
    query = query.where(runs.status.in_(("ok", "interrupted")), runs.seed.is_not(None))
    found: dict[str, dict[str, int]] = defaultdict(dict)
    store._writer.flush()
    with store._database.transaction() as connection:
        for start in range(0, len(wanted), _TASKS_IN_A_QUERY):
            some = query.where(runs.task.in_(wanted[start : start + _TASKS_IN_A_QUERY]))
            for task, run, seed in connection.execute(some.order_by(runs.serial.desc())):
                found[task][run] = seed
    return found
