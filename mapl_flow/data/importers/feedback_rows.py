"""Feedback from a table, by run id: rewards, thumbs, preferences and corrections."""

import logging
import re
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, get_args

from mapl_flow.core.answers import answers_in
from mapl_flow.core.corrections import UnchangedError, correction_of, typed_answer
from mapl_flow.core.errors import InputError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import (
    THUMB,
    Correction,
    Feedback,
    Preference,
    Run,
    Scale,
    Source,
    digest,
    now,
    plain_id,
)
from mapl_flow.core.redaction import Cleaner, Redact
from mapl_flow.core.scales import checked_scale, typed_scale
from mapl_flow.core.team_redaction import REDACTED, named, unknown_redact
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.json_values import as_text, is_missing
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import BadRowError, Skipped
from mapl_flow.data.readers.typed_numbers import typed_number
from mapl_flow.store import Store
from mapl_flow.store.bulk import Entry, Given, find_runs, likeness, stored_labels
from mapl_flow.store.label_rows import Label
from mapl_flow.store.labels import note_files, noted_files

logger = logging.getLogger(__name__)

NAME = "feedback"

# A run's column is the first of these that the table has, as "id" may also number its rows.
_RUN = ("run", "run_id", "runid", "id")
_REWARD = ("reward", "score", "rating", "thumb", "thumbs")
_TIME = ("rated_at", "updated_at", "created_at", "timestamp")
# Who gave a row that has no "by". Beside a reviewer, a user is whom the run answered.
_RATERS = (
    "(rater|reviewer|annotator|labell?er|author|voter)(_?(id|name|email))?|(rated|reviewed|created)_?by",
    "(user|customer)(_?(id|name|email))?|email",
)
_CORRECTION = ("correction", "correction_tool_calls")
_OTHERS = (
    "agent",
    "by",
    "source",
    "better_than",
    "comment",
    "call",
    "scale",
    "correction_source",
    *_CORRECTION,
)
# As many as `runs list` shows. With fewer, a row's number could pass for the start of some run's id.
_ID = re.compile("[0-9a-f]{8,32}")
_ROWS_PER_QUERY = 500
_UNREAD_TIME = '%s: "%.40s" is no past time in the form 2026-03-01 10:00:00. Such rows go by their order.'
_SOURCES: dict[str, Source] = {source: source for source in get_args(Source)}


def _headers(names: Iterable[str]) -> dict[str, str]:
    return {re.sub(r"[\s-]+", "_", header.strip().lower()): header for header in names}


def recognise(columns: Iterable[str]) -> bool:
    names = _headers(columns).keys()
    return bool(names & set(_RUN) and names & {*_REWARD, "better_than", *_CORRECTION})


def file_mark(path: Path) -> str:
    about = path.stat()
    return digest([path.name, about.st_mtime_ns, about.st_size])


def _cells(row: Row) -> dict[str, str]:
    """A row of JSON or Parquet as a table would have it."""
    if not isinstance(row.value, dict):
        return {}
    values = {name: row.value[header] for name, header in _columns(row).items()}
    return {name: as_text(value) for name, value in values.items() if not is_missing(value)}


def _columns(row: Row) -> dict[str, str]:
    """The table's header for each thing that it gives."""
    headers = _headers(row.value)
    rewards = [headers[name] for name in _REWARD if name in headers]
    if len(rewards) > 1:
        raise InputError(
            f'{row.place} has both "{rewards[0]}" and "{rewards[1]}", and either could be the reward. '
            "Remove or rename one of those columns."
        )
    runs = [headers[name] for name in _RUN if name in headers]
    others = {name: headers[name] for name in _OTHERS if name in headers}
    others |= dict(zip(["time"], (headers[name] for name in _TIME if name in headers), strict=False))
    raters = (own for form in _RATERS for name, own in headers.items() if re.fullmatch(form, name))
    others |= dict(zip(["rater"], raters, strict=False))
    return dict(zip(["run"], runs, strict=False)) | dict(zip(["reward"], rewards, strict=False)) | others


class _Stored(NamedTuple):
    label: Label
    words: Hashable
    # 2 if it came from a table with this one's name, 1 if from another, and 0 if from none.
    nearness: int


class FeedbackReader:
    """A row like stored feedback is a duplicate, unless its giver has gone back to it since their last table.

    So that a later import can tell what tables have said, rows with no time get one that the store notes.
    """

    def __init__(
        self, store: Store, source: Source, seen: Occurrences, path: Path, redact: Redact | None
    ) -> None:
        self._store, self._source, self._seen, self._path, self._redact = store, source, seen, path, redact
        self._began = now()
        # For slots that had feedback: the last words that this file adds, and its last row if that is old.
        self._added: dict[str, Hashable] = {}
        self._returns: dict[str, Entry] = {}

    def read(self, rows: Iterable[Row]) -> Iterator[Entry | Skipped]:
        file = file_mark(self._path)
        remaining, is_new = iter(rows), not noted_files(self._store, [file])
        note_files(self._store, self._marks(self._began) if is_new else ())
        while page := list(islice(remaining, _ROWS_PER_QUERY)):
            table = list(map(_cells, page))
            ids = {_as_id(cells.get(name, "")) for cells in table for name in ("run", "better_than")}
            by_agent = any(cells.get(name) for cells in table for name in ("agent", *_CORRECTION))
            runs = find_runs(self._store, list(filter(_ID.fullmatch, ids)), calls=by_agent)
            stored = self._stored({run.id for own in runs.values() for run in own})
            for row, cells in zip(page, table, strict=True):
                try:
                    yield self._entry(row, cells, runs, stored, is_new=is_new)
                except BadRowError as error:
                    yield Skipped(row.place, str(error))
        yield from self._returns.values() if is_new else ()
        note_files(self._store, [file])

    def _marks(self, at: datetime) -> tuple[str, str]:
        """Of a table's rows, and of those of a table with this name."""
        return digest([at.timestamp()]), digest([at.timestamp(), self._path.name])

    def _stored(self, runs: Collection[str]) -> Mapping[str, list[_Stored]]:
        with self._store.database.transaction() as connection:
            labels = list(stored_labels(connection, runs))
        marks = {at: self._marks(at) for at in {one.record.created_at for one in labels}}
        noted = noted_files(self._store, [mark for own in marks.values() for mark in own])
        return grouped(
            (
                _slot(run, one),
                _Stored(one, likeness(run, one), len(noted.intersection(marks[one.created_at]))),
            )
            for run, one, _ in labels
        )

    def _entry(
        self,
        row: Row,
        cells: dict[str, str],
        runs: dict[str, list[Run]],
        stored: Mapping[str, list[_Stored]],
        *,
        is_new: bool,
    ) -> Entry:
        run = _named(cells.get("run", ""), runs)
        records = self._records(run, cells, runs, _columns(row).get("reward", ""))
        at = _moment(time := _filled(cells, "time"))
        if time and not at and not self._seen.add("unread time"):
            logger.warning(_UNREAD_TIME, row.place, time)
        given, dated = [], bool(at and is_new)
        for record in records:
            if old := self._read_before(run.id, replace(record, name=_filled(cells, "by")), at, stored):
                own, dated = replace(record, name=old.name, created_at=old.created_at), False
            else:
                own = replace(record, created_at=at or self._began)
            repeat = self._seen.add(digest([likeness(run.id, own), str(at) if dated else None]))
            given.append(Given(run.id, own, repeat))
            if not old or (not at and likeness(run.id, own) == likeness(run.id, old)):
                self._follow(row.place, given[-1], stored.get(_slot(run.id, own), []), at)
        return Entry(row.place, given=tuple(given), dated=dated)

    def _read_before(
        self, run: str, record: Label, at: datetime | None, stored: Mapping[str, list[_Stored]]
    ) -> Label | None:
        """What release 0.1 stored for such a row. It read no time, comment or scale, and only "by"."""
        words = likeness(run, record if isinstance(record, Correction) else replace(record, comment=None))
        alike = [
            one.label
            for one in stored.get(_slot(run, record), ())
            if one.words == words and not (one.nearness or getattr(one.label, "scale", None))
        ]
        alike = [one for one in alike if not at or one.created_at > at]
        place = self._seen.add(digest(["read before", words])) if alike else 0
        return alike[place] if place < len(alike) else None

    def _follow(self, place: str, given: Given, stored: Sequence[_Stored], at: datetime | None) -> None:
        """Notes whether a row that the store has differs from this table's last word, or else any table's.

        A row with a time is compared with those of that time, as an app may change a row and keep its time.
        """
        own = f"{_slot(given.run, given.record)} {at}"
        words = likeness(given.run, Cleaner(self._redact).label(given.record))
        stored = [one for one in stored if not at or one.label.created_at == at]
        self._returns.pop(own, None)
        if given.repeat >= sum(one.words == words for one in stored):
            self._added |= {own: words} if stored else {}
            return
        last = max(reversed(stored), key=lambda one: one.nearness)
        if words != self._added.get(own, last.words if last.nearness or at else words):
            again = Given(given.run, replace(given.record, created_at=at or self._began), sys.maxsize)
            self._returns[own] = Entry(place, given=(again,))

    def _records(
        self, run: Run, cells: dict[str, str], runs: dict[str, list[Run]], header: str
    ) -> list[Label]:
        reward, agent, by, source, loser, comment = (
            _filled(cells, name) for name in ("reward", "agent", "by", "source", "better_than", "comment")
        )
        if not (giver := _SOURCES.get((source or self._source).lower())):
            raise BadRowError("its source is not person, judge or function")
        lacks_redact = REDACTED in run.tags and run.team not in named and not self._redact
        if lacks_redact and any(_filled(cells, name) for name in ("comment", *_CORRECTION)):
            raise InputError(unknown_redact(run.team))
        if not by and giver == "person" and (rater := _filled(cells, "rater")):
            # The app may redact addresses with a function that no team file names.
            is_kept = "@" not in rater and Cleaner(self._redact).of(run.team).text(rater) == rater
            by = rater if is_kept and not lacks_redact else digest(rater)[:12]
        if agent and agent not in (*run.outputs, *(call.agent for call in run.calls)):
            raise BadRowError("its run has no agent of that name")
        if agent and loser:
            raise BadRowError("it names an agent, and a preference is between whole runs")
        records: list[Label] = []
        if reward:
            value, scale = _reward(reward), scale_of(reward, _filled(cells, "scale"), header)
            records.append(Feedback(value, giver, by, agent, comment=comment, scale=scale))
        if loser:
            records.append(Preference(run.id, _named(loser, runs).id, giver, by, comment=comment))
        if any(_filled(cells, name) for name in _CORRECTION):
            records.append(_correction(run, cells, giver, by))
        if not records:
            raise BadRowError("it has a comment, and no rating" if comment else "it has no feedback")
        return records


def _slot(run: str, label: Label) -> str:
    about = sorted((run, label.loser)) if isinstance(label, Preference) else [run, label.agent]
    return digest(
        [type(label).__name__, label.source, label.giver or label.name, about, getattr(label, "call", None)]
    )


def _filled(cells: dict[str, str], name: str) -> str | None:
    return cells.get(name, "").strip() or None


def _moment(cell: str | None) -> datetime | None:
    """ISO 8601 with a time of day, in UTC unless it says otherwise. Anything else leaves the rows' order."""
    with suppress(ValueError):
        if cell and ":" in cell:
            given = datetime.fromisoformat(cell)
            given = given.replace(tzinfo=given.tzinfo or UTC)
            return given if given <= now() else None
    return None


def _as_id(cell: str) -> str:
    return str(plain_id(cell.strip())).lower()


def _named(cell: str, runs: dict[str, list[Run]]) -> Run:
    found = runs.get(_as_id(cell))
    if found is None:
        raise BadRowError("it does not name a run by 8 or more characters of its id")
    if len(found) != 1:
        raise BadRowError(
            "several runs start with its id" if found else "it names a run that is not in the store"
        )
    return found[0]


def _reward(cell: str) -> float:
    if (number := typed_number(cell)) is None:
        raise BadRowError("its reward is not a number, up or down, or yes or no")
    return number


def scale_of(reward: str, stated: str | None, header: str) -> Scale | None:
    value = _reward(reward)
    is_word = not any(map(str.isdigit, reward))
    if is_word or (not stated and "thumb" in header.lower() and value in THUMB):
        return THUMB
    try:
        return checked_scale(value, stated and typed_scale(stated))
    except InputError:
        raise BadRowError("its reward is not on its scale, which is written as 1..5") from None


def _correction(run: Run, cells: dict[str, str], giver: Source, by: str | None) -> Correction:
    agent, call, labeller = (_filled(cells, name) for name in ("agent", "call", "correction_source"))
    speakers = {answer.agent for answer in answers_in(run)}
    if not call and agent is None and len(speakers) > 1:
        raise BadRowError('it corrects a run of several agents, and has no "agent"')
    if not call and not (agent in speakers if agent else speakers):
        raise BadRowError("it corrects an agent that did not answer")
    source: Any = labeller or ("person" if giver == "person" else "model")
    try:
        text = cells["correction"] if _filled(cells, "correction") else None
        answer = typed_answer(text, cells.get("correction_tool_calls"))
        return correction_of(run, answer, agent=agent, call=call, source=source, name=by)
    except UnchangedError:
        raise BadRowError("its correction is what the agent answered") from None
    except InputError as error:
        reason = str(error).replace("with --call:", 'in a column "call":').rstrip(".")
        raise BadRowError(f"its correction does not fit. {reason}") from None
