"""OpenTelemetry traces and Langfuse exports as runs.

`spans_of` opens a container, `by_trace` gathers its spans, and `read_trace` makes a run of one trace.
"""

from collections.abc import Iterable, Iterator

from mapl_flow.core.records import Run
from mapl_flow.data.importers.traces.containers import SPAN_LISTS, recognise, spans_of
from mapl_flow.data.importers.traces.grouping import by_trace
from mapl_flow.data.importers.traces.runs import DefaultTeam, read_trace, run_id_of
from mapl_flow.data.importers.traces.spans import Span
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped

__all__ = ["SPAN_LISTS", "Span", "read_trace", "read_traces", "recognise", "run_id_of", "spans_of"]


def read_traces(rows: Iterable[Row], team: str | None, default_team: DefaultTeam) -> Iterator[Run | Skipped]:
    """No run comes before the last row is read, since any row may hold a span of any trace."""
    for found in by_trace(span for row in rows for span in spans_of(row)):
        if isinstance(found, Skipped):
            yield found
        else:
            yield from read_trace(found, team, default_team)
