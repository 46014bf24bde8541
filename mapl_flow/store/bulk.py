"""Many runs and much feedback at once, for imports and exports. What is there already is not added again."""

import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, or_, select
from sqlalchemy.exc import StatementError

from mapl_flow.core.records import Contribution, Correction, Feedback, Preference, Run, digest
from mapl_flow.store import Store, tables
from mapl_flow.store.arrivals import attach_early_labels
from mapl_flow.store.database import RefusedValueError, insert_all, lock, rows_in
from mapl_flow.store.findings import is_repair, replace_findings
from mapl_flow.store.label_rows import LABEL_TABLES, Label, is_standing, runs_of
from mapl_flow.store.lists import ListWriter
from mapl_flow.store.run_rows import (
    by_app_ids,
    from_row,
    id_starts,
    read_runs,
    rows_with,
    task_id,
    to_row,
    write_runs,
)

# The fields that tell two labels of a kind apart.
_TELLING: dict[type, tuple[str, ...]] = {
    Feedback: ("value", "source", "name", "agent", "error", "comment", "giver", "withdrawn"),
    Correction: ("call", "text", "name", "source", "giver", "withdrawn"),
    Preference: ("loser", "source", "name", "comment", "giver", "withdrawn"),
}
_PAGE = 1000
# Under SQLite's limit on the depth of an expression.
_PREFIXES_PER_QUERY = 200
# Ids are hashes, so a batch writes all over each index. SQLite's usual cache holds 2 MB of them.
_CACHE_KIB = 64_000


class Given(NamedTuple):
    """Feedback on a run. `repeat` is how many just like it came earlier in the same file."""

    run: str
    record: Label
    repeat: int = 0


@dataclass(frozen=True)
class Entry:
    """What one row of a file holds. With runs, `given` is added only if one of them is new.

    `dated` says that the times of its feedback are real, and so can tell two of them apart.
    `formerly` has the ids that an earlier release gave its runs, if those were others.
    The runs of a chat that `may_grow` may be stored from another row, with fewer calls or more.
    """

    place: str
    runs: tuple[Run, ...] = ()
    given: tuple[Given, ...] = ()
    dated: bool = False
    formerly: tuple[str, ...] = ()
    may_grow: bool = False
    lacks_name: bool = False


@dataclass
class Added:
    runs: list[Run] = field(default_factory=list)
    given: list[Given] = field(default_factory=list)
    duplicates: int = 0
    # The place and the reason of each entry that was left out.
    refused: list[tuple[str, str]] = field(default_factory=list)
    # For each rating of a named chat that has changed: what adds the file's last word, unless that holds.
    returns: dict[Hashable, Entry | None] = field(default_factory=dict)


def add_entries(store: Store, entries: Sequence[Entry]) -> Iterator[Added]:
    """One transaction. If the database refuses a value, halves are tried until its entry is alone."""
    store.writer.flush()
    try:
        with store.database.transaction(write=True) as connection:
            added = _add(connection, entries)
    except (RefusedValueError, StatementError, OverflowError, UnicodeError, RecursionError):
        if len(entries) == 1:
            yield Added(refused=[(entries[0].place, "it has a value out of range, or another call's id")])
        else:
            yield from add_entries(store, entries[: len(entries) // 2])
            yield from add_entries(store, entries[len(entries) // 2 :])
    else:
        yield added


def _add(connection: Connection, entries: Sequence[Entry]) -> Added:
    lock(connection, "import")
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(f"PRAGMA cache_size = -{_CACHE_KIB}")
    runs = [run for entry in entries for run in entry.runs]
    labelled = {run for entry in entries for one in entry.given for run in runs_of(one.run, one.record)}
    query = select(tables.runs.c.id, tables.runs.c.task, tables.runs.c.status, tables.runs.c.thread)
    former = {run for entry in entries for run in entry.formerly}
    former |= {_branch_id(run) for entry in entries if entry.may_grow for run in entry.runs if run.calls[1:]}
    stored = list(rows_in(connection, query, tables.runs.c.id, labelled | former | {run.id for run in runs}))
    tasks = {row.id: row.task for row in stored}
    unfinished = {row.id for row in stored if row.status == "interrupted"}
    known = _Known(connection, list(tasks))
    calls: dict[str, set[str]] = {r.id: set() for r in runs if r.origin == "imported" and r.id in tasks}
    for row in rows_in(connection, select(tables.calls.c.run, tables.calls.c.id), tables.calls.c.run, calls):
        calls[row.run].add(row.id)

    added, threads = Added(), _Threads(connection, stored if any(e.lacks_name for e in entries) else [])
    for entry in entries:
        if entry.formerly and entry.formerly[0] in tasks:
            old = (replace(run, id=own) for run, own in zip(entry.runs, entry.formerly, strict=True))
            rated = (given for run in old if run.id in tasks for given in _given_within(run))
            added.given += [given for given in rated if known.admit(given, dated=False)]
            added.duplicates += len(entry.runs)
            continue
        if entry.may_grow:
            turns = [run if _fits(run, calls) else _as_branch(run) for run in entry.runs]
            entry = replace(entry, runs=tuple(threads.joined(turns) if entry.lacks_name else turns))
        # A trace may have been exported before it had ended, or across two files.
        if not all(_fits(run, calls) for run in entry.runs):
            added.refused.append(
                (entry.place, "another part of its trace is stored; import both as one file")
            )
            continue
        grown = {run.id for run in entry.runs if run.id in calls and _call_ids(run) > calls[run.id]}
        ended = {run.id for run in entry.runs if run.id in unfinished and run.status != "interrupted"}
        new = [run for run in entry.runs if run.id not in tasks or run.id in grown | ended]
        tasks |= {run.id: task_id(run.task) for run in new}
        calls |= {run.id: _call_ids(run) for run in new if entry.may_grow}
        unfinished -= {run.id for run in new}
        if reason := _misfit(entry.given, tasks):
            added.refused.append((entry.place, reason))
            continue
        offered = [given for run in entry.runs for given in _given_within(run)]
        offered += entry.given if new or not entry.runs else ()
        fresh = [given for given in offered if known.admit(given, dated=entry.dated)]
        for given in offered if entry.may_grow and not entry.lacks_name else ():
            if len(words := known.words[_rating_key(given)]) > 1:
                again = Entry(entry.place, given=(given._replace(repeat=sys.maxsize),))
                holds = words[-1] == likeness(given.run, given.record)
                added.returns[_rating_key(given)] = None if holds else again
        added.runs += new
        added.given += fresh
        added.duplicates += len(entry.runs) - len(new) if entry.runs else len(offered) - len(fresh)

    added.runs = list({run.id: run for run in added.runs}.values())
    bare = [replace(run, feedback=()) if run.feedback else run for run in added.runs]
    write_runs(connection, bare, ListWriter())
    added.given += _merge_findings(connection, [run for run in runs if run.id in tasks])
    for kind, (table, column) in LABEL_TABLES.items():
        rows = [to_row(table, g.record, **{column: g.run}) for g in added.given if type(g.record) is kind]
        insert_all(connection, table, rows)
    _merge_credits(connection, [run for run in runs if run.credits])
    attach_early_labels(connection, added.runs)
    return added


def _call_ids(run: Run) -> set[str]:
    return {call.id for call in run.calls}


def _fits(run: Run, stored: Mapping[str, set[str]]) -> bool:
    """Whether it is new, or a part of the stored run with its id, or the other way round."""
    own, theirs = _call_ids(run), stored.get(run.id, set())
    return own <= theirs or own > theirs


def _branch_id(run: Run) -> str:
    return digest([call.id for call in run.calls])


def _as_branch(run: Run) -> Run:
    """A turn that began as a stored one did, and went on differently."""
    own = _branch_id(run)
    ids = {call.id: digest([own, call.id]) for call in run.calls}
    calls = (replace(c, id=ids[c.id], parents=tuple(ids[one] for one in c.parents)) for c in run.calls)
    return replace(run, id=own, calls=tuple(calls))


class _Threads:
    """A chat with no name goes on in the thread of its last stored turn, unless another chat has."""

    def __init__(self, connection: Connection, stored: Sequence[Row[*tuple[Any, ...]]]) -> None:
        self._of: dict[str, str] = {row.id: row.thread or row.id for row in stored}
        own = tables.runs.c
        query = select(own.thread, own.id).order_by(own.serial)
        self._last = {r.thread: r.id for r in rows_in(connection, query, own.thread, set(self._of.values()))}

    def joined(self, turns: Sequence[Run]) -> Iterator[Run]:
        for before, run in zip([None, *turns], turns, strict=False):
            if run.id not in self._of:
                thread = self._of[before.id] if before else run.id
                thread = thread if before and self._last.get(thread, thread) == before.id else run.id
                self._of[run.id], self._last[thread] = thread, run.id
            yield replace(run, thread=run.thread and self._of[run.id])


def _misfit(given: Sequence[Given], tasks: dict[str, str]) -> str | None:
    for runs in (runs_of(one.run, one.record) for one in given):
        if not all(run in tasks for run in runs):
            return "it names a run that is not in the store"
        if len(set(runs)) < len(runs):
            return "it compares a run with itself"
        if tasks[runs[0]] != tasks[runs[-1]]:
            return "it compares runs of different tasks"
    return None


def _given_within(run: Run) -> Iterator[Given]:
    records: tuple[Label, ...] = (
        *run.feedback,
        *(one for one in run.corrections if not (run.blame and is_repair(one))),
    )
    for index, record in enumerate(records):
        yield Given(run.id, record, records[:index].count(record))


def likeness(run: str, record: Label) -> tuple[Hashable, ...]:
    """What two pieces of feedback share if they differ in their time alone."""
    made = [digest(record.tool_calls)] if isinstance(record, Correction) else []
    return (run, type(record).__name__, *(getattr(record, name) for name in _TELLING[type(record)]), *made)


def stored_labels(connection: Connection, runs: Collection[str]) -> Iterator[Given]:
    """With those that were replaced or taken back. A preference is its winner's."""
    for kind, (table, column) in LABEL_TABLES.items():
        for row in rows_in(connection, select(table).order_by(table.c.serial), table.c[column], runs):
            yield Given(row._asdict()[column], from_row(kind, row._asdict()))


def _rating_key(given: Given) -> Hashable:
    return given.run, given.record.source, given.record.name


class _Known:
    """Counts the feedback on some runs. A file that has a thumb twice adds it until there are two."""

    def __init__(self, connection: Connection, runs: Collection[str]) -> None:
        self._counts: Counter[Hashable] = Counter()
        # What has been said under each key, in order.
        self.words: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        for given in stored_labels(connection, runs):
            self._count(given, likeness(given.run, given.record))

    def _count(self, given: Given, alike: Hashable) -> None:
        self._counts.update([alike, (alike, given.record.created_at)])
        if not given.record.withdrawn:
            self.words[_rating_key(given)].append(alike)

    def admit(self, given: Given, *, dated: bool) -> bool:
        alike = likeness(given.run, given.record)
        exact = (alike, given.record.created_at)
        if given.repeat < self._counts[exact if dated else alike]:
            return False
        self._count(given, alike)
        return True


def _merge_credits(connection: Connection, runs: Sequence[Run]) -> None:
    """Of an agent's credits by the same rule, baseline and reward, the store keeps the newest."""
    table, names = tables.credits, ("agent", "rule", "baseline", "reward")
    rows = rows_in(connection, select(table), table.c.run, {run.id for run in runs})
    stored = {(row.run, *(getattr(row, name) for name in names)): row for row in rows}
    newer: dict[tuple[str, ...], Contribution] = {}
    for run in runs:
        for credit in run.credits:
            key = (run.id, *(getattr(credit, name) for name in names))
            old = newer.get(key) or stored.get(key)
            if old is None or old.created_at.timestamp() < credit.created_at.timestamp():
                newer[key] = credit
    for key in newer.keys() & stored.keys():
        connection.execute(table.delete().filter_by(serial=stored[key].serial))
    insert_all(connection, table, [to_row(table, credit, run=key[0]) for key, credit in newer.items()])


def _merge_findings(connection: Connection, runs: Sequence[Run]) -> list[Given]:
    """The store keeps a run's newest finding. Returns the corrections that come with those that are new."""
    own, found = tables.findings.c, [(run, run.blame) for run in runs if run.blame]
    rows = rows_in(connection, select(own.run, own.created_at), own.run, {run.id for run, _ in found})
    newest = {row.run: row.created_at.timestamp() for row in rows}
    newer = {}
    for run, finding in found:
        if run.id not in newest or newest[run.id] < finding.created_at.timestamp():
            newest[run.id], newer[run.id] = finding.created_at.timestamp(), (run, finding)
    if newer:
        replace_findings(connection, {run.id: finding for run, finding in newer.values()})
    return [Given(run.id, one) for run, _ in newer.values() for one in run.corrections if is_repair(one)]


def find_runs(store: Store, starts: Collection[str], *, calls: bool) -> dict[str, list[Run]]:
    """For each of some ids, or their first hex digits in lower case, the runs that it could name.

    An id may also be the app's own.
    """
    found: dict[str, list[Run]] = {start: [] for start in starts}
    listed, lengths, ids = sorted(found), set(map(len, found)), tables.runs.c.id
    store.writer.flush()
    with store.database.transaction() as connection:
        for first in range(0, len(listed), _PREFIXES_PER_QUERY):
            some = listed[first : first + _PREFIXES_PER_QUERY]
            spans = [id_starts(start) for start in some if len(start) < 32]
            rows = connection.execute(select(tables.runs).where(or_(ids.in_(some), *spans))).mappings().all()
            for run in read_runs(connection, rows, store.database.name, whole=calls):
                for start in {run.id[:length] for length in lengths}.intersection(some):
                    found[start].append(run)
            named = by_app_ids(connection, [start for start in some if not found[start]])
            others = rows_with(connection, tables.runs, "id", {run for own in named.values() for run in own})
            read = {run.id: run for run in read_runs(connection, others, store.database.name, whole=calls)}
            found |= {start: [read[run] for run in own] for start, own in named.items()}
    return found


def all_withdrawals(store: Store) -> Iterator[Given]:
    for kind, (table, column) in LABEL_TABLES.items():
        for row in store.database.rows(select(table).where(table.c.withdrawn).order_by(table.c.serial)):
            yield Given(row[column], from_row(kind, row))


def all_preferences(store: Store) -> Iterator[Preference]:
    """Oldest first, a page at a time."""
    table = tables.preferences
    page = query = select(table).where(is_standing(table)).order_by(table.c.serial).limit(_PAGE)
    while True:
        rows = store.database.rows(page)
        yield from (from_row(Preference, row) for row in rows)
        if len(rows) < _PAGE:
            return
        page = query.where(table.c.serial > rows[-1]["serial"])
