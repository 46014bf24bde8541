"""Scores that came without their spans, for runs that are stored already."""

import re
from collections.abc import Iterator

from mapl_flow.core.records import Run, Source, plain_id
from mapl_flow.data.importers.traces.scores import feedback_of, target_of
from mapl_flow.data.importers.traces.spans import TRACE_SPAN
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.store import Store
from mapl_flow.store.bulk import Entry, Given, find_runs


def entries_of(
    rows: list[Row], store: Store, team: str | None, labelled_by: Source | None
) -> Iterator[Entry | Skipped]:
    """A run is known by its trace's id, or by the `run_id` that LangChain had for it if it was recorded."""
    names = [str(plain_id(target_of(row.value) or row.value.get("traceId"))) for row in rows]
    stored = find_runs(store, {name for name in names if re.fullmatch("[0-9a-f]{32}", name)}, calls=False)
    for row, name in zip(rows, names, strict=True):
        yield _entry(row, [run for run in stored.get(name, ()) if team in (None, run.team)], labelled_by)


def _entry(row: Row, runs: list[Run], labelled_by: Source | None) -> Entry | Skipped:
    if not runs:
        return Skipped(row.place, "score that names no stored run, and no span in its file")
    if len(runs) > 1:
        return Skipped(row.place, "score that names several stored runs; choose one team with --team")
    time = int(runs[0].started_at.timestamp() * 1e9)
    found = feedback_of(row.value, {target_of(row.value) or TRACE_SPAN: None}, TRACE_SPAN, time, labelled_by)
    if isinstance(found, str):
        return Skipped(row.place, found)
    return Entry(row.place, given=(Given(runs[0].id, found),), dated=True)
