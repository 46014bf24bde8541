"""A span, in one form whatever container it came in."""

import base64
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from mapl_flow.data.importers.traces.attributes import MALFORMED, first, label
from mapl_flow.data.readers.json_values import as_text
from mapl_flow.data.readers.skipped import Skipped

MALFORMED_SPAN = "malformed span"
# The attribute that holds scores, each as its tool wrote it.
SCORES = "mapl_flow.scores"
# In Langfuse the trace itself is a span, above the observations that have no parent.
TRACE_SPAN = "trace"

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
        fields = vars(self) | {"events": list(map(vars, self.events))}
        # Parquet has times and decimals of its own.
        return json.dumps(fields, default=str, separators=(",", ":"))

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


def trace_id(value: Any) -> str | None:
    return _id(value, 32)


def span_id(value: Any) -> str | None:
    return _id(value, 16)


def _id(value: Any, digits: int) -> str | None:
    """Lower-case hex, so that one span has one id in every container. Zero is no id."""
    text = str(value) if isinstance(value, UUID) else label(value) or ""
    if _BASE64.fullmatch(text):
        text = base64.b64decode(text, altchars=b"-_").hex()
    if found := _HEX.fullmatch(text):
        return found[1].lower().zfill(digits) if found[1].strip("0") else None
    return text or None


def nanoseconds(value: Any) -> int:
    """From a number, or from ISO 8601, which is in UTC unless it says otherwise.

    A number names no unit. Only one unit puts it within this century or the next.
    """
    for unit in (10**3, 10**6, 10**9) if isinstance(value, int | float) else ():
        if 1.5e18 <= value * unit < 7e18 and (unit < 10**9 or isinstance(value, float)):
            return int(value * unit)
    if isinstance(value, datetime) or (isinstance(value, str) and not value.isdecimal()):
        given = datetime.fromisoformat(str(value))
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
