"""The formats that can be exported, and the rows that each makes of some logs."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal

from mapl_flow.core.answers import is_cut_off
from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.records import Call, Message, Run
from mapl_flow.core.sources import Edits, source_of
from mapl_flow.core.tally import counted
from mapl_flow.data import run_sheet
from mapl_flow.data.exporters import call_rows, openai_rows, trl_rows
from mapl_flow.data.exporters.row_writers import Columns, Row
from mapl_flow.data.feedback.groups import group_runs
from mapl_flow.data.feedback.logs import Logs, has_prompt, in_preferences, with_outages
from mapl_flow.data.feedback.pairs import (
    PAIRS_PER_TASK,
    AnswerPair,
    Pair,
    answer_pairs,
    pairs_by_task,
    whole_pairs,
)
from mapl_flow.data.feedback.selection import Rated, Selection, Selector

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Format:
    takes: Literal["good answers", "rated answers", "pairs", "calls", "runs", "outputs"]
    row: Callable[[Any], Row] = dict
    # None for a format that is JSON Lines alone.
    columns: Columns | None = None
    takes_prompt: Callable[[Sequence[Message]], bool] = bool


FORMATS = {
    "sft": Format("good answers", trl_rows.sft_row, trl_rows.SFT),
    "kto": Format("rated answers", trl_rows.kto_row, trl_rows.KTO),
    "dpo": Format("pairs", trl_rows.dpo_row, trl_rows.DPO),
    "openai": Format("good answers", openai_rows.chat_row, takes_prompt=openai_rows.pairs_up),
    "openai-dpo": Format("pairs", openai_rows.preference_row, takes_prompt=openai_rows.pairs_up),
    "parquet": Format("calls", columns=call_rows.COLUMNS),
    "csv": Format("outputs"),
    "runs": Format("runs"),
}
# What a format takes if it is no training data, and so has runs of every team and origin.
UNSELECTED = ("runs", "calls", "outputs")


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise InputError(f'There is no format "{name}". {suggest(name, FORMATS)}')
    return FORMATS[name]


def rows_of(
    format: str, logs: Logs, selection: Selection, skipped: Counter[str], pairs_per_task: int | None = None
) -> Iterator[tuple[Run, str, Row]]:
    """Each row, with its run and its agent. Raises InputError at the end if there was none."""
    kind, found = FORMATS[format], False
    selector = None
    if kind.takes in UNSELECTED:
        rows = _flat_rows(kind, logs, selection)
    elif kind.takes == "pairs":
        pairs = _pairs_in(logs, selection.reward_source, pairs_per_task or PAIRS_PER_TASK)
        rows = (row for one in whole_pairs(pairs, logs) for row in _pair_rows(kind, one, selection, skipped))
    else:
        selector = Selector(logs, selection)
        rated = (one for one in selector.rated() if one.good or kind.takes == "rated answers")
        rows = _answer_rows(kind, ((one, one.call, one.good) for one in rated), skipped)
    for row in rows:
        found = True
        yield row
    left_out = "".join(f" {counted(n, 'row')} left out, as {why}." for why, n in (+skipped).items())
    rule = selector.explain() if selector else ""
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


def _flat_rows(kind: Format, logs: Logs, selection: Selection) -> Iterator[tuple[Run, str, Row]]:
    for run in logs.read(kind.takes == "calls"):
        for row in (
            call_rows.call_rows(run) if kind.takes == "calls" else run_sheet.run_rows(run, selection.agent)
        ):
            if not selection.agent or row["agent"] in selection.agent:
                yield run, row["agent"], row


def _pairs_in(logs: Logs, source: str | None, per_task: int) -> Iterable[Pair]:
    compared = in_preferences(logs.preferences)
    outdated = Edits(logs.for_rules(), logs.preferences).outdated(source)
    # Most of a large log has no feedback, and need not be held in memory.
    rated = (
        r for r in logs.read(False) if r.feedback or r.corrections or r.id in compared or r.status == "failed"
    )
    runs = with_outages(rated, logs.whole)
    scored = [replace(r, feedback=tuple(f for f in r.feedback if source_of(f) not in outdated)) for r in runs]
    groups, _ = group_runs(scored, source)
    stated = [one for one in logs.preferences if source_of(one) not in outdated]
    return chain(*pairs_by_task(runs, groups, stated, per_task, source=source).values())


def _pair_rows(
    kind: Format, pair: Pair, selection: Selection, skipped: Counter[str]
) -> Iterator[tuple[Run, str, Row]]:
    own = [one for one in answer_pairs(pair) if not selection.agent or one.chosen.agent in selection.agent]
    skipped["no agent was asked the same in both runs and answered differently"] += not own
    return _answer_rows(kind, ((one, one.chosen, True) for one in own), skipped)


def _answer_rows(
    kind: Format, found: Iterable[tuple[AnswerPair | Rated, Call, bool]], skipped: Counter[str]
) -> Iterator[tuple[Run, str, Row]]:
    """Each of `found` has the answer that is to be learned or unlearned, and whether that is good."""
    for item, call, good in found:
        if good and is_cut_off(call):
            skipped["a good answer was cut off, and a trainer would end it as if it were whole"] += 1
        elif not has_prompt(item.run, call):
            skipped["the log lacks the prompt, or part of it"] += 1
        elif not kind.takes_prompt(call.messages):
            skipped["a tool call in the prompt lacks its result, or a result its call"] += 1
        else:
            yield item.run, call.agent, kind.row(item)
