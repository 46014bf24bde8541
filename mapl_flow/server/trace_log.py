"""Spans as they arrive. They wait in the store, so a trace may span requests, restarts and servers."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, select
from sqlalchemy.exc import OperationalError

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Feedback, Run, digest, now
from mapl_flow.core.redaction import Cleaner, Redact, redact_of
from mapl_flow.core.team_redaction import REDACTED, recall_redactions, unknown_redact
from mapl_flow.data.importers.traces import Span, read_trace
from mapl_flow.data.importers.traces.runs import NO_MODEL_CALL
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.server.held_spans import HeldSpans
from mapl_flow.store import Store, tables
from mapl_flow.store.arrivals import attach_early_labels
from mapl_flow.store.database import insert_new, lock, rows_in
from mapl_flow.store.deleted import undeleted
from mapl_flow.store.lists import ListWriter
from mapl_flow.store.redacted_teams import lacking_redact, lacks_redact
from mapl_flow.store.run_rows import from_row, write_runs

logger = logging.getLogger(__name__)

# A root span ends last. One that is in another service never comes.
QUIET = timedelta(seconds=30)
KEPT = timedelta(hours=1)
NO_ROOT = "no-root-span"
_DEFAULT_TEAM = "traces"
_PER_TRANSACTION = 100
_MAY_BE_ANY = "A trace with no header X-Mapl-Flow-Team may be any team's. "
# Attributes that say what a span is, and not what anyone wrote.
_FORM = re.compile(
    r"(^|[._])(kind|role|type|model(_name)?|provider|finish_reasons?|json_schema"
    r"|(operation|provider|agent|tool|function)[._]name|(call|session|conversation|thread)[._]id)$"
)
_EVENTS = re.compile(r"exception|gen_ai[a-z_.]+")

_traces, _spans = tables.traces, tables.spans


class TraceLog:
    """Until a trace's team is known it may be any, so its spans pass every team's `redact` to be stored.

    This process also holds them as they were sent, so that their run gets only its own team's function.
    """

    def __init__(self, store: Store) -> None:
        self._database, self._home, self._held = store.database, store.home, HeldSpans()

    def add(self, spans: Sequence[Span], team: str | None) -> None:
        """When it returns the spans are durable, and each trace that has its root is a run."""
        # A server with no team file may be older than a team's note.
        recall_redactions(self._home)
        cleaner = Cleaner()
        by_trace = grouped((digest(span.trace), _cleaned(span, cleaner, cleaner.named)) for span in spans)
        with self._database.transaction(write=True) as connection:
            lock(connection, "traces")
            lacking = lacking_redact(connection)
            done = [key for key, own in by_trace.items() if self._add(connection, key, own, team, lacking)]
        self._held.drop(done)

    def settle(self, quiet: timedelta = QUIET) -> None:
        """Make runs of the traces whose root has not come, and forget the spans of old ones."""
        recall_redactions(self._home)
        own = _traces.c
        waiting = select(own.id).where(own.state == "waiting", own.updated_at <= now() - quiet)
        old = select(own.id).where(own.state.in_(("read", "whole")), own.updated_at < now() - KEPT)
        while any(self._database.scalars(query.limit(1)) for query in (waiting, old)):
            with self._database.transaction(write=True) as connection:
                lock(connection, "traces")
                traces = connection.scalars(waiting.limit(_PER_TRANSACTION)).all()
                done = [trace for trace in traces if self._read(connection, trace, "read", {})]
                connection.execute(_traces.delete().where(own.id.in_(old.limit(_PER_TRANSACTION))))
            self._held.drop(done)
        if held := self._held.traces():
            self._catch_up(held)

    def _catch_up(self, held: Sequence[str]) -> None:
        """Make anew the runs that another process has made without the spans that are held here."""
        own = _traces.c
        is_unread = own.run.is_(None) | (own.state == "waiting")
        with self._database.transaction() as connection:
            unread = {row.id for row in rows_in(connection, select(own.id).where(is_unread), own.id, held)}
        for trace in (trace for trace in held if trace not in unread):
            with self._database.transaction(write=True) as connection:
                lock(connection, "traces")
                row = connection.execute(select(own.state, is_unread).filter_by(id=trace)).first()
                # It was being added.
                if row and row[1]:
                    continue
                if row:
                    self._read(connection, trace, row.state, {})
            self._held.drop([trace])

    def _add(
        self, connection: Connection, trace: str, spans: Sequence[Span], team: str | None, lacking: set[str]
    ) -> bool:
        """Returns whether its run was written."""
        known = connection.execute(select(_traces.c.state, _traces.c.team).filter_by(id=trace)).first()
        was, team = (known.state, known.team or team) if known else (None, team)
        if unknown := (lacking & {team, *(span.service for span in spans)} if team else lacking):
            raise MaplFlowError(("" if team else _MAY_BE_ANY) + unknown_redact(min(unknown)))
        state = "whole" if was == "whole" or any(span.parent is None for span in spans) else "waiting"
        row = {"state": state, "team": team, "updated_at": now()}
        if was:
            connection.execute(_traces.update().filter_by(id=trace), row)
        else:
            connection.execute(_traces.insert(), {"id": trace, **row})
        # An exporter that got no answer sends the same spans again.
        fresh = {digest([trace, span.id]): span for span in spans}
        if state == "whole":
            return self._read(connection, trace, state, fresh)
        self._keep(connection, trace, fresh, team)
        return False

    def _keep(self, connection: Connection, trace: str, spans: Mapping[str, Span], team: str | None) -> None:
        texts = _redacted(spans, redact := _redact_for(team, spans.values()))
        _insert(connection, trace, texts)
        if redact and not team:
            sent = _redacted(spans, None)
            self._held.add(trace, {key: text for key, text in sent.items() if text != texts[key]})

    def _read(self, connection: Connection, trace: str, state: str, fresh: Mapping[str, Span]) -> bool:
        """It stores the `fresh` spans too. Returns whether a run was written."""
        row = connection.execute(select(_traces).filter_by(id=trace)).one()
        stored = dict(connection.execute(select(_spans.c.id, _spans.c.value).filter_by(trace=trace)).all())
        held, change = self._held.of(trace), _traces.update().filter_by(id=trace)
        # They came before the team's first run showed that it has a function which is not here.
        if held and row.team and lacks_redact(connection, row.team):
            held = {}
        spans = {key: Span.from_json(held.get(key) or text) for key, text in stored.items()} | dict(fresh)
        connection.execute(change, {"state": state})
        try:
            with connection.begin_nested():
                run = _run_of(list(spans.values()), row.team)
                # A run that this trace did not make is from a file, or from spans that are forgotten.
                if run and (row.run or not connection.scalar(select(tables.runs.c.id).filter_by(id=run.id))):
                    if not undeleted(connection, [run]):
                        connection.execute(_spans.delete().filter_by(trace=trace))
                        self._held.drop([trace])
                        return False
                    redact, tags = _redact_for(run.team, spans.values()), [NO_ROOT] * (state != "whole")
                    _write(connection, replace(run, tags=(*run.tags, *tags)), redact)
                    connection.execute(change, {"team": run.team, "run": run.id})
                    texts = _redacted(spans if redact or held else fresh, redact)
                    for key in (key for key, text in stored.items() if texts.get(key, text) != text):
                        connection.execute(_spans.update().filter_by(id=key), {"value": texts[key]})
                    _insert(connection, trace, {key: texts[key] for key in fresh})
                    return True
        except OperationalError:
            raise
        except Exception as error:
            # It would fail again each time, and take the traces beside it along.
            logger.warning("A trace could not be stored as a run: %s.", type(error).__name__)
        if fresh:
            self._keep(connection, trace, fresh, row.team)
        return False


def _run_of(spans: Sequence[Span], team: str | None) -> Run | None:
    found = read_trace(spans, team, _DEFAULT_TEAM)
    for skipped in (one for one in found if isinstance(one, Skipped)):
        _warn_once(skipped.reason)
    return next((one for one in found if isinstance(one, Run)), None)


def _redact_for(team: str | None, spans: Iterable[Span]) -> Redact | None:
    """The function of a service that is a team holds in another team's trace too."""
    return redact_of(team, *map(redact_of, sorted({span.service for span in spans if span.service})))


def _insert(connection: Connection, trace: str, texts: Mapping[str, str]) -> None:
    rows = {key: {"id": key, "trace": trace, "value": text} for key, text in texts.items()}
    insert_new(connection, _spans, rows)


def _write(connection: Connection, run: Run, redact: Redact | None) -> None:
    if lacks_redact(connection, run.team):
        # Its spans are from a server that has the function, as this one refuses them.
        run = replace(run, tags=(*run.tags, REDACTED))
    rows = connection.execute(select(tables.rewards).filter_by(run=run.id)).mappings()
    known = [from_row(Feedback, row) for row in rows]
    run = Cleaner(redact).run(run)
    run = replace(run, feedback=tuple(one for one in run.feedback if one not in known))
    write_runs(connection, [run], ListWriter())
    attach_early_labels(connection, [run])


def _cleaned(span: Span, cleaner: Cleaner, clean: Callable[[Mapping[str, Any]], dict[str, Any]]) -> Span:
    return replace(
        span,
        name=cleaner.text(span.name),
        attributes=clean(span.attributes),
        events=tuple(
            replace(event, name=_event_name(event.name, cleaner), attributes=clean(event.attributes))
            for event in span.events
        ),
        error=span.error and cleaner.text(span.error),
    )


def _event_name(name: str, cleaner: Cleaner) -> str:
    """A logger's message may be one."""
    return name if _EVENTS.fullmatch(name) else cleaner.text(name)


def _redacted(spans: Mapping[str, Span], redact: Redact | None) -> dict[str, str]:
    """Each span as the JSON that may be stored."""
    if not redact:
        return {key: span.to_json() for key, span in spans.items()}
    cleaner = Cleaner(redact)

    def clean(attributes: Mapping[str, Any]) -> dict[str, Any]:
        said = {key: value for key, value in attributes.items() if not _FORM.search(key)}
        return {
            **attributes,
            **{k: cleaner.json_text(v) if isinstance(v, str) else cleaner.data(v) for k, v in said.items()},
        }

    return {key: _cleaned(span, cleaner, clean).to_json() for key, span in spans.items()}


@lru_cache(maxsize=100)
def _warn_once(reason: str) -> None:
    # Most of an app's traces have no model in them.
    if reason != NO_MODEL_CALL:
        logger.warning("Left out of the traces that were sent: %s. See docs/traces.md.", reason)
