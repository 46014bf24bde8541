"""What one file of the spool holds.

    {"mapl_flow_spool": 3, "kind": "run", "run": "<id>", "record": {...}, "is_checked": true}

The record has the fields of its dataclass, with times in ISO form. It is ASCII, and may hold NaN.
Of several lines, the last whole one counts: a run's end is appended to the note of its start.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from mapl_flow.core.prefixes import LONG, Prefixes
from mapl_flow.core.records import Call, Contribution, Correction, Feedback, Finding, Preference, Run, Task
from mapl_flow.store.label_rows import Label, runs_of

FORMAT = 3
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
_AROUND_HISTORIES = ("", "record", "task", "calls", "_start", "input", "checkpoints", "values")
_RECORDS = (Run, Task, Preference, Finding, *_WITHIN.values())


class NewerFormatError(Exception):
    pass


@dataclass(frozen=True)
class Spooled:
    """`run` is the id of the run that the record is, or is about. For a preference it is the winner's."""

    kind: Kind
    run: str
    record: Run | Label
    # False for feedback that has not met its run, which `run` may name by the app's id.
    is_checked: bool = True

    @staticmethod
    def of(run: str, label: Label) -> "Spooled":
        return Spooled(next(kind for kind, own in _KINDS.items() if own is type(label)), run, label)

    @property
    def runs(self) -> tuple[str, ...]:
        return runs_of(self.run, self.record)

    def encoded(self) -> bytes:
        entry = {_MARK: FORMAT, **vars(self)}
        is_long = isinstance(run := self.record, Run) and any(
            len(messages) >= LONG for messages in (run.task.messages, *(call.messages for call in run.calls))
        )
        return b"".join([*(_pieces(entry, []) if is_long else [_json(entry)]), b"\n"])

    @staticmethod
    def decoded(data: bytes) -> "Spooled":
        """Raises ValueError if it is damaged."""
        try:
            entry = json.loads(data.rsplit(b"\n", 2)[-2:][0])
            if entry[_MARK] > FORMAT:
                raise NewerFormatError
            record = _record(_KINDS[entry["kind"]], entry["record"])
            return Spooled(entry["kind"], entry["run"], record, entry.get("is_checked", True))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError("It is damaged.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, _RECORDS):
        fields = vars(value).copy()
        fields.pop("id" if isinstance(value, Task) else "_store", None)
        return fields
    # As in the store's own JSON. For a time, this is its ISO form.
    return str(value)


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False)
_written: Prefixes[bytes] = Prefixes()


def _json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def _pieces(value: Any, found: list[bytes], name: str = "") -> list[bytes]:
    """Adds the pieces of its JSON to `found`. Those of a conversation's earlier turns are not made anew."""
    if isinstance(value, _RECORDS):
        value = _plain(value)
    if name in _AROUND_HISTORIES and isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            found.append(b"%b%b:" % (b"," if index else b"{", _json(str(key))))
            _pieces(item, found, key)
        found.append(b"}")
    elif name in _AROUND_HISTORIES and isinstance(value, list | tuple) and value:
        for index, item in enumerate(value):
            found.append(b"," if index else b"[")
            _pieces(item, found)
        found.append(b"]")
    elif name == "messages" and isinstance(value, list | tuple) and len(value) >= LONG:
        items, _ = _written.fold(value, lambda before, item: (b"," if before else b"[") + _json(item))
        found += [*items, b"]"]
    else:
        found.append(_json(value))
    return found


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
