"""A page of the runs that pass some filters, at a cost that does not grow with the store."""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, RowMapping, exists, func, literal, or_, select

from mapl_flow.core.records import Origin, Run, Status
from mapl_flow.store import Store, tables
from mapl_flow.store.findings import trial_rows
from mapl_flow.store.label_rows import is_standing
from mapl_flow.store.run_rows import read_runs

Rated = Literal["person", "yes", "no"]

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


@dataclass(frozen=True)
class Found:
    """Newest first, without their calls. `older` is the next page's `before`, if there may be one."""

    runs: list[Run]
    older: int | None


def search_runs(store: Store, search: Search, *, size: int, before: int | None = None) -> Found:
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
        for stretch in (_FIRST_STRETCH, MOST_SCANNED - _FIRST_STRETCH):
            within = [*indexed] if before is None else [*indexed, _runs.serial < before]
            serials = select(_runs.serial).where(*within).order_by(_runs.serial.desc())
            before = connection.scalar(serials.offset(stretch - 1).limit(1))
            query = select(tables.runs).where(*within, *others, _runs.serial >= (before or 0))
            rows += connection.execute(query.order_by(_runs.serial.desc()).limit(size + 1)).mappings()
            if len(rows) > size:
                before = rows[size - 1]["serial"]
            if len(rows) > size or before is None:
                break
        return Found(read_runs(connection, rows[:size], store.database.name, whole=False), before)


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
        rated = rated.where(is_standing(tables.rewards))
        if search.rated == "person":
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
