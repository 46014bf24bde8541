"""Traces as runs, from OpenTelemetry, LangSmith, Langfuse, Phoenix and MLflow.

`spans_of` opens a container, `by_trace` gathers its spans, and `read_trace` makes a run of one trace.
"""

from collections.abc import Iterable, Iterator

from mapl_flow.core.records import Run, Source
from mapl_flow.data.importers.traces.containers import SPAN_LISTS, contents_of, recognise, spans_of
from mapl_flow.data.importers.traces.grouping import by_trace
from mapl_flow.data.importers.traces.runs import DefaultTeam, read_trace, run_id_of
from mapl_flow.data.importers.traces.spans import Span
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped

__all__ = ["SPAN_LISTS", "Span", "read_trace", "read_traces", "recognise", "run_id_of", "spans_of"]


def read_traces(
    rows: Iterable[Row], team: str | None, default_team: DefaultTeam, labelled_by: Source | None = None
) -> Iterator[Run | Row | Skipped]:
    """No run comes before the last row is read, since any row may hold a span of any trace.

    Last come the rows of scores whose spans are not among these.
    """
    for found in by_trace(one for row in rows for one in contents_of(row)):
        yield from read_trace(found, team, default_team, labelled_by) if isinstance(found, list) else [found]
