"""`export_logs` and `to_dataset`: a store's runs as a file or a data set for other tools."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import date, datetime
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from mapl_flow.answers import is_cut_off
from mapl_flow.errors import InputError, explain_invalid, suggest
from mapl_flow.formats import call_rows, openai_rows, own, run_rows, trl_rows
from mapl_flow.formats.answer_pairs import AnswerPair, answer_pairs
from mapl_flow.formats.row_writers import (
    Columns,
    Row,
    as_dataset,
    csv_writer,
    open_text,
    replacing,
    row_writer,
)
from mapl_flow.logs import LOGGED, Logs, in_preferences
from mapl_flow.records import PARTIAL_PROMPTS, Call, Message, Origin, Run
from mapl_flow.selection import Rated, Selection, Selector
from mapl_flow.splits import HELD_OUT, is_held_out
from mapl_flow.store import Store, StoreLike, as_store
from mapl_flow.tally import counted

logger = logging.getLogger(__name__)

_AGENT = "{agent}"


@dataclass(frozen=True)
class _Format:
    takes: Literal["good answers", "rated answers", "pairs", "calls", "runs", "outputs"]
    row: Callable[[Any], Row] = dict
    # None for a format that is JSON Lines alone.
    columns: Columns | None = None
    takes_prompt: Callable[[Sequence[Message]], bool] = bool


FORMATS = {
    "sft": _Format("good answers", trl_rows.sft_row, trl_rows.SFT),
    "kto": _Format("rated answers", trl_rows.kto_row, trl_rows.KTO),
    "dpo": _Format("pairs", trl_rows.dpo_row, trl_rows.DPO),
    "openai": _Format("good answers", openai_rows.chat_row, takes_prompt=openai_rows.pairs_up),
    "openai-dpo": _Format("pairs", openai_rows.preference_row, takes_prompt=openai_rows.pairs_up),
    "parquet": _Format("calls", columns=call_rows.COLUMNS),
    "csv": _Format("outputs"),
    "runs": _Format("runs"),
}
# What a format takes if it is no training data, and so has runs of every team and origin.
_UNSELECTED = ("runs", "calls", "outputs")


class _Filters(Selection):
    team: str | None = None
    version: str | None = None
    origin: Origin | None = None
    tag: str | None = None
    since: datetime | date | None = None
    split: Literal["train", "held-out"] | None = None
    limit: int | None = Field(default=None, ge=1)


@dataclass
class Exported:
    """`files` gives the number of rows in each file, and `reasons` why `skipped` rows were left out."""

    runs: int = 0
    calls: int = 0
    preferences: int = 0
    skipped: int = 0
    files: dict[str, int] = field(default_factory=dict)
    reasons: Mapping[str, int] = field(default_factory=dict)


def export_logs(
    format: str, path: str | PathLike[str], *, store: StoreLike = None, **filters: Any
) -> Exported:
    """Write runs to a file, replaced only once it is whole. `{agent}` in `path` gives each agent one.

    The filters are the flags of `mapl-flow export`: team, agent, version, origin, tag, since, split,
    limit, select, threshold and reward_source.
    """
    kind, opened, file = _format(format), as_store(store), Path(path).expanduser()
    chosen = _checked(filters, kind, opened)
    _check_ending(format, file)
    if opened._database.file == file.resolve():
        raise InputError(f"{file} is the store itself. Choose another file.")
    logs = _logs(opened, chosen, kind)
    if kind.takes == "runs":
        with replacing(file) as partial, open_text(partial) as text:
            counts = own.write(opened, logs.read(True), text)
        return Exported(
            counts["runs"], counts["calls"], counts["preferences"], files={str(file): counts["runs"]}
        )

    result, skipped, runs = Exported(), Counter[str](), set()
    with ExitStack() as files:
        writers: dict[str, Callable[[Row], None]] = {}
        # An imported agent's name is any text, and must not choose a folder.
        for run, agent, row in _rows(format, logs, chosen, skipped):
            name = str(file).replace(_AGENT, re.sub(r"[^\w-]+", "_", agent or "team"))
            if name not in writers:
                partial = files.enter_context(replacing(Path(name)))
                writers[name] = files.enter_context(
                    csv_writer(partial)
                    if kind.takes == "outputs"
                    else row_writer(partial, kind.columns or {})
                )
            writers[name](row)
            result.files[name] = result.files.get(name, 0) + 1
            runs.add(run.id)
    rows, is_pairs = sum(result.files.values()), kind.takes == "pairs"
    result.runs, result.calls, result.preferences = len(runs), rows * (1 + is_pairs), rows * is_pairs
    if kind.takes == "outputs":
        result.calls = 0
    result.skipped, result.reasons = skipped.total(), dict(+skipped)
    return result


def to_dataset(format: str, *, store: StoreLike = None, **filters: Any) -> Any:
    """The rows of "sft", "kto", "dpo" or "parquet" as a `datasets.Dataset`. It filters as `export_logs`."""
    kind, opened = _format(format), as_store(store)
    chosen = _checked(filters, kind, opened)
    return dataset_of(format, _logs(opened, chosen, kind), chosen)


def dataset_of(format: str, logs: Logs, selection: Selection) -> Any:
    if not (columns := _format(format).columns):
        tables = [name for name, kind in FORMATS.items() if kind.columns]
        raise InputError(f'The format "{format}" is a file alone. A data set is one of: {", ".join(tables)}.')
    return as_dataset((row for _, _, row in _rows(format, logs, selection, Counter())), columns)


def _format(name: str) -> _Format:
    if name not in FORMATS:
        raise InputError(f'There is no format "{name}". {suggest(name, FORMATS)}')
    return FORMATS[name]


def endings(format: str) -> tuple[str, ...]:
    """The kinds of file that a format goes in. The first is the usual one."""
    kind = _format(format)
    own_kind = {"calls": (".parquet",), "outputs": (".csv",)}.get(kind.takes)
    return own_kind or ((".jsonl", ".parquet") if kind.columns else (".jsonl",))


def _check_ending(format: str, file: Path) -> None:
    """Any other name, such as a pipe's, gets the format's usual kind, if that is text."""
    named = re.search(r"\.(parquet|csv|tsv|xlsx?|jsonl)(\.gz)?$", file.name.lower())
    allowed = endings(format)
    fits = {*allowed, *(f"{ending}.gz" for ending in allowed if ending != ".parquet")}
    if named[0] not in fits if named else allowed[0] == ".parquet":
        raise InputError(f'The format "{format}" goes in a {" or ".join(allowed)} file.')


def _checked(filters: Mapping[str, Any], kind: _Format, store: Store) -> _Filters:
    try:
        chosen = _Filters(**filters)
    except ValidationError as error:
        key, problem = explain_invalid(error, _Filters.model_fields)
        raise InputError(f'The filter "{key}" {problem}') from None
    by_answer = ("select", "threshold")
    unused: dict[str, tuple[str, ...]] = dict.fromkeys(_UNSELECTED, ("reward_source", *by_answer))
    unused["runs"] += ("agent",)
    for key in unused.get(kind.takes, by_answer if kind.takes == "pairs" else ()):
        if getattr(chosen, key) not in (None, ()):
            raise InputError(f"--{key.replace('_', '-')} does not apply to a format that holds {kind.takes}.")
    teams = store._teams()
    if not teams:
        raise InputError(f"{store._database.name} has no runs to export.")
    if chosen.team is not None and chosen.team not in teams:
        raise InputError(
            f'{store._database.name} has no run of "{chosen.team}". {suggest(chosen.team, teams)}'
        )
    if chosen.team is None and len(teams) > 1 and kind.takes not in _UNSELECTED:
        raise InputError(f"The store has runs of several teams. Choose one with --team: {', '.join(teams)}.")
    return chosen


def _logs(store: Store, chosen: _Filters, kind: _Format) -> Logs:
    """Training data leaves out evaluations, and the replays that are in no preference, unless asked."""
    everything = bool(chosen.origin) or kind.takes in _UNSELECTED
    preferences = [] if kind.takes in _UNSELECTED else store.preferences(team=chosen.team)
    compared = in_preferences(preferences)
    since = chosen.since and datetime.fromisoformat(chosen.since.isoformat()).astimezone()
    stored: dict[str, Any] = {"team": chosen.team, "version": chosen.version, "tag": chosen.tag}
    stored["origin"] = chosen.origin if everything else (*LOGGED, "counterfactual")

    def is_wanted(run: Run) -> bool:
        return (
            (everything or run.origin in LOGGED or run.id in compared)
            and (not since or run.started_at >= since)
            and (not chosen.split or is_held_out(run, HELD_OUT) == (chosen.split == "held-out"))
        )

    trained_on: set[str] = set()
    if chosen.split == "held-out":
        logged = store.runs(team=chosen.team, origin=LOGGED, calls=False)
        trained_on = {run.input for run in logged if not is_held_out(run, HELD_OUT)}

    def read(calls: bool) -> Iterator[Run]:
        runs = store.runs(**stored, calls=calls, newest_first=bool(chosen.limit))
        return islice((run for run in runs if is_wanted(run) and run.input not in trained_on), chosen.limit)

    if next(read(False), None) is None:
        raise InputError(f"No run in {store._database.name} matches these filters.")
    return Logs(read, preferences, store.run)


def _rows(
    format: str, logs: Logs, selection: Selection, skipped: Counter[str]
) -> Iterator[tuple[Run, str, Row]]:
    """Each row, with its run and its agent. Raises InputError at the end if there was none."""
    kind, found = FORMATS[format], False
    selector = None if kind.takes in _UNSELECTED else Selector(logs, selection)
    for row in _answer_rows(kind, logs, selector, skipped) if selector else _flat_rows(kind, logs, selection):
        found = True
        yield row
    left_out = "".join(f" {counted(n, 'row')} left out, as {why}." for why, n in (+skipped).items())
    rule = selector.explain() if selector and kind.takes != "pairs" else ""
    if not found:
        agents = sorted({call.agent for run in islice(logs.read(True), 200) for call in run.calls})
        if agents and (unknown := [name for name in selection.agent if name not in agents]):
            rule = f'The agent "{unknown[0]}" is not in the first runs. {suggest(unknown[0], agents)}'
        how = "Pairs come from corrections, preferences, repeated tasks and: mapl-flow branch"
        how *= kind.takes == "pairs"
        raise InputError(f"These runs have no {kind.takes} to export.{left_out} {rule or how}".rstrip())
    if rule:
        logger.info("%s", rule)
    if left_out:
        logger.warning("%s", left_out.strip())


def _flat_rows(kind: _Format, logs: Logs, selection: Selection) -> Iterator[tuple[Run, str, Row]]:
    for run in logs.read(kind.takes == "calls"):
        for row in (
            call_rows.call_rows(run) if kind.takes == "calls" else run_rows.run_rows(run, selection.agent)
        ):
            if not selection.agent or row["agent"] in selection.agent:
                yield run, row["agent"], row


def _answer_rows(
    kind: _Format, logs: Logs, selector: Selector, skipped: Counter[str]
) -> Iterator[tuple[Run, str, Row]]:
    found: Iterator[tuple[AnswerPair | Rated, Call, bool]]
    if kind.takes == "pairs":
        found = ((pair, pair.chosen, True) for pair in answer_pairs(logs, selector, skipped))
    else:
        found = (
            (one, one.call, one.good) for one in selector.rated() if one.good or kind.takes == "rated answers"
        )
    for item, call, good in found:
        if good and is_cut_off(call):
            skipped["a good answer was cut off, and a trainer would end it as if it were whole"] += 1
        elif not call.messages or PARTIAL_PROMPTS in item.run.tags:
            skipped["the log lacks the prompt, or part of it"] += 1
        elif not kind.takes_prompt(call.messages):
            skipped["a tool call in the prompt lacks its result, or a result its call"] += 1
        else:
            yield item.run, call.agent, kind.row(item)
