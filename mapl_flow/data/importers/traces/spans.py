"""A span, in one form whatever container it came in."""

import base64
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from mapl_flow.data.importers.traces.attributes import MALFORMED, first, label
from mapl_flow.data.readers.json_values import as_text
from mapl_flow.data.readers.skipped import Skipped

MALFORMED_SPAN = "malformed span"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_HEX = re.compile(r"(?:0x)?([0-9a-fA-F]+)")
_BASE64 = re.compile(r"[\w+/-]{11}=|[\w+/-]{22}==", re.ASCII)


@dataclass(frozen=True)
class Event:
    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Span:
    """Times are nanoseconds since 1970. `place` is the row that it was read from."""

    place: str
    trace: str
    id: str
    parent: str | None = None
    name: str = ""
    start: int = 0
    end: int = 0
    attributes: Mapping[str, Any] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    service: str | None = None
    error: str | None = None
    # Only its ids could be read. It still joins its children to its parent.
    malformed: bool = False

    def to_json(self) -> str:
        return json.dumps(vars(self), default=vars, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Span":
        fields = json.loads(text)
        return cls(**fields | {"events": tuple(Event(**event) for event in fields["events"])})


def read_span(
    place: str,
    raw: Any,
    ids: Callable[[Any], tuple[Any, Any, Any]],
    content: Callable[[Any], dict[str, Any]],
) -> Span | Skipped:
    """`ids` finds the trace, the span and its parent in `raw`, and `content` the other fields."""
    try:
        trace, own, parent = map(_id, ids(raw), (32, 16, 16))
    except MALFORMED:
        return Skipped(place, MALFORMED_SPAN)
    if not trace or not own:
        return Skipped(place, MALFORMED_SPAN)
    try:
        fields = content(raw)
        fields["end"] = max(fields["start"], fields["end"])
        return Span(place, trace, own, parent, **fields)
    except MALFORMED:
        return Span(place, trace, own, parent, malformed=True)


def span_id(value: Any) -> str | None:
    return _id(value, 16)


def _id(value: Any, digits: int) -> str | None:
    """Lower-case hex, so that one span has one id in every container. Zero is no id."""
    text = label(value) or ""
    if _BASE64.fullmatch(text):
        text = base64.b64decode(text, altchars=b"-_").hex()
    if found := _HEX.fullmatch(text):
        return found[1].lower().zfill(digits) if found[1].strip("0") else None
    return text or None


def nanoseconds(value: Any) -> int:
    """From nanoseconds, or from ISO 8601, which is in UTC unless it says otherwise."""
    if isinstance(value, str) and not value.isdecimal():
        given = datetime.fromisoformat(value)
        value = (given.replace(tzinfo=given.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
    if not 0 <= int(value) < 2**63:
        raise ValueError("A time is out of range.")
    return int(value)


def moment(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time // 1000)


def error_of(code: Any, message: Any, attributes: Mapping[str, Any], events: Sequence[Event]) -> str | None:
    """An exception alone is no failure: the code within the span may have handled it."""
    code = str(code).upper().rpartition(".")[2].removeprefix("STATUS_CODE_")
    if code in ("1", "OK") or (code not in ("2", "ERROR") and not attributes.get("error.type")):
        return None
    raised = next((event.attributes for event in reversed(events) if event.name == "exception"), {})
    details = [
        first(raised, "exception.type") or attributes.get("error.type"),
        raised.get("exception.message"),
    ]
    return (
        as_text(message or "")
        or ": ".join(map(as_text, filter(None, details)))
        or "The span gives no reason."
    )
