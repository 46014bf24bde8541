"""The runs that a release assigned: how many there are, and those that were rated or had a failure."""

from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import exists, func, select

from mapl_flow.core.grouping import grouped
from mapl_flow.core.holding import standing
from mapl_flow.core.records import Feedback, Run, Task
from mapl_flow.core.scales import comparable
from mapl_flow.store import Store, tables
from mapl_flow.store.labels import scales_of
from mapl_flow.store.releases import Release
from mapl_flow.store.run_rows import from_row


class Assigned(NamedTuple):
    """A run with only its feedback and its ending. One with no thread is a `thread` of its own."""

    tag: str
    thread: str
    run: Run
    has_failed_call: bool = False


@dataclass(frozen=True)
class ReleaseRuns:
    """`threads` and `runs` are counts, by the release's tag."""

    threads: dict[str, int]
    runs: dict[str, int]
    notable: list[Assigned]


def release_runs(store: Store, release: Release) -> ReleaseRuns:
    """A thread counts only under the share at which it began.

    A change of share moves some threads to the other side. To drop only their later runs would leave one
    side with the longer conversations.
    """
    runs, tags, rewards, calls = tables.runs.c, tables.tags.c, tables.rewards.c, tables.calls.c
    thread = func.coalesce(runs.thread, runs.id)
    first = func.first_value(tags.tag).over(partition_by=thread, order_by=(runs.started_at, tags.serial))
    own = (
        select(runs.id, runs.status, runs.error, runs.latency, tags.tag)
        .add_columns(thread.label("thread"), first.label("first"))
        .where(tags.tag.in_(release.tags), tags.run == runs.id, runs.origin == "live")
        .subquery()
        .c
    )
    counts = own.tag == own.first
    totals = select(own.tag, func.count(own.thread.distinct()), func.count()).where(counts).group_by(own.tag)
    is_rating = (rewards.run == own.id) & rewards.agent.is_(None)
    rating = (rewards.value, rewards.source, rewards.name, rewards.error.label("why"), rewards.created_at)
    failed_call = exists().where(calls.run == own.id, calls.kind == "model", calls.status == "failed")
    notable = (
        select(own.id, own.status, own.error, own.latency, own.tag, own.thread, *rating)
        .add_columns(rewards.scale, rewards.giver, rewards.withdrawn, failed_call.label("failed_call"))
        .outerjoin_from(own.id.table, tables.rewards, is_rating)
        .where(counts, (own.status == "failed") | rewards.serial.is_not(None) | failed_call)
        .order_by(rewards.serial)
    )
    store.writer.flush()
    with store.database.transaction() as connection:
        counted = connection.execute(totals).all()
        by_run = grouped((row.id, row) for row in connection.execute(notable))
    found, blank, scales = [], Task(""), scales_of(store, release.team)
    for rows in by_run.values():
        given = [from_row(Feedback, r._asdict(), error=r.why) for r in rows if r.source]
        row = rows[0]
        ending = {"status": row.status, "error": row.error, "latency": row.latency}
        run = scales.apply(Run(row.id, release.team, blank, feedback=tuple(standing(given)), **ending))
        found.append(Assigned(row.tag, row.thread, run, bool(row.failed_call)))
    alike = comparable([one.run for one in found])
    found = [one._replace(run=run) for one, run in zip(found, alike, strict=True)]
    return ReleaseRuns({tag: n for tag, n, _ in counted}, {tag: n for tag, _, n in counted}, found)
