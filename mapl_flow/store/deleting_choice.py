"""Which runs a deletion takes, and which of the others still hold some of their text."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, literal, or_, select

from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import TIE, Run, digest, plain_id
from mapl_flow.core.versions import QUOTES
from mapl_flow.store import tables
from mapl_flow.store.database import rows_in
from mapl_flow.store.label_rows import is_given
from mapl_flow.store.run_rows import narrowed
from mapl_flow.store.spool import Spool

logger = logging.getLogger(__name__)

# The runs that brought their text into the store. The others were made from a task or a run that was there.
_LOGGED = ("live", "imported")
_runs = tables.runs.c
_BRIEF = select(_runs.id, _runs.serial, _runs.team, _runs.task, _runs.origin, _runs.thread, _runs.started_at)

Briefs = dict[str, Row[Any]]


@dataclass(frozen=True)
class Selector:
    """A run must match all that are given."""

    ids: tuple[str, ...]
    thread: str | None
    tag: str | None
    before: datetime | None
    team: str | None
    keep_feedback: bool


def choose_runs(connection: Connection, selector: Selector) -> tuple[Briefs, Briefs, list[str], set[str]]:
    """Oldest first: the runs that match, those that go with them, and those that match but have feedback.

    And the tasks whose rollouts and evaluations go.
    """
    query = narrowed(_BRIEF, team=selector.team, tag=selector.tag)
    if selector.thread is not None:
        # A conversation that began with no thread has its first run's id for one.
        thread = literal(selector.thread, tables.AnyText())
        query = query.where((_runs.thread == thread) | (_runs.id == thread))
    if selector.before is not None:
        query = query.where(_runs.started_at < selector.before)
    rows = rows_in(connection, query, _runs.id, selector.ids) if selector.ids else connection.execute(query)
    found = {row.id: row for row in sorted(rows, key=lambda row: row.serial)}
    spared = _with_feedback(connection) if selector.keep_feedback else set()
    matched = {run: row for run, row in found.items() if run not in spared}
    derived: Briefs = {}
    made = _made_from_tasks(connection, matched)
    tags = [QUOTES + source for source in example_sources(matched, selector)]
    trials = rows_in(connection, _BRIEF.where(tables.tags.c.run == _runs.id), tables.tags.c.tag, tags)
    new = matched | {row.id: row for rows in (*made.values(), trials) for row in rows if row.id not in spared}
    while new:
        derived |= {run: row for run, row in new.items() if run not in matched}
        replays = rows_in(connection, _BRIEF, _runs.source, new)
        new = {row.id: row for row in replays if row.id not in matched and row.id not in derived}
    return (
        matched,
        derived,
        [run for run in found if run in spared],
        set() if selector.keep_feedback else set(made),
    )


def example_sources(matched: Briefs, selector: Selector) -> set[str]:
    """The ids by which examples name these runs. A task from a file does not go with its rollouts' age."""
    own = (row for row in matched.values() if row.origin in _LOGGED or selector.ids)
    return {key for row in own if row.origin != "counterfactual" for key in (row.id, row.task)}


def _made_from_tasks(connection: Connection, matched: Briefs) -> dict[str, list[Row[Any]]]:
    """Rollouts and evaluations of a task that came from the logs, if no logged run of it will be left.

    A task that a rollout or an evaluation had first came from a file.
    """
    tasks = {row.task for row in matched.values() if row.origin in _LOGGED}
    rows = rows_in(connection, _BRIEF.order_by(_runs.serial), _runs.task, tasks)
    return {
        task: [row for row in own if row.origin in ("rollout", "eval")]
        for task, own in grouped((row.task, row) for row in rows).items()
        if own[0].origin in _LOGGED and all(row.id in matched for row in own if row.origin in _LOGGED)
    }


def _with_feedback(connection: Connection) -> set[str]:
    """With the runs that they are replays of, whose deletion would take them along."""
    rewards, preferences = tables.rewards.c, tables.preferences.c
    queries = [
        select(_runs.id).where(rewards.run == _runs.id, rewards.value.is_not(None), _is_feedback(rewards)),
        select(_runs.id).where(preferences.winner == _runs.id, _is_feedback(preferences)),
        select(_runs.id).where(preferences.loser == _runs.id, _is_feedback(preferences)),
        select(tables.corrections.c.run).filter_by(source="person"),
        select(tables.tags.c.run).where(tables.tags.c.tag.startswith(TIE)),
    ]
    found: set[str] = set()
    new = {run for query in queries for run in connection.scalars(query)}
    while new:
        found |= new
        sources = rows_in(connection, select(_runs.source).where(_runs.source.is_not(None)), _runs.id, new)
        new = {row.source for row in sources} - found
    return found


def _is_feedback(own: Any) -> ColumnElement[bool]:
    """A training gives every run its reward's score, so that would keep them all."""
    return or_(is_given(own), (own.source == "judge") & _runs.origin.in_(_LOGGED))


def same_task(connection: Connection, gone: Briefs) -> list[str]:
    """The runs that stay and keep the task of one that goes. A replay's task was its source's."""
    tasks = {row.task for row in gone.values() if row.origin != "counterfactual"}
    rows = rows_in(connection, _BRIEF.where(_runs.source.is_(None)), _runs.task, tasks)
    return [row.id for row in sorted(rows, key=lambda row: row.serial) if row.id not in gone]


def later_turns(connection: Connection, gone: Briefs) -> list[str]:
    """The logged runs that stay and follow one that goes: in its thread, or with it as their history."""
    logged = {run: row for run, row in gone.items() if row.origin in _LOGGED}
    began: dict[tuple[str, str], datetime] = {}
    for row in logged.values():
        key = row.team, row.thread or row.id
        began[key] = min(row.started_at, began.get(key, row.started_at))
    query = _BRIEF.where(_runs.origin.in_(_LOGGED))
    found = {
        row.id: row
        for row in rows_in(connection, query, _runs.thread, {thread for _, thread in began})
        if (start := began.get((row.team, row.thread))) and row.started_at >= start
    }
    found |= _by_history(connection, {run for run, row in logged.items() if not row.thread})
    return [row.id for row in sorted(found.values(), key=lambda row: row.serial) if row.id not in gone]


def _by_history(connection: Connection, runs: set[str]) -> Briefs:
    """A client with no thread sends the earlier turns again, as the start of each task's messages."""
    tasks = tables.tasks.c
    turns = select(tasks.messages, tasks.input, _runs.output).where(tasks.id == _runs.task)
    with_history = select(tasks.messages, tasks.id).where(tasks.messages.is_not(None))
    by_history = grouped(connection.execute(with_history) if runs else ())
    found: Briefs = {}
    while runs and by_history:
        heads = {
            _extended(row.messages, {"user": row.input, "assistant": row.output})
            for row in rows_in(connection, turns, _runs.id, runs)
        }
        following = [task for head in heads for task in by_history.pop(head, ())]
        rows = rows_in(connection, _BRIEF.where(_runs.origin.in_(_LOGGED)), _runs.task, following)
        new = {row.id: row for row in rows}
        found, runs = found | new, set(new)
    return found


def _extended(head: str | None, said: Mapping[str, str]) -> str:
    """The id that `ListWriter` gives a list with these messages added."""
    for role, content in said.items():
        head = digest((head, digest({"role": role, "content": content}, sort_keys=False)))
    return str(head)


class SpooledRuns:
    """Runs that the database did not take, and those in progress."""

    def __init__(self, spool: Spool) -> None:
        self._runs: dict[str, Run] = {}
        self._labelled: set[str] = set()
        self.in_progress: set[str] = set()
        for path, entry in spool.entries():
            if entry is None:
                logger.warning("%s cannot be read, and may hold a run's text. Remove it yourself.", path)
            elif isinstance(entry.record, Run):
                self._runs[entry.run] = entry.record
                if path.parent != spool.folder:
                    self.in_progress.add(entry.run)
            elif entry.record.source != "model":
                self._labelled.update(entry.runs)

    def named(self, start: str) -> str | None:
        start = plain_id(start).lower()
        found = [
            r.id for r in self._runs.values() if start and (r.id.startswith(start) or start in r.app_run_ids)
        ]
        return found[0] if len(found) == 1 else None

    def matching(self, selector: Selector) -> list[str]:
        return [
            run.id
            for run in self._runs.values()
            if (not selector.ids or run.id in selector.ids)
            and selector.thread in (None, run.thread, run.id)
            and selector.team in (None, run.team)
            and selector.tag in (None, *run.tags)
            and (selector.before is None or run.started_at < selector.before)
        ]

    def app_ids(self, runs: Collection[str]) -> list[str]:
        return [own for run in runs if run in self._runs for own in self._runs[run].app_run_ids]

    def has_feedback(self, run: str) -> bool:
        return run in self._labelled or any(one.value is not None for one in self._runs[run].feedback)

    def replays_of(self, runs: Collection[str]) -> list[str]:
        found: dict[str, None] = {}
        # Oldest first, so a replay comes after the one that it was made from.
        for run in self._runs.values():
            if run.id not in runs and (run.source in runs or run.source in found):
                found[run.id] = None
        return list(found)
