"""Feedback from a table, by run id: rewards, thumbs, preferences and corrections."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, get_args

from mapl_flow.core.answers import answers_in
from mapl_flow.core.corrections import UnchangedError, correction_of, typed_answer
from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Correction, Feedback, Preference, Run, Source, digest, plain_id
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.json_values import as_text, is_missing
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import BadRowError, Skipped
from mapl_flow.data.readers.typed_numbers import typed_number
from mapl_flow.store import Store
from mapl_flow.store.bulk import Entry, Given, find_runs, likeness
from mapl_flow.store.label_rows import Label

NAME = "feedback"

# A run's column is the first of these that the table has, as "id" may also number its rows.
_RUN = ("run", "run_id", "runid", "id")
_REWARD = ("reward", "score", "rating", "thumb", "thumbs")
_CORRECTION = ("correction", "correction_tool_calls")
_OTHERS = ("agent", "by", "source", "better_than", "comment", "call", "correction_source", *_CORRECTION)
# As many as `runs list` shows. With fewer, a row's number could pass for the start of some run's id.
_ID = re.compile("[0-9a-f]{8,32}")
_ROWS_PER_QUERY = 500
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
    return dict(zip(["run"], runs, strict=False)) | dict(zip(["reward"], rewards, strict=False)) | others


@dataclass(frozen=True)
class FeedbackReader:
    store: Store
    source: Source
    seen: Occurrences

    def read(self, rows: Iterable[Row]) -> Iterator[Entry | Skipped]:
        remaining = iter(rows)
        while page := list(islice(remaining, _ROWS_PER_QUERY)):
            table = list(map(_cells, page))
            ids = {_as_id(cells.get(name, "")) for cells in table for name in ("run", "better_than")}
            by_agent = any(cells.get(name) for cells in table for name in ("agent", *_CORRECTION))
            runs = find_runs(self.store, list(filter(_ID.fullmatch, ids)), calls=by_agent)
            for row, cells in zip(page, table, strict=True):
                try:
                    run = _named(cells.get("run", ""), runs)
                    given = [self._numbered(run, record) for record in self._records(run, cells, runs)]
                    yield Entry(row.place, given=tuple(given))
                except BadRowError as error:
                    yield Skipped(row.place, str(error))

    def _numbered(self, run: Run, record: Label) -> Given:
        return Given(run.id, record, self.seen.add(digest(likeness(run.id, record))))

    def _records(self, run: Run, cells: dict[str, str], runs: dict[str, list[Run]]) -> list[Label]:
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
            records.append(Feedback(_reward(reward), giver, by, agent, comment=comment))
        if loser:
            records.append(Preference(run.id, _named(loser, runs).id, giver, by, comment=comment))
        if any(_filled(cells, name) for name in _CORRECTION):
            records.append(_correction(run, cells, giver))
        if not records:
            raise BadRowError("it has a comment, and no rating" if comment else "it has no feedback")
        return records


def _filled(cells: dict[str, str], name: str) -> str | None:
    return cells.get(name, "").strip() or None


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
