"""Gathering each trace's spans on disk, so that memory holds one trace at a time."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.data.importers.traces.spans import Span
from mapl_flow.data.readers.skipped import Skipped


def by_trace(spans: Iterable[Span | Skipped]) -> Iterator[list[Span] | Skipped]:
    """What was skipped, and then the traces in the order in which they were first seen."""
    try:
        # With no name, SQLite makes a file that is gone when the process is, even if it is killed.
        with closing(sqlite3.connect("")) as database:
            database.executescript(
                "PRAGMA journal_mode = OFF; CREATE TABLE spans (trace TEXT, span TEXT);"
                "CREATE INDEX by_trace ON spans (trace)"
            )
            for span in spans:
                if isinstance(span, Skipped):
                    yield span
                else:
                    database.execute(
                        "INSERT INTO spans VALUES (?, ?)", (json.dumps(span.trace), span.to_json())
                    )
            for (trace,) in database.execute("SELECT trace FROM spans GROUP BY trace ORDER BY min(rowid)"):
                rows = database.execute("SELECT span FROM spans WHERE trace = ?", (trace,))
                yield [Span.from_json(text) for (text,) in rows]
    except sqlite3.OperationalError as error:
        raise MaplFlowError(
            f"The spans could not be sorted in a temporary file: {error}. "
            "Set TMPDIR to a folder with room for a copy of them."
        ) from error
