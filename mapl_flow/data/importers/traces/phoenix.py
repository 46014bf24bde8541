"""Phoenix's table of spans, which has a column for each attribute."""

from collections.abc import Iterator
from typing import Any

from mapl_flow.data.importers.traces import span_lists
from mapl_flow.data.importers.traces.attributes import decoded, literal, unflattened
from mapl_flow.data.importers.traces.spans import Span, read_span
from mapl_flow.data.readers.json_values import is_missing
from mapl_flow.data.readers.skipped import Skipped

_ATTRIBUTE = "attributes."
# Any other text that looks like a list is the app's own.
_STRUCTURED = (
    "events",
    "metadata",
    "tags",
    "prompts",
    "input_messages",
    "output_messages",
    "tools",
    "gen_ai",
)
_WITHIN_LISTS = ("message.", "message_content.", "tool_call.", "tool.")


def holds(value: dict[str, Any]) -> bool:
    return {"context.trace_id", "start_time"} <= value.keys()


def spans(place: str, row: dict[str, Any]) -> Iterator[Span | Skipped]:
    cells = {key: cell for key, cell in row.items() if not is_missing(cell) and cell != ""}
    yield read_span(place, cells, _ids, _content)


def _ids(row: Any) -> tuple[Any, Any, Any]:
    return row["context.trace_id"], row["context.span_id"], row.get("parent_id")


def _content(row: Any) -> dict[str, Any]:
    # A data frame writes a list to CSV as Python prints it.
    row = {k: literal(decoded(v)) if k.rpartition(".")[2] in _STRUCTURED else v for k, v in row.items()}
    attributes = {k.removeprefix(_ATTRIBUTE): _nested(v) for k, v in row.items() if k.startswith(_ATTRIBUTE)}
    # Attributes that are not OpenInference's share one column for each first word.
    attributes |= _flattened("gen_ai", attributes.pop("gen_ai", None))
    return span_lists.content(row | {"attributes": attributes})


def _nested(value: Any) -> Any:
    """The items of a list have keys such as `message.role`."""
    if isinstance(value, dict) and all(key.startswith(_WITHIN_LISTS) for key in value):
        return unflattened({key: _nested(inner) for key, inner in value.items()})
    return list(map(_nested, value)) if isinstance(value, list) else value


def _flattened(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {} if value is None else {key: value}
    return {k: v for name, inner in value.items() for k, v in _flattened(f"{key}.{name}", inner).items()}
