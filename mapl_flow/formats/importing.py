"""Logs from a file into the store: finding the format, cleaning, and writing in batches."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from mapl_flow.errors import InputError, accepts, suggest
from mapl_flow.formats import chat_rows, feedback_rows, own, traces
from mapl_flow.formats.chat_runs import ChatReader
from mapl_flow.formats.documents import Document
from mapl_flow.formats.imported import Imported, IncompleteImportError
from mapl_flow.formats.occurrences import Occurrences
from mapl_flow.formats.skipped import Skipped
from mapl_flow.progress import ProgressBar
from mapl_flow.records import BASE, Correction, Source
from mapl_flow.redaction import Cleaner, Redact
from mapl_flow.row_files import Row
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.bulk import Entry, add_entries, find_runs

logger = logging.getLogger(__name__)

KNOWN = (
    "The formats that can be imported are: OpenAI chat and preference rows; ShareGPT; Alpaca; TRL's "
    "preference, unpaired and prompt-completion rows; OpenTelemetry traces (OTLP JSON, Jaeger or a list of "
    "spans); Langfuse exports; mapl-flow's own; and feedback as a table, with the columns run and reward."
)

# A batch ends at either limit. Runs of traces are held back until they are whole, so their size is not known.
_BATCH_RECORDS = 2000
_BATCH_BYTES = 8 << 20
_TRACE_WEIGHT = 10
_ROWS_LOOKED_AT = 1000
_LEAST_BYTES_FOR_PROGRESS = 2 << 20
_TASK_KEYS = {"turns", "question", "input", "prompt", "query", "problem", "instruction"}


def import_logs(
    path: str | PathLike[str],
    *,
    team: str | None = None,
    agent: str | None = None,
    tags: Sequence[str] = (),
    redact: Redact | None = None,
    labelled_by: Source | None = None,
    store: StoreLike = None,
    progress: bool = True,
) -> Imported:
    """Add a file's chats, traces, runs or feedback to the store. What is there already is not added again.

    `team` is a name or a team file, and by default the file's name. `agent` names the speaker of a chat.
    `labelled_by` says who gave the file's labels. The InputError for a file that is cut off, is unknown or
    has nothing to import holds what was kept, as `imported`.
    """
    if not isinstance(path, str | PathLike):
        raise InputError(f"Give the path of one file to import, and not a {type(path).__name__}.")
    for what, name in (("team", team), ("agent", agent)):
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise InputError(f"The {what} must be a name, and not {name!r:.60}.")
    listed = (tags,) if isinstance(tags, str) else tuple(tags)
    if not all(isinstance(tag, str) for tag in listed):
        raise InputError(f'Tags are a list of text, such as ["prod", "plan:free"], and not {tags!r:.60}.')
    if redact is not None and not (callable(redact) and accepts(redact, 1)):
        raise InputError("redact must be a function from text to text. Write it as: def redact(text)")
    if labelled_by not in (None, *get_args(Source)):
        raise InputError(
            f'Labels cannot be by "{labelled_by}". {suggest(str(labelled_by), get_args(Source))}'
        )
    if team and team.lower().endswith((".yaml", ".yml")):
        from mapl_flow.team_file import load_team

        team = load_team(team, version=BASE).name
    document = Document(Path(path).expanduser(), _holds_spans, _is_header)
    file = document.path
    shown = progress and document.size >= _LEAST_BYTES_FOR_PROGRESS
    with closing(Occurrences()) as seen, ProgressBar(f"Importing {file.name}", 100, show=shown) as bar:
        choices = _Choices(team, agent, listed, redact, labelled_by)
        return _Import(file, document, as_store(store), choices, seen, bar).finish()


def _holds_spans(key: str, start: dict[str, Any]) -> bool:
    return key in traces.SPAN_LISTS and bool(traces.recognise(start))


def _is_header(names: list[str]) -> bool:
    return feedback_rows.recognise(names) or bool(chat_rows.recognise(dict.fromkeys(names, "text")))


def _format_of(value: Any) -> str | None:
    if own.recognise(value):
        return own.NAME
    is_feedback = isinstance(value, dict) and feedback_rows.recognise(value)
    return (
        traces.recognise(value) or chat_rows.recognise(value) or (feedback_rows.NAME if is_feedback else None)
    )


@dataclass(frozen=True)
class _Choices:
    team: str | None
    agent: str | None
    tags: tuple[str, ...]
    redact: Redact | None
    labelled_by: Source | None


class _Import:
    def __init__(
        self,
        path: Path,
        document: Document,
        store: Store,
        choices: _Choices,
        seen: Occurrences,
        bar: ProgressBar,
    ) -> None:
        self._path, self._document, self._store, self._choices = path, document, store, choices
        self._seen, self._bar = seen, bar
        self._result = Imported()
        self._batch: list[Entry] = []
        self._cleaner = Cleaner(choices.redact)
        self._records = self._size_written = self._percent = 0
        self._weight = 1

    def finish(self) -> Imported:
        result, fault = self._result, None
        try:
            for item in self._entries():
                self._take(item)
        except InputError as error:
            fault = str(error)
        self._write()
        if result.duplicates and (self._choices.agent or self._choices.redact or self._choices.tags):
            logger.warning("Runs that were stored before keep their agent, their tags and their text.")
        if fault:
            kept = f"Kept from before that: {result.summary}." if result.summary else "Nothing was added."
            raise IncompleteImportError(f"{fault} {kept}\n{KNOWN}", result)
        if not (result.summary or result.duplicates):
            message = f"{self._path} has nothing to import. {self._commonest_reason()}"
            raise IncompleteImportError(message if result.formats else f"{message}\n{KNOWN}", result)
        return result

    def _commonest_reason(self) -> str:
        if not self._result.reasons:
            return "It has no rows."
        reason, rows = max(self._result.reasons.items(), key=lambda item: item[1].count)
        return f"Skipped {rows.count:,}, first at {rows.places[0].removeprefix(f'{self._path}, ')}: {reason}."

    def _rows(self) -> Iterator[Row]:
        for row in self._document.rows():
            while self._percent < min(int(100 * self._document.share_read), 99):
                self._percent += 1
                self._bar.advance()
            if isinstance(row, Skipped):
                self._result.skip(row)
            else:
                yield row
        for _ in range(self._percent, 100):
            self._bar.advance()

    def _entries(self) -> Iterator[Entry | Skipped]:
        """The first row of a known format says what kind of file it is."""
        rows = self._rows()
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
            reader = feedback_rows.FeedbackReader(self._store, choices.labelled_by or "person", self._seen)
            yield from reader.read(everything)
        elif name == own.NAME or name == chat_rows.recognise(first.value):
            self._warn_unused(name, *(("team", "agent", "labelled_by") if name == own.NAME else ()))
            source = choices.labelled_by or "judge"
            chats = ChatReader(choices.team or stem, choices.agent or "assistant", source)
            yield from self._of_rows(everything, chats)
        else:
            self._warn_unused(name, "agent", "labelled_by")
            self._weight = _TRACE_WEIGHT
            for run in traces.read_traces(everything, choices.team, stem):
                yield run if isinstance(run, Skipped) else Entry(f"{self._path}, run {run.id[:8]}", (run,))

    def _of_rows(self, rows: Iterable[Row], chats: ChatReader) -> Iterator[Entry | Skipped]:
        has_team = self._choices.team is not None
        for row in rows:
            if not (name := own.NAME if own.recognise(row.value) else chat_rows.recognise(row.value)):
                yield _unknown(row)
                continue
            if name != own.NAME and not has_team and isinstance(chats.read(row), Entry):
                chats, has_team = self._as_before(row, chats), True
            entry = own.read(row) if name == own.NAME else chats.read(row, self._seen)
            if isinstance(entry, Entry):
                self._result.found(name)
            yield entry

    def _as_before(self, first: Row, chats: ChatReader) -> ChatReader:
        """A file's name is only a guess at its team. One that was renamed is known by its first row."""
        readers = [chats, *(replace(chats, team=team) for team in self._store._teams())]
        by_run = {entry.runs[0].id: one for one in readers if isinstance(entry := one.read(first), Entry)}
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

    def _take(self, item: Entry | Skipped) -> None:
        if isinstance(item, Skipped):
            self._result.skip(item)
            return
        try:
            self._batch.append(self._cleaned(item))
        except InputError as error:
            raise InputError(f"{item.place}: {error}") from None
        except RecursionError:
            self._result.skip(Skipped(item.place, "it has too deep a nesting"))
        self._records += self._weight * max(len(item.runs), 1)
        if self._records >= _BATCH_RECORDS or self._document.size_read - self._size_written >= _BATCH_BYTES:
            self._write()

    def _cleaned(self, entry: Entry) -> Entry:
        runs = [self._cleaner.run(run) for run in entry.runs]
        if tags := self._choices.tags:
            runs = [replace(run, tags=tuple(dict.fromkeys([*run.tags, *tags]))) for run in runs]
        given = (
            one._replace(record=replace(one.record, text=self._cleaner.text(one.record.text)))
            if isinstance(one.record, Correction)
            else one
            for one in entry.given
        )
        return Entry(entry.place, tuple(runs), tuple(given), entry.dated)

    def _write(self) -> None:
        batch, self._batch, self._cleaner = self._batch, [], Cleaner(self._choices.redact)
        self._records, self._size_written = 0, self._document.size_read
        for added in add_entries(self._store, batch) if batch else ():
            self._result.add(added)


def _unknown(row: Row) -> Skipped:
    return Skipped(row.place, "it is not in the format of the other rows")


def _why_unknown(row: Row) -> str:
    value: Any = row.value
    if not isinstance(value, dict):
        return f"{row.place} is not in a known format: it is not an object with keys."
    keys = ", ".join(f"{key:.30}" for key in islice(value, 12)) or "nothing"
    if value.keys() & _TASK_KEYS:
        return (
            f"{row.place} has {keys}, and no answer in a known format, so the file seems to hold tasks "
            "and not logs. To have a team answer them, use: mapl-flow run TEAM --tasks FILE."
        )
    return f"{row.place} is not in a known format: it has {keys}."
