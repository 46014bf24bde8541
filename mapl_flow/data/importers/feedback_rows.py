"""Feedback from a table, by run id: rewards, thumbs, preferences and corrections."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from mapl_flow.core.answers import answers_in
from mapl_flow.core.corrections import UnchangedError, correction_of, typed_answer
from mapl_flow.core.errors import InputError
from mapl_flow.core.grouping import grouped
from mapl_flow.core.holding import slot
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
from mapl_flow.core.redaction import Cleaner
from mapl_flow.core.scales import checked_scale, typed_scale
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.json_values import as_text, is_missing
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import BadRowError, Skipped
from mapl_flow.data.readers.typed_numbers import typed_number
from mapl_flow.store import Store
from mapl_flow.store.bulk import Entry, Given, find_runs, likeness
from mapl_flow.store.label_rows import Label
from mapl_flow.store.labels import note_file, preferences_of, was_imported

logger = logging.getLogger(__name__)

NAME = "feedback"

# A run's column is the first of these that the table has, as "id" may also number its rows.
_RUN = ("run", "run_id", "runid", "id")
_REWARD = ("reward", "score", "rating", "thumb", "thumbs")
_TIME = ("rated_at", "updated_at", "created_at", "timestamp")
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
    return dict(zip(["run"], runs, strict=False)) | dict(zip(["reward"], rewards, strict=False)) | others


@dataclass(frozen=True)
class FeedbackReader:
    store: Store
    source: Source
    seen: Occurrences
    path: Path

    def read(self, rows: Iterable[Row]) -> Iterator[Entry | Skipped]:
        about = self.path.stat()
        file = digest([self.path.name, about.st_mtime_ns, about.st_size])
        remaining, is_new = iter(rows), not was_imported(self.store, file)
        while page := list(islice(remaining, _ROWS_PER_QUERY)):
            table = list(map(_cells, page))
            ids = {_as_id(cells.get(name, "")) for cells in table for name in ("run", "better_than")}
            by_agent = any(cells.get(name) for cells in table for name in ("agent", *_CORRECTION))
            runs = find_runs(self.store, list(filter(_ID.fullmatch, ids)), calls=by_agent)
            found: list[Entry | Skipped] = []
            for row, cells in zip(page, table, strict=True):
                try:
                    run = _named(cells.get("run", ""), runs)
                    records = self._records(run, cells, runs, _columns(row).get("reward", ""))
                    at = _moment(time := _filled(cells, "time"))
                    if time and not at and not self.seen.add("unread time"):
                        logger.warning(_UNREAD_TIME, row.place, time)
                    timed = [replace(record, created_at=at) for record in records] if at else records
                    given = [self._numbered(run, record, at if is_new else None) for record in timed]
                    found.append(Entry(row.place, given=tuple(given), dated=bool(at and is_new)))
                except BadRowError as error:
                    found.append(Skipped(row.place, str(error)))
            yield from self._with_last_words(found, runs) if is_new else found
        note_file(self.store, file)

    def _with_last_words(
        self, found: list[Entry | Skipped], runs: dict[str, list[Run]]
    ) -> list[Entry | Skipped]:
        """A row like stored feedback is a duplicate, unless its giver has gone back to it."""
        by_id = {run.id: run for own in runs.values() for run in own}
        given = (
            one for entry in found if isinstance(entry, Entry) and not entry.dated for one in entry.given
        )
        again = set()
        for said in grouped((_slot(one.run, one.record), one) for one in given).values():
            run, last = by_id[said[-1].run], said[-1].record
            stated = preferences_of(self.store, run.id) if isinstance(last, Preference) else []
            labels: list[Label] = [*run.feedback, *run.corrections, *stated]
            stored = [_words(run.id, one) for one in labels if slot(one) == slot(last)]
            # What an earlier page of this file said may not be stored yet.
            was_seen = self.seen.add(_slot(run.id, last))
            is_news = stored[-len(said) :] != [_words(one.run, one.record) for one in said]
            if was_seen or (is_news and (stored or len(said) > 1)):
                again.add(id(said[-1]))
        return [
            replace(
                entry,
                given=tuple(g._replace(repeat=sys.maxsize) if id(g) in again else g for g in entry.given),
            )
            if isinstance(entry, Entry)
            else entry
            for entry in found
        ]

    def _numbered(self, run: Run, record: Label, at: datetime | None) -> Given:
        return Given(run.id, record, self.seen.add(digest([likeness(run.id, record), str(at)])))

    def _records(
        self, run: Run, cells: dict[str, str], runs: dict[str, list[Run]], header: str
    ) -> list[Label]:
        reward, agent, by, source, loser, comment = (
            _filled(cells, name) for name in ("reward", "agent", "by", "source", "better_than", "comment")
        )
        if not (giver := _SOURCES.get((source or self.source).lower())):
            raise BadRowError("its source is not person, judge or function")
        if agent and agent not in (*run.outputs, *(call.agent for call in run.calls)):
            raise BadRowError("its run has no agent of that name")
        if agent and loser:
            raise BadRowError("it names an agent, and a preference is between whole runs")
        records: list[Label] = []
        if reward:
            value, scale = _reward(reward), _scale(reward, _filled(cells, "scale"), header)
            records.append(Feedback(value, giver, by, agent, comment=comment, scale=scale))
        if loser:
            records.append(Preference(run.id, _named(loser, runs).id, giver, by, comment=comment))
        if any(_filled(cells, name) for name in _CORRECTION):
            records.append(_correction(run, cells, giver))
        if not records:
            raise BadRowError("it has a comment, and no rating" if comment else "it has no feedback")
        return records


def _slot(run: str, label: Label) -> str:
    about = sorted((run, label.loser)) if isinstance(label, Preference) else [run, label.agent]
    return digest([type(label).__name__, label.source, label.name, about, getattr(label, "call", None)])


def _words(run: str, label: Label) -> object:
    """As it is stored, with any key taken out."""
    return likeness(label.winner if isinstance(label, Preference) else run, Cleaner().label(label))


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


def _scale(reward: str, stated: str | None, header: str) -> Scale | None:
    value = _reward(reward)
    is_word = not any(map(str.isdigit, reward))
    if is_word or (not stated and "thumb" in header.lower() and value in THUMB):
        return THUMB
    try:
        return checked_scale(value, stated and typed_scale(stated))
    except InputError:
        raise BadRowError("its reward is not on its scale, which is written as 1..5") from None


def _correction(run: Run, cells: dict[str, str], giver: Source) -> Correction:
    agent, by, call, labeller = (
        _filled(cells, name) for name in ("agent", "by", "call", "correction_source")
    )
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
