"""From a file's rows to what the store is given, by whichever format they are in."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Feedback, Run, Source
from mapl_flow.core.redaction import Redact
from mapl_flow.data import own_format
from mapl_flow.data.importers import chat_rows, feedback_rows, traces
from mapl_flow.data.importers.chat_runs import ChatReader
from mapl_flow.data.importers.imported import Imported
from mapl_flow.data.importers.traces import stored_scores
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.documents import Document
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.data.shared_lists import ListsIn
from mapl_flow.data.tasks.files import INPUT_NAMES
from mapl_flow.store import Store
from mapl_flow.store.bulk import Entry, find_runs

logger = logging.getLogger(__name__)

_ROWS_LOOKED_AT = 1000
_SCORES_AT_ONCE = 500


def open_document(path: Path) -> Document:
    return Document(path, _holds_spans, _is_header)


def _holds_spans(key: str, start: dict[str, Any]) -> bool:
    # One of Jaeger's traces names its services only after its spans.
    return key in traces.SPAN_LISTS and "traceID" not in start and bool(traces.recognise(start))


def _is_header(names: list[str]) -> bool:
    row = dict.fromkeys(names, "text")
    return feedback_rows.recognise(names) or bool(chat_rows.recognise(row) or traces.recognise(row))


def _format_of(value: Any) -> str | None:
    if own_format.recognise(value):
        return own_format.NAME
    is_feedback = isinstance(value, dict) and feedback_rows.recognise(value)
    return (
        traces.recognise(value) or chat_rows.recognise(value) or (feedback_rows.NAME if is_feedback else None)
    )


@dataclass(frozen=True)
class Choices:
    team: str | None
    agent: str | None
    tags: tuple[str, ...]
    redact: Redact | None
    labelled_by: Source | None


class EntryReader:
    """It notes in `result` the formats that it finds, and the rows before the first that it knows."""

    def __init__(
        self, path: Path, store: Store, choices: Choices, seen: Occurrences, result: Imported
    ) -> None:
        self._path, self._store, self._choices = path, store, choices
        self._seen, self._result = seen, result
        self.holds_traces = False

    def read(self, rows: Iterator[Row]) -> Iterator[Entry | Skipped]:
        """The first row of a known format says what kind of file it is."""
        first, unknown = None, None
        for row in islice(rows, _ROWS_LOOKED_AT):
            if name := _format_of(row.value):
                first = row
                break
            unknown = unknown or row
            self._result.skip(_unknown(row))
        if not (first and name):
            if unknown:
                self._result.reasons.clear()
                raise InputError(_why_unknown(unknown))
            return
        self._result.found(name)
        choices, everything = self._choices, chain([first], rows)
        stem = Path(re.sub(r"(?i)\.gz$", "", self._path.name)).stem
        if name == feedback_rows.NAME:
            self._warn_unused(name, "team", "agent", "tags")
            reader = feedback_rows.FeedbackReader(
                self._store, choices.labelled_by or "person", self._seen, self._path, choices.redact
            )
            yield from reader.read(everything)
        elif name == own_format.NAME or name == chat_rows.recognise(first.value):
            self._warn_unused(name, *(("team", "agent", "labelled_by") if name == own_format.NAME else ()))
            chats = ChatReader(
                choices.team or stem, choices.agent or "assistant", choices.labelled_by, self._store
            )
            with closing(ListsIn(self._store)) as lists:
                yield from self._of_rows(chain(everything, lists.later()), chats, lists)
        else:
            self._warn_unused(name, "agent")
            self.holds_traces = True
            yield from self._with_hint(self._of_traces(everything, stem), name)

    def _with_hint(self, entries: Iterable[Entry | Skipped], tool: str) -> Iterator[Entry | Skipped]:
        """Only a score's name can tell that an app's user sent it through these tools' APIs."""
        names: set[str] = set()
        for entry in entries:
            if isinstance(entry, Entry):
                given = chain((one.record for one in entry.given), *(run.feedback for run in entry.runs))
                rewards = (one for one in given if isinstance(one, Feedback) and one.value is not None)
                names.update(str(one.name) for one in rewards if one.source == "function")
            yield entry
        if names and tool in ("LangSmith", "Langfuse") and not self._choices.labelled_by:
            logger.warning(
                "These scores do not say who gave them: %.200s. They are stored as a function's. "
                "If people gave them, import again with --labelled-by person.",
                ", ".join(sorted(names)),
            )

    def _of_traces(self, rows: Iterable[Row], stem: str) -> Iterator[Entry | Skipped]:
        team, source = self._choices.team, self._choices.labelled_by
        teams = self._store.teams()
        others = [other for other in teams if other != stem]
        found = traces.read_traces(rows, team, partial(self._team_of, stem, others), source)
        for one in found:
            if isinstance(one, Row):
                # Only scores follow the first.
                scores = [one, *(row for row in islice(found, _SCORES_AT_ONCE) if isinstance(row, Row))]
                yield from stored_scores.entries_of(scores, self._store, team, source)
            elif isinstance(one, Skipped):
                yield one
            else:
                yield Entry(
                    f"{self._path}, run {one.id[:8]}", (self._as_recorded(one) if teams else one,), dated=True
                )

    def _as_recorded(self, run: Run) -> Run:
        """An app may both record a run and trace it. Then the trace brings only its scores."""
        alike = chain(*find_runs(self._store, run.app_run_ids, calls=False).values())
        for own in alike:
            if own.origin != "imported" and own.id != run.id and self._choices.team in (None, own.team):
                return replace(run, id=own.id, team=own.team, origin=own.origin, status=own.status)
        return run

    def _team_of(self, guess: str, others: list[str], trace: str) -> str:
        """A file's name is only a guess, so a trace that another team has stays with that team."""
        teams = {traces.run_id_of(trace, team): team for team in (guess, *others)}
        stored = find_runs(self._store, teams, calls=False) if others else {}
        return next((team for run, team in teams.items() if stored.get(run)), guess)

    def _of_rows(self, rows: Iterable[Row], chats: ChatReader, lists: ListsIn) -> Iterator[Entry | Skipped]:
        has_team = self._choices.team is not None
        for row in rows:
            if not (
                name := own_format.NAME if own_format.recognise(row.value) else chat_rows.recognise(row.value)
            ):
                yield _unknown(row)
                continue
            if name != own_format.NAME and not has_team and isinstance(chats.read(row), Entry):
                chats, has_team = self._as_before(row, chats), True
            entry = own_format.read(row, lists) if name == own_format.NAME else chats.read(row, self._seen)
            if isinstance(entry, Entry):
                self._result.found(name)
            if entry:
                yield entry

    def _as_before(self, first: Row, chats: ChatReader) -> ChatReader:
        """A file's name is only a guess at its team. One that was renamed is known by its first row."""
        readers = [chats, *(replace(chats, team=team) for team in self._store.teams())]
        read = [(entry, one) for one in readers if isinstance(entry := one.read(first), Entry)]
        # Other teams' chats may begin as one with no name does.
        by_run = {
            run: one
            for entry, one in read
            for run in (entry.runs[-1 if entry.lacks_name else 0].id, *entry.formerly[:1])
        }
        stored = find_runs(self._store, by_run, calls=False)
        earlier = next((reader for run, reader in by_run.items() if stored[run]), chats)
        if earlier.team != chats.team:
            logger.info(
                'Team "%s" already has the first row of %s, so the rest goes there too. '
                "Name another with --team.",
                earlier.team,
                self._path,
            )
        return earlier

    def _warn_unused(self, name: str, *choices: str) -> None:
        for choice in choices:
            if getattr(self._choices, choice):
                flag = choice.replace("_", "-").removesuffix("s")
                logger.warning("--%s has no effect on %s, which is in the %s format.", flag, self._path, name)


def _unknown(row: Row) -> Skipped:
    return Skipped(row.place, "it is not in the format of the other rows")


def _why_unknown(row: Row) -> str:
    value: Any = row.value
    if not isinstance(value, dict):
        return f"{row.place} is not in a known format: it is not an object with keys."
    keys = ", ".join(f"{key:.30}" for key in islice(value, 12)) or "nothing"
    if value.keys() & {*INPUT_NAMES, "turns"}:
        return (
            f"{row.place} has {keys}, and no answer in a known format, so the file seems to hold tasks "
            "and not logs. To have a team answer them, use: mapl-flow run TEAM --tasks FILE."
        )
    return f"{row.place} is not in a known format: it has {keys}."
