"""A page of the runs that pass some filters, at a cost that does not grow with the store."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, RowMapping, exists, func, literal, or_, select

from mapl_flow.core.grouping import grouped
from mapl_flow.core.holding import standing
from mapl_flow.core.records import Feedback, Origin, Run, Status, Task
from mapl_flow.core.scales import place_on_scale
from mapl_flow.core.sources import latest_from
from mapl_flow.store import Store, tables
from mapl_flow.store.findings import trial_rows
from mapl_flow.store.label_rows import is_standing
from mapl_flow.store.labels import scales_of
from mapl_flow.store.run_rows import from_row, read_runs

Rated = Literal["person", "good", "bad", "yes", "no"]
Order = Literal["lowest", "highest"]

# The most runs that one page looks through. A short first stretch fills most pages.
MOST_SCANNED = 20_000
_FIRST_STRETCH = 500
_RARE_TAG = 500
_MOST_TEAMS = 200
_runs = tables.runs.c


@dataclass(frozen=True)
class Search:
    """`text` is looked for in a run's input, output and error. No `origins` means all.

    `trials` asks for the replays that blame made, or for all other runs. None asks for both.
    `least`, `most` and `sort` go by a run's reward, and leave out the runs that have none.
    """

    text: str | None = None
    team: str | None = None
    version: str | None = None
    origins: tuple[Origin, ...] = ()
    status: Status | None = None
    tag: str | None = None
    thread: str | None = None
    task: str | None = None
    training: str | None = None
    source: str | None = None
    rated: Rated | None = None
    trials: bool | None = None
    least: float | None = None
    most: float | None = None
    sort: Order | None = None


@dataclass(frozen=True)
class Found:
    """Newest first, without their calls. `older` is the next page's `before`, if there may be one.

    In a search by reward, `more` is the next page's `start` among the same runs.
    """

    runs: list[Run]
    older: int | None
    more: int | None = None


def search_runs(
    store: Store, search: Search, *, size: int, before: int | None = None, start: int = 0
) -> Found:
    """A page is short, and still has `older`, if `MOST_SCANNED` runs did not fill it."""
    store.writer.flush()
    rows: list[RowMapping] = []
    with store.database.transaction() as connection:
        indexed, others = _conditions(connection, search)
        # Replays come by the thousand. Those that are not wanted do not count as looked through.
        if search.origins and "counterfactual" not in search.origins:
            indexed.append(_runs.origin != "counterfactual")
        elif search.trials is False:
            indexed.append(~trial_rows())
        elif search.trials:
            others.append(trial_rows())
        by_reward = search.sort or search.rated in ("good", "bad") or {search.least, search.most} != {None}
        scored = exists().where(tables.rewards.c.run == _runs.id).correlate(tables.runs)
        if search.sort:
            # An order is of all the runs that match, so only those count towards the limit.
            indexed, others = [*indexed, *others, scored], []
        for stretch in [MOST_SCANNED] if by_reward else [_FIRST_STRETCH, MOST_SCANNED - _FIRST_STRETCH]:
            within = [*indexed] if before is None else [*indexed, _runs.serial < before]
            serials = select(_runs.serial).where(*within).order_by(_runs.serial.desc())
            edge = connection.scalars(serials.offset(stretch - 1).limit(2)).all()
            before = edge[0] if edge[1:] else None
            if by_reward:
                found = outlines(connection, [*within, *others, scored, _runs.serial >= (before or 0)])
                break
            query = select(tables.runs).where(*within, *others, _runs.serial >= (before or 0))
            rows += connection.execute(query.order_by(_runs.serial.desc()).limit(size + 1)).mappings()
            if len(rows) > size:
                before = rows[size - 1]["serial"]
            if len(rows) > size or before is None:
                break
        if not by_reward:
            return Found(read_runs(connection, rows[:size], store.database.name, whole=False), before)
    ids = _by_reward(store, search, found)
    page = store.by_id(ids[start : start + size], calls=False)
    return Found(list(page.values()), before, start + size if start + size < len(ids) else None)


def _by_reward(store: Store, search: Search, runs: list[Run]) -> list[str]:
    """Which rating holds is decided as for training, and so not by the database."""
    scales, side = cache(partial(scales_of, store)), {"good": 1, "bad": -1}.get(search.rated or "")
    low = -math.inf if search.least is None else search.least
    high = math.inf if search.most is None else search.most
    rewards = {}
    for run in (scales(one.team).apply(one) for one in runs):
        rating = latest_from(run, "person")
        if (
            run.reward is not None
            and low <= run.reward <= high
            and side in (None, rating.side() if rating else 0)
        ):
            # Two stars are worse than a thumb up.
            rewards[run.id] = (place_on_scale(rating) if rating else run.reward) or 0.0
    return sorted(rewards, key=lambda run: rewards[run] * {"lowest": 1, "highest": -1, None: 0}[search.sort])


def outlines(connection: Connection, conditions: Sequence[ColumnElement[bool]]) -> list[Run]:
    """Runs with their rewards and no text, newest first. Thousands of them are quick to read."""
    own = tables.rewards.c
    names = ("value", "source", "name", "agent", "created_at", "scale", "giver", "withdrawn")
    rewards = select(own.run, own.error, *(own[name] for name in names)).where(
        own.run == _runs.id, *conditions
    )
    rows = connection.execute(rewards.order_by(own.serial)).mappings()
    given = grouped((row["run"], from_row(Feedback, row)) for row in rows)
    about = select(*(_runs[name] for name in ("id", "team", "version", "status", "started_at", "latency")))
    rows, blank = (
        connection.execute(about.where(*conditions).order_by(_runs.serial.desc())).mappings(),
        Task(""),
    )
    return [from_row(Run, row, task=blank, feedback=tuple(standing(given[row["id"]]))) for row in rows]


def turns_around(store: Store, run: Run, *, size: int) -> tuple[list[Run], bool]:
    """A run among its thread's nearest turns, newest first, and whether the thread has more."""
    origins: tuple[Origin, ...] = ("live", "imported")
    serial = select(_runs.serial).filter_by(id=run.id).correlate(None).scalar_subquery()
    later = select(_runs.serial).where(_runs.thread == run.thread, _runs.serial > serial)
    later = later.where(_unindexed(_runs.team) == _text(run.team), _runs.origin.in_(origins))
    before = next(iter(store.database.scalars(later.order_by(_runs.serial).offset(size // 2).limit(1))), None)
    found = search_runs(
        store, Search(thread=run.thread, team=run.team, origins=origins), size=size, before=before
    )
    return found.runs, bool(before or found.older)


def team_names(store: Store) -> list[str]:
    """One step in the index for each team, where DISTINCT would read all of it."""
    names: list[str] = []
    first = select(func.min(_runs.team))
    with store.database.transaction() as connection:
        name = connection.scalar(first)
        while name is not None and len(names) < _MOST_TEAMS:
            names.append(name)
            name = connection.scalar(first.where(_runs.team > name))
    return names


def _conditions(
    connection: Connection, search: Search
) -> tuple[list[ColumnElement[bool]], list[ColumnElement[bool]]]:
    """Those that an index answers, and those that each run has to be read for."""

    def equal(*names: str) -> list[ColumnElement[bool]]:
        return [_runs[name] == _text(value) for name in names if (value := getattr(search, name))]

    # Given a choice, SQLite takes the index of the team, which narrows least.
    narrow = equal("thread", "task", "training", "source")
    others = equal("version", "status")
    if search.origins:
        others.append(_runs.origin.in_(search.origins))
    if search.tag:
        tags = tables.tags.c
        tagged = connection.scalars(select(tags.run).filter_by(tag=search.tag).limit(_RARE_TAG)).all()
        if len(tagged) < _RARE_TAG:
            narrow.append(_runs.id.in_(tagged))
        else:
            others.append(exists().where(tags.run == _runs.id, _unindexed(tags.tag) == _text(search.tag)))
    if search.rated:
        rewards = tables.rewards.c
        rated = exists().where(rewards.run == _runs.id, rewards.value.is_not(None))
        rated = rated.where(is_standing(tables.rewards)).correlate(tables.runs)
        if search.rated in ("person", "good", "bad"):
            rated = rated.where(rewards.source == "person")
        others.append(~rated if search.rated == "no" else rated)
    if search.text:

        def has(column: ColumnElement[Any]) -> ColumnElement[bool]:
            # SQLite's LIKE ignores case as it is.
            contains = column.contains if connection.dialect.name == "sqlite" else column.icontains
            return contains(search.text, autoescape=True)

        asked = select(tables.tasks.c.input).where(tables.tasks.c.id == _runs.task).scalar_subquery()
        others.append(or_(has(_runs.output), has(_runs.error), has(asked)))
    if narrow and search.team:
        return narrow, [_unindexed(_runs.team) == _text(search.team), *others]
    return narrow or equal("team"), others


def _text(value: str) -> ColumnElement[str]:
    return literal(value, tables.AnyText())


def _unindexed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return column.concat("")
