"""Spans as they arrive. They wait in the store, so a trace may span requests, restarts and servers."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, select
from sqlalchemy.exc import OperationalError

from mapl_flow.core.errors import MaplFlowError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Feedback, Run, digest, now
from mapl_flow.core.redaction import Cleaner, redact_of
from mapl_flow.core.team_redaction import named, recall_redactions, unknown_redact
from mapl_flow.data.importers.traces import Span, read_trace
from mapl_flow.data.importers.traces.runs import NO_MODEL_CALL
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.store import Store, tables
from mapl_flow.store.arrivals import attach_early_labels
from mapl_flow.store.database import insert_new, lock
from mapl_flow.store.deleted import undeleted
from mapl_flow.store.lists import ListWriter
from mapl_flow.store.redacted_teams import lacks_redact
from mapl_flow.store.run_rows import from_row, write_runs

logger = logging.getLogger(__name__)

# A root span ends last. One that is in another service never comes.
QUIET = timedelta(seconds=30)
KEPT = timedelta(hours=1)
NO_ROOT = "no-root-span"
_DEFAULT_TEAM = "traces"
_PER_TRANSACTION = 100
# Attributes that say what a span is, and not what anyone wrote.
_FORM = re.compile(
    r"(^|[._])(kind|role|type|model(_name)?|provider|finish_reasons?|json_schema"
    r"|(operation|provider|agent|tool|function)[._]name|(call|session|conversation|thread)[._]id)$"
)
_EVENTS = re.compile(r"exception|gen_ai[a-z_.]+")

_traces, _spans = tables.traces, tables.spans


class TraceLog:
    def __init__(self, store: Store) -> None:
        self._database, self._home = store.database, store.home

    def add(self, spans: Sequence[Span], team: str | None) -> None:
        """When it returns the spans are durable, and each trace that has its root is a run."""
        # A server with no team file may be older than a team's note.
        recall_redactions(self._home)
        cleaner = Cleaner()
        by_trace = grouped((digest(span.trace), _cleaned(span, cleaner, cleaner.named)) for span in spans)
        with self._database.transaction(write=True) as connection:
            lock(connection, "traces")
            for name in {team or span.service or _DEFAULT_TEAM for span in spans}:
                if lacks_redact(connection, name):
                    raise MaplFlowError(unknown_redact(name))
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
                    _read(connection, trace, "read", {})
                connection.execute(_traces.delete().where(own.id.in_(old.limit(_PER_TRANSACTION))))


def _add(connection: Connection, trace: str, spans: Sequence[Span], team: str | None) -> None:
    known = connection.execute(select(_traces.c.state, _traces.c.team).filter_by(id=trace)).first()
    was, own = known or (None, team)
    state = "whole" if was == "whole" or any(span.parent is None for span in spans) else "waiting"
    row = {"state": state, "updated_at": now()}
    if was:
        connection.execute(_traces.update().filter_by(id=trace), row)
    else:
        connection.execute(_traces.insert(), {"id": trace, "team": team, **row})
    # An exporter that got no answer sends the same spans again.
    fresh = {digest([trace, span.id]): span for span in spans}
    # Until the trace is read, any of its services may turn out to be its team.
    earlier = connection.scalars(select(_spans.c.value).filter_by(trace=trace)) if named and not own else ()
    every = (*spans, *map(Span.from_json, earlier))
    teams = [own] if own else sorted({span.service or _DEFAULT_TEAM for span in every})
    # A service that has no runs of its own may be working for any team.
    if named and not (own or state == "whole" or any(_is_team(connection, name) for name in teams)):
        teams += list(named)
    rows = {key: {"id": key, "trace": trace, "value": text} for key, text in _redacted(fresh, teams).items()}
    insert_new(connection, _spans, rows)
    if state == "whole":
        _read(connection, trace, state, fresh)


def _is_team(connection: Connection, name: str) -> bool:
    return name in named or bool(connection.scalar(select(tables.runs.c.id).filter_by(team=name).limit(1)))


def _read(connection: Connection, trace: str, state: str, fresh: Mapping[str, Span]) -> None:
    row = connection.execute(select(_traces).filter_by(id=trace)).one()
    stored = connection.execute(select(_spans.c.id, _spans.c.value).filter_by(trace=trace)).all()
    spans = {key: fresh.get(key) or Span.from_json(text) for key, text in stored}
    changes = {"state": state}
    try:
        with connection.begin_nested():
            for found in read_trace(list(spans.values()), row.team, _DEFAULT_TEAM):
                if isinstance(found, Skipped):
                    _warn_once(found.reason)
                # A run that this trace did not make is from a file, or from spans that are forgotten.
                elif row.run or not connection.scalar(select(tables.runs.c.id).filter_by(id=found.id)):
                    if not undeleted(connection, [found]):
                        connection.execute(_spans.delete().filter_by(trace=trace))
                        break
                    _write(connection, replace(found, tags=(*found.tags, *[NO_ROOT] * (state != "whole"))))
                    changes |= {"team": found.team, "run": found.id}
                    for key, text in _redacted(spans, [found.team]).items() if redact_of(found.team) else ():
                        connection.execute(_spans.update().filter_by(id=key), {"value": text})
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


def _redacted(spans: Mapping[str, Span], teams: Sequence[str]) -> dict[str, str]:
    """Each span as the JSON that may be stored."""
    if not (redact := redact_of(teams[0], *map(redact_of, teams))):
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
