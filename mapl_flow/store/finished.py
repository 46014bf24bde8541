"""The runs that a job need not make again."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import select

from mapl_flow.core.grouping import grouped
from mapl_flow.store import Store, tables
from mapl_flow.store.database import rows_in
from mapl_flow.store.lists import ListReader, heads_within


class Finished(NamedTuple):
    id: str
    seed: int
    # Of the team that made it. A run of release 0.1 has none.
    fingerprint: tuple[str, ...]


def finished_runs(store: Store, team: str, version: str, tasks: Collection[str]) -> dict[str, list[Finished]]:
    """For each task's id, its live runs that ended or wait for a person, newest first.

    Only a job gives a run a seed, so what an app or a server has recorded is not among them.
    """
    runs = tables.runs.c
    query = select(runs.task, runs.id, runs.seed, runs.start).filter_by(
        team=team, version=version, origin="live"
    )
    query = query.where(runs.status.in_(("ok", "interrupted")), runs.seed.is_not(None))
    store.writer.flush()
    with store.database.transaction() as connection:
        newest = rows_in(connection, query.order_by(runs.serial.desc()), runs.task, tasks)
        rows = [(task, run, seed, (start or {}).get("team", [])) for task, run, seed, start in newest]
        lists = ListReader(connection, heads_within([made_by for *_, made_by in rows]))
    return grouped(
        (task, Finished(run, seed, tuple(lists.get_within(made_by)))) for task, run, seed, made_by in rows
    )
