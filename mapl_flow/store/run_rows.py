"""Runs, with their tasks, calls and rewards, to and from rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import chain
from typing import Any
from uuid import UUID

from sqlalchemy import ColumnElement, Connection, Executable, RowMapping, Select, Table, bindparam, select

from mapl_flow.core.errors import InputError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.holding import standing
from mapl_flow.core.messages import plain_ending, without_blocks
from mapl_flow.core.prefixes import LONG, Prefixes
from mapl_flow.core.records import (
    TIE,
    Call,
    Contribution,
    Correction,
    Feedback,
    Finding,
    Run,
    Task,
    json_to_hash,
    plain_id,
)
from mapl_flow.store import tables
from mapl_flow.store.database import Database, insert_all, insert_new, rows_in
from mapl_flow.store.lists import ListReader, ListWriter, heads_within

_TOKENS_PER_ITEM = 128
_BRIEF = ("id", "agent", "address", "kind", "status", "answered_by", "settings", "model", "version")
_ANSWER = ("output", "tool_calls", "finish_reason")
_task_texts: Prefixes[str] = Prefixes()


class UnknownRunError(InputError):
    """No run has an id that starts so."""


def to_row(table: Table, record: Any, **changes: Any) -> dict[str, Any]:
    columns = _column_names(table)
    return {key: value for key, value in vars(record).items() if key in columns} | changes


def from_row(kind: Any, row: Mapping[Any, Any], **changes: Any) -> Any:
    values = {name: row[name] for name in _field_names(kind).intersection(row)}
    if "tool_calls" in values:
        values["tool_calls"] = tuple(values["tool_calls"])
    return kind(**values | changes)


@cache
def _column_names(table: Table) -> frozenset[str]:
    return frozenset(table.c.keys())


@cache
def _field_names(kind: Any) -> frozenset[str]:
    return frozenset(field.name for field in fields(kind))


def write_runs(
    connection: Connection, given: Sequence[Run], lists: ListWriter, *, are_new: bool = False
) -> None:
    """A run that is already there, as one that was interrupted is, is replaced and keeps its feedback.

    If they `are_new`, the database refuses one that another process has stored meanwhile.
    """
    runs = {run.id: run for run in given}.values()
    tasks = {task_id(run.task): task_row(run.task, lists) for run in runs}
    rows = {
        run.id: to_row(tables.runs, run, task=run.task.id, start=lists.add_within(run.start)) for run in runs
    }
    calls = [call_row(run, call, lists) for run in runs for call in run.calls]
    lists.write(connection)
    insert_new(connection, tables.tasks, tasks)
    ids = tables.runs.c.id
    for old in () if are_new else connection.scalars(select(ids).where(ids.in_(rows))).all():
        connection.execute(tables.runs.update().filter_by(id=old), rows.pop(old))
        connection.execute(tables.calls.delete().filter_by(run=old))
        connection.execute(tables.app_run_ids.delete().filter_by(run=old))
        # A person's tie is feedback, too.
        own = tables.tags.c.tag
        replaced = ~own.startswith(TIE) | own.in_(next(run.tags for run in runs if run.id == old))
        connection.execute(tables.tags.delete().filter_by(run=old).where(replaced))
    insert_all(connection, tables.runs, list(rows.values()))
    insert_all(connection, tables.calls, calls)
    insert_all(connection, tables.tags, [{"run": run.id, "tag": tag} for run in runs for tag in run.tags])
    add_app_run_ids(connection, runs)
    rewards = [to_row(tables.rewards, one, run=run.id) for run in runs for one in run.feedback]
    insert_all(connection, tables.rewards, rewards)


def add_app_run_ids(connection: Connection, runs: Collection[Run]) -> None:
    rows = [{"run": run.id, "id": own} for run in runs for own in run.app_run_ids]
    insert_all(connection, tables.app_run_ids, rows)


def task_id(task: Task) -> str:
    """`task.id`, without making the JSON of a conversation's earlier turns anew."""
    if len(task.messages) >= LONG and "id" not in vars(task):
        texts, _ = _task_texts.fold(task.messages, lambda _, message: json_to_hash(message))
        vars(task)["id"] = task.id_from(f"[{','.join(texts)}]")
    return task.id


def task_row(task: Task, lists: ListWriter) -> dict[str, Any]:
    return to_row(tables.tasks, task, id=task.id, messages=lists.add(task.messages))


def call_row(run: Run, call: Call, lists: ListWriter) -> dict[str, Any]:
    ids = call.prompt_ids or ()
    return to_row(
        tables.calls,
        call,
        run=run.id,
        messages=lists.add(call.messages),
        tools=lists.add(call.tools),
        raw=lists.add_within(call.raw),
        prompt_ids=lists.add(ids[i : i + _TOKENS_PER_ITEM] for i in range(0, len(ids), _TOKENS_PER_ITEM)),
    )


def read_runs(connection: Connection, rows: Sequence[RowMapping], store: str, *, whole: bool) -> list[Run]:
    """Runs, for a page of rows of the `runs` table. Only a whole run has its calls and its start."""
    ids = [row["id"] for row in rows]
    labels = labels_by_run(connection, ids)
    tags, credits = (_by_run(connection, t, ids) for t in (tables.tags, tables.credits))
    findings, app_ids = (_by_run(connection, t, ids) for t in (tables.findings, tables.app_run_ids))
    calls = _by_run(connection, tables.calls, ids if whole else [])
    starts = {row["id"]: row["start"] if whole else None for row in rows}
    task_rows = rows_with(connection, tables.tasks, "id", {row["task"] for row in rows})
    heads = [call[key] for call in chain(*calls.values()) for key in ("messages", "tools", "prompt_ids")]
    heads += heads_within([*starts.values(), *(call["raw"] for call in chain(*calls.values()))])
    lists = ListReader(connection, [*heads, *(row["messages"] for row in task_rows)])
    tasks = {row["id"]: from_row(Task, row, messages=lists.get(row["messages"])) for row in task_rows}
    return [
        from_row(
            Run,
            row,
            task=tasks[row["task"]],
            calls=tuple(_call(call, lists) for call in calls[row["id"]]),
            tags=tuple(tag["tag"] for tag in tags[row["id"]]),
            drift=tuple(row["drift"] or ()),
            credits=tuple(from_row(Contribution, credit) for credit in credits[row["id"]]),
            blame=next((from_row(Finding, one) for one in findings[row["id"]]), None),
            app_run_ids=tuple(one["id"] for one in app_ids[row["id"]]),
            _start=lists.get_within(starts[row["id"]]),
            _store=store,
            **labels[row["id"]],
        )
        for row in rows
    ]


def labels_by_run(connection: Connection, ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The `feedback` and `corrections` of a page of runs."""
    rewards, corrections = (_by_run(connection, t, ids) for t in (tables.rewards, tables.corrections))
    return {
        run: {
            "feedback": tuple(standing([from_row(Feedback, one) for one in rewards[run]])),
            "corrections": tuple(standing([from_row(Correction, one) for one in corrections[run]])),
        }
        for run in ids
    }


def _call(row: RowMapping, lists: ListReader) -> Any:
    return from_row(
        Call,
        row,
        parents=tuple(row["parents"]),
        # Earlier releases stored these in each provider's own form.
        messages=without_blocks(lists.get(row["messages"])),
        finish_reason=plain_ending(row["finish_reason"]),
        tools=lists.get(row["tools"]),
        _raw=lists.get_within(row["raw"]),
        prompt_ids=tuple(chain(*lists.get(row["prompt_ids"]))) or None,
    )


def with_brief_calls(database: Database, runs: Sequence[Run]) -> list[Run]:
    """The runs with calls that lack their prompts and tokens, which are most of what there is to read.

    A call's `logprobs` is empty if it has some, and otherwise None.
    """
    own, names = tables.calls.c, (*_BRIEF, *_ANSWER)
    query = select(own.run, own.logprobs.is_not(None), *(own[name] for name in names)).order_by(own.serial)
    with database.transaction() as connection:
        calls = grouped(
            (run, Call(**dict(zip(names, values, strict=True)), logprobs=() if scored else None))
            for run, scored, *values in rows_in(connection, query, own.run, {run.id for run in runs})
        )
    return [replace(run, calls=tuple(calls[run.id])) for run in runs]


def _by_run(connection: Connection, table: Table, ids: Sequence[str]) -> dict[str, list[RowMapping]]:
    return grouped((row["run"], row) for row in rows_with(connection, table, "run", ids))


def rows_with(
    connection: Connection, table: Table, column: str, values: Collection[str]
) -> Sequence[RowMapping]:
    if not values:
        return []
    return connection.execute(_query(table, column), {"values": list(values)}).mappings().all()


@cache
def _query(table: Table, column: str) -> Executable:
    """Building a statement takes longer than running it."""
    query = select(table).where(table.c[column].in_(bindparam("values", expanding=True)))
    return query.order_by(table.c.serial) if column == "run" else query


def narrowed(
    query: Select[*tuple[Any, ...]], *, tag: str | None = None, **columns: str | None
) -> Select[*tuple[Any, ...]]:
    """A query of runs, for those with a tag and with these values. None asks for nothing."""
    query = query.filter_by(**{name: value for name, value in columns.items() if value is not None})
    tagged = select(tables.tags.c.run).filter_by(tag=tag)
    return query if tag is None else query.where(tables.runs.c.id.in_(tagged))


def read_run(database: Database, run_id: str | UUID, *, whole: bool) -> Run:
    with database.transaction() as connection:
        row = find_run(connection, run_id, database.name)
        return read_runs(connection, [row], database.name, whole=whole)[0]


def id_starts(start: str) -> ColumnElement[bool]:
    """As a range, which the index answers."""
    return tables.runs.c.id.between(start.ljust(32, "0"), start.ljust(32, "f"))


def by_app_ids(connection: Connection, given: Collection[str]) -> dict[str, list[str]]:
    """The ids of the runs that each names. An attempt that failed gives way to one that did not."""
    own, runs = tables.app_run_ids.c, tables.runs.c
    query = select(own.id, own.run, runs.status).where(runs.id == own.run).order_by(runs.serial)
    rows = list(rows_in(connection, query, own.id, given))
    retried = {row.id for row in rows if row.status != "failed"}
    return grouped((row.id, row.run) for row in rows if row.status != "failed" or row.id not in retried)


def only_run(runs: Sequence[str], app_id: str) -> str:
    if len(runs) > 1:
        some = ", ".join(run[:8] for run in runs[:5])
        raise InputError(f"The app gave {len(runs)} runs the run_id {app_id}. Name one by its own id: {some}")
    return runs[0]


def find_run(connection: Connection, run_id: str | UUID, store: str) -> RowMapping:
    """The row of the one run whose id starts so, or to which the app gave this id."""
    run_id = plain_id(run_id) if isinstance(run_id, UUID) else run_id
    if not isinstance(run_id, str):
        raise InputError(f"Give a run's id, such as run.id, and not a {type(run_id).__name__}.")
    start = plain_id(run_id).lower()
    rows: Sequence[RowMapping] = []
    if start.isascii() and start.isalnum():
        rows = connection.execute(select(tables.runs).where(id_starts(start)).limit(2)).mappings().all()
    if not rows and start.isascii() and start.isalnum() and (own := by_app_ids(connection, [start])[start]):
        rows = rows_with(connection, tables.runs, "id", [only_run(own, run_id)])
    if not rows:
        raise UnknownRunError(f'There is no run "{run_id}" in {store}. List them with: mapl-flow runs list')
    if len(rows) > 1:
        raise InputError(f'Several runs start with "{run_id}". Give more of the id.')
    return rows[0]
