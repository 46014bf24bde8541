"""Logs from a file into the store: cleaning them, and writing them in batches."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import get_args

from mapl_flow.core.errors import InputError, accepts, suggest
from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.progress import ProgressBar
from mapl_flow.core.records import BASE, Source
from mapl_flow.core.redaction import Cleaner, Redact
from mapl_flow.core.team_redaction import REDACTED, unknown_redact
from mapl_flow.data.importers.entries import Choices, EntryReader, open_document
from mapl_flow.data.importers.feedback_rows import file_mark
from mapl_flow.data.importers.imported import Imported, IncompleteImportError
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.documents import Document
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.store.bulk import Entry, add_entries
from mapl_flow.store.labels import note_files, noted_files
from mapl_flow.store.redacted_teams import lacks_redact

logger = logging.getLogger(__name__)

KNOWN = (
    "The formats that can be imported are: OpenAI chat, preference and Responses API rows; Anthropic's "
    "messages; ShareGPT; Alpaca; TRL's preference, unpaired and prompt-completion rows; exports of "
    "LangSmith, Langfuse, Phoenix and MLflow; OpenTelemetry traces (OTLP JSON, Jaeger or a list of spans); "
    "mapl-flow's own; and feedback as a table, with the columns run and reward."
)

# A batch ends at either limit. Runs of traces are held back until they are whole, so their size is not known.
_BATCH_RECORDS = 2000
_BATCH_BYTES = 8 << 20
_TRACE_WEIGHT = 10
_LEAST_BYTES_FOR_PROGRESS = 2 << 20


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
        from mapl_flow.teams.load_team import load_team

        team = load_team(team, version=BASE).name
    document = open_document(Path(path).expanduser())
    shown = progress and document.size >= _LEAST_BYTES_FOR_PROGRESS
    with (
        closing(Occurrences()) as seen,
        ProgressBar(f"Importing {document.path.name}", 100, show=shown) as bar,
    ):
        choices = Choices(team, agent, listed, redact, labelled_by)
        return _Import(document, as_store(store), choices, seen, bar).finish()


class _Import:
    def __init__(
        self, document: Document, store: Store, choices: Choices, seen: Occurrences, bar: ProgressBar
    ) -> None:
        self._path, self._document, self._store, self._choices = document.path, document, store, choices
        self._bar, self._result = bar, Imported()
        self._reader = EntryReader(document.path, store, choices, seen, self._result)
        self._batch: list[Entry] = []
        self._returns: dict[Hashable, Entry | None] = {}
        self._teams: set[str] = set()
        self._cleaner = Cleaner(choices.redact, Prefixes())
        self._records = self._size_written = self._percent = 0

    def finish(self) -> Imported:
        result, fault, file = self._result, None, file_mark(self._path)
        try:
            for item in self._reader.read(self._rows()):
                self._take(item)
        except InputError as error:
            fault = str(error)
        self._write()
        if not fault and (result.runs or result.duplicates) and not noted_files(self._store, [file]):
            self._batch = list(filter(None, self._returns.values()))
            self._write()
            note_files(self._store, [file])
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
        self._records += (_TRACE_WEIGHT if self._reader.holds_traces else 1) * max(len(item.runs), 1)
        if self._records >= _BATCH_RECORDS or self._document.size_read - self._size_written >= _BATCH_BYTES:
            self._write()

    def _cleaned(self, entry: Entry) -> Entry:
        for name in {run.team for run in entry.runs if REDACTED not in run.tags} - self._teams:
            with self._store.database.transaction() as connection:
                if not self._choices.redact and lacks_redact(connection, name):
                    raise InputError(unknown_redact(name))
            self._teams.add(name)
        runs = [self._cleaner.run(run) for run in entry.runs]
        if tags := self._choices.tags:
            runs = [replace(run, tags=tuple(dict.fromkeys([*run.tags, *tags]))) for run in runs]
        team = runs[0].team if runs else None
        given = (one._replace(record=self._cleaner.label(one.record, team)) for one in entry.given)
        return replace(entry, runs=tuple(runs), given=tuple(given))

    def _write(self) -> None:
        batch, self._batch, self._cleaner = self._batch, [], Cleaner(self._choices.redact, Prefixes())
        self._records, self._size_written = 0, self._document.size_read
        for added in add_entries(self._store, batch) if batch else ():
            self._result.add(added)
            self._returns |= added.returns
