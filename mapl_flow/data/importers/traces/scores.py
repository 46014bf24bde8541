"""Langfuse's scores as feedback."""

from collections.abc import Iterator, Sequence
from typing import Any

from mapl_flow.core.records import Feedback, Source
from mapl_flow.data.importers.traces.attributes import MALFORMED, first, label, number
from mapl_flow.data.importers.traces.spans import moment, nanoseconds, span_id
from mapl_flow.data.importers.traces.tree import Node
from mapl_flow.data.readers.json_values import as_text
from mapl_flow.data.readers.skipped import Skipped

_SOURCES: dict[str, Source] = {"EVAL": "judge", "ANNOTATION": "person"}


def scores_of(
    nodes: Sequence[Node], agents: dict[str, str | None], place: str
) -> Iterator[Feedback | Skipped]:
    """`agents` has, for each span's id, the agent that a score on it is for. None is the whole team."""
    for node in nodes:
        scores = node.span.attributes.get("langfuse.trace.scores") or []
        for index, score in enumerate(scores if isinstance(scores, list) else [scores], 1):
            try:
                found = _feedback(score, agents, node.span.start)
            except MALFORMED:
                found = "malformed score"
            yield Skipped(f"{place}, score {index}", found) if isinstance(found, str) else found


def _feedback(score: Any, agents: dict[str, str | None], start: int) -> Feedback | str:
    value, target = score.get("value"), span_id(score.get("observationId"))
    # A category has the value 0 unless a config gives it a number.
    if value is None or (
        score.get("dataType") not in (None, "NUMERIC", "BOOLEAN") and not score.get("configId")
    ):
        return "score that is not a number"
    if target and target not in agents:
        return "score on a missing observation"
    return Feedback(
        number(value),
        _SOURCES.get(str(score.get("source")), "function"),
        label(score.get("name")),
        agents[target] if target else None,
        created_at=moment(nanoseconds(first(score, "timestamp", "createdAt") or start)),
        comment=as_text(score["comment"]).strip() or None if score.get("comment") else None,
    )
