"""What one file of the spool holds, and how it is added to a store that may have it already.

    {"mapl_flow_spool": 2, "kind": "run", "run": "<id>", "record": {...}}

The record has the fields of its dataclass, with times in ISO form. It is ASCII, and may hold NaN.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection, select

from mapl_flow.core.records import Call, Contribution, Correction, Feedback, Finding, Preference, Run, Task
from mapl_flow.store import tables
from mapl_flow.store.database import lock
from mapl_flow.store.joining import join_run
from mapl_flow.store.label_rows import LABEL_TABLES, Label, label_insert, runs_of
from mapl_flow.store.lists import ListWriter
from mapl_flow.store.run_rows import from_row, rows_with, write_runs

FORMAT = 2
_MARK = "mapl_flow_spool"

# A part is joined to the run with its id.
Kind = Literal["run", "part", "reward", "correction", "preference"]

_KINDS: dict[Kind, type] = {
    "run": Run,
    "part": Run,
    "reward": Feedback,
    "correction": Correction,
    "preference": Preference,
}
_WITHIN: dict[str, type] = {
    "calls": Call,
    "feedback": Feedback,
    "credits": Contribution,
    "corrections": Correction,
}
_RECORDS = (Run, Task, Preference, Finding, *_WITHIN.values())


class NewerFormatError(Exception):
    pass


@dataclass(frozen=True)
class Spooled:
    """`run` is the id of the run that the record is, or is about. For a preference it is the winner's."""

    kind: Kind
    run: str
    record: Run | Label

    @staticmethod
    def of(run: str, label: Label) -> "Spooled":
        return Spooled(next(kind for kind, own in _KINDS.items() if own is type(label)), run, label)

    @property
    def runs(self) -> tuple[str, ...]:
        return runs_of(self.run, self.record)

    def encoded(self) -> bytes:
        entry = {_MARK: FORMAT, "kind": self.kind, "run": self.run, "record": self.record}
        return json.dumps(entry, separators=(",", ":"), default=_plain).encode() + b"\n"

    @staticmethod
    def decoded(data: bytes) -> "Spooled":
        """Raises ValueError if it is damaged."""
        try:
            entry = json.loads(data)
            if entry[_MARK] > FORMAT:
                raise NewerFormatError
            return Spooled(entry["kind"], entry["run"], _record(_KINDS[entry["kind"]], entry["record"]))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError("It is damaged.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, _RECORDS):
        left_out = "id" if isinstance(value, Task) else "_store"
        return {key: item for key, item in vars(value).items() if key != left_out}
    # As in the store's own JSON. For a time, this is its ISO form.
    return str(value)


def _record(kind: type, fields: Mapping[str, Any]) -> Any:
    return kind(**{key: _field(key, value) for key, value in fields.items()})


def _field(key: str, value: Any) -> Any:
    if key == "task":
        return _record(Task, value)
    if key == "blame":
        return value and _record(Finding, value)
    if key in _WITHIN:
        return tuple(_record(_WITHIN[key], item) for item in value)
    if key in ("started_at", "created_at"):
        return datetime.fromisoformat(value)
    return tuple(value) if isinstance(value, list) else value


def add_spooled(connection: Connection, entries: Sequence[Spooled]) -> None:
    """Adding an entry again changes nothing, as a process can die between a commit and the file's removal."""
    lock(connection, "joining")
    new: dict[str, Run] = {}

    def write_new() -> None:
        write_runs(connection, list(new.values()), ListWriter())
        new.clear()

    ids = tables.runs.c.id
    known = set(connection.scalars(select(ids).where(ids.in_({entry.run for entry in entries}))))
    for entry in entries:
        record = entry.record
        if isinstance(record, Run) and record.id not in known:
            known.add(record.id)
            new[record.id] = record
            continue
        if new:
            write_new()
        if isinstance(record, Run):
            _update(connection, replace(record, feedback=()), is_part=entry.kind == "part")
        for label in record.feedback if isinstance(record, Run) else [record]:
            rows = rows_with(connection, *LABEL_TABLES[type(label)], [entry.run])
            if label not in (from_row(type(label), row) for row in rows):
                connection.execute(label_insert(entry.run, label))
    write_new()


def _update(connection: Connection, run: Run, *, is_part: bool) -> None:
    """Unless the stored run has come further, as one has that another process resumed meanwhile."""
    stored = set(connection.scalars(select(tables.calls.c.id).filter_by(run=run.id)))
    own = {call.id for call in run.calls}
    if stored.isdisjoint(own) and (is_part or (stored and own)):
        join_run(connection, run, ListWriter())
    elif not is_part and run.status != "abandoned" and stored <= own:
        latency = connection.scalar(select(tables.runs.c.latency).filter_by(id=run.id)) or 0
        if run.latency >= latency:
            write_runs(connection, [run], ListWriter())
