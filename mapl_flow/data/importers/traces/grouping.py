"""Gathering each trace's spans on disk, so that memory holds one trace at a time."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.data.importers.traces.attributes import MALFORMED
from mapl_flow.data.importers.traces.scores import MALFORMED_SCORE, target_of
from mapl_flow.data.importers.traces.spans import SCORES, TRACE_SPAN, Span, trace_id
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE spans (trace TEXT, id TEXT, span TEXT, start INTEGER);
    CREATE INDEX by_trace ON spans (trace);
    CREATE TABLE scores (trace TEXT, span TEXT, place TEXT, score TEXT, taken INTEGER);
    CREATE INDEX by_span ON scores (span, trace);
"""
_IN_ORDER = "SELECT trace FROM spans GROUP BY trace ORDER BY min(start), min(rowid)"
_ON_SPAN = "span = ? AND (trace = ? OR trace = 'null')"


def by_trace(found: Iterable[Span | Row | Skipped]) -> Iterator[list[Span] | Row | Skipped]:
    """What was skipped, the traces from the oldest to the newest, and the scores left over.

    A row is a score, which joins the span that it is for.
    """
    try:
        # With no name, SQLite makes a file that is gone when the process is, even if it is killed.
        with closing(sqlite3.connect("")) as database:
            database.executescript(_TABLES)
            for one in found:
                if isinstance(one, Span):
                    values = (json.dumps(one.trace), json.dumps(one.id), one.to_json(), one.start or None)
                    database.execute("INSERT INTO spans VALUES (?, ?, ?, ?)", values)
                elif skipped := _add_score(database, one) if isinstance(one, Row) else one:
                    yield skipped
            for (trace,) in database.execute(_IN_ORDER):
                rows = database.execute("SELECT id, span FROM spans WHERE trace = ?", (trace,))
                yield [_with_scores(database, Span.from_json(text), (own, trace)) for own, text in rows]
            for place, score in database.execute("SELECT place, score FROM scores WHERE NOT taken"):
                yield Row(json.loads(place), json.loads(score))
    except sqlite3.OperationalError as error:
        raise MaplFlowError(
            f"The spans could not be sorted in a temporary file: {error}. "
            "Set TMPDIR to a folder with room for a copy of them."
        ) from error


def _add_score(database: sqlite3.Connection, row: Row) -> Skipped | None:
    try:
        values = (
            trace_id(row.value.get("traceId")),
            target_of(row.value) or TRACE_SPAN,
            row.place,
            row.value,
        )
    except MALFORMED:
        return Skipped(row.place, MALFORMED_SCORE)
    database.execute(
        "INSERT INTO scores VALUES (?, ?, ?, ?, 0)", [json.dumps(v, default=str) for v in values]
    )
    return None


def _with_scores(database: sqlite3.Connection, span: Span, key: tuple[str, str]) -> Span:
    if not (rows := database.execute(f"SELECT score FROM scores WHERE {_ON_SPAN}", key).fetchall()):
        return span
    database.execute(f"UPDATE scores SET taken = 1 WHERE {_ON_SPAN}", key)
    own = span.attributes.get(SCORES)
    scores = [*(own if isinstance(own, list) else ()), *(json.loads(text) for (text,) in rows)]
    return replace(span, attributes={**span.attributes, SCORES: scores})
