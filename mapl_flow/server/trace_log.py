"""Spans as they arrive. They wait in the store, so a trace may span requests, restarts and servers."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache

from sqlalchemy import Connection, select
from sqlalchemy.exc import OperationalError

from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Feedback, Run, digest, now
from mapl_flow.core.redaction import Cleaner
from mapl_flow.data.importers.traces import Span, read_trace
from mapl_flow.data.importers.traces.runs import NO_MODEL_CALL
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.store import Store, tables
from mapl_flow.store.database import insert_new, lock
from mapl_flow.store.lists import ListWriter
from mapl_flow.store.run_rows import from_row, write_runs

logger = logging.getLogger(__name__)

# A root span ends last. One that is in another service never comes.
QUIET = timedelta(seconds=30)
KEPT = timedelta(hours=1)
NO_ROOT = "no-root-span"
_DEFAULT_TEAM = "traces"
_PER_TRANSACTION = 100

_traces, _spans = tables.traces, tables.spans


class TraceLog:
    def __init__(self, store: Store) -> None:
        self._database = store.database

    def add(self, spans: Sequence[Span], team: str | None) -> None:
        """When it returns the spans are durable, and each trace that has its root is a run."""
        cleaner = Cleaner()
        by_trace = grouped((digest(span.trace), _without_keys(span, cleaner)) for span in spans)
        with self._database.transaction(write=True) as connection:
            lock(connection, "traces")
            for trace, own in by_trace.items():
                _add(connection, trace, own, team)

    def settle(self, quiet: timedelta = QUIET) -> None:
        """Make runs of the traces whose root has not come, and forget the spans of old ones."""
        own = _traces.c
        waiting = select(own.id).where(own.state == "waiting", own.updated_at <= now() - quiet)
        old = select(own.id).where(own.state.in_(("read", "whole")), own.updated_at < now() - KEPT)
        while any(self._database.scalars(query.limit(1)) for query in (waiting, old)):
            with self._database.transaction(write=True) as connection:
                lock(connection, "traces")
                for trace in connection.scalars(waiting.limit(_PER_TRANSACTION)).all():
                    _read(connection, trace, "read")
                connection.execute(_traces.delete().where(own.id.in_(old.limit(_PER_TRANSACTION))))


def _add(connection: Connection, trace: str, spans: Sequence[Span], team: str | None) -> None:
    was = connection.scalar(select(_traces.c.state).filter_by(id=trace))
    state = "whole" if was == "whole" or any(span.parent is None for span in spans) else "waiting"
    row = {"state": state, "updated_at": now()}
    if was:
        connection.execute(_traces.update().filter_by(id=trace), row)
    else:
        connection.execute(_traces.insert(), {"id": trace, "team": team, **row})
    # An exporter that got no answer sends the same spans again.
    named = {digest([trace, span.id]): span for span in spans}
    rows = {key: {"id": key, "trace": trace, "value": span.to_json()} for key, span in named.items()}
    insert_new(connection, _spans, rows)
    if state == "whole":
        _read(connection, trace, state)


def _read(connection: Connection, trace: str, state: str) -> None:
    row = connection.execute(select(_traces).filter_by(id=trace)).one()
    texts = connection.scalars(select(_spans.c.value).filter_by(trace=trace)).all()
    changes = {"state": state}
    try:
        with connection.begin_nested():
            for found in read_trace(list(map(Span.from_json, texts)), row.team, _DEFAULT_TEAM):
                if isinstance(found, Skipped):
                    _warn_once(found.reason)
                # A run that this trace did not make is from a file, or from spans that are forgotten.
                elif row.run or not connection.scalar(select(tables.runs.c.id).filter_by(id=found.id)):
                    _write(connection, replace(found, tags=(*found.tags, *[NO_ROOT] * (state != "whole"))))
                    changes |= {"team": found.team, "run": found.id}
    except OperationalError:
        raise
    except Exception as error:
        # It would fail again each time, and take the traces beside it along.
        logger.warning("A trace could not be stored as a run: %s.", type(error).__name__)
    connection.execute(_traces.update().filter_by(id=trace), changes)


def _write(connection: Connection, run: Run) -> None:
    rows = connection.execute(select(tables.rewards).filter_by(run=run.id)).mappings()
    known = [from_row(Feedback, row) for row in rows]
    run = Cleaner().run(run)
    run = replace(run, feedback=tuple(one for one in run.feedback if one not in known))
    write_runs(connection, [run], ListWriter())


def _without_keys(span: Span, cleaner: Cleaner) -> Span:
    return replace(
        span,
        attributes=cleaner.named(span.attributes),
        events=tuple(replace(event, attributes=cleaner.named(event.attributes)) for event in span.events),
        error=span.error and cleaner.text(span.error),
    )


@lru_cache(maxsize=100)
def _warn_once(reason: str) -> None:
    # Most of an app's traces have no model in them.
    if reason != NO_MODEL_CALL:
        logger.warning("Left out of the traces that were sent: %s. See docs/traces.md.", reason)
