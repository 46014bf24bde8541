"""Our own format, which loses nothing: JSON Lines, with a whole run or a preference on each line.

    {"mapl_flow": 1, "run": {...}}
    {"mapl_flow": 1, "preference": {...}}

What was taken back has a line too, for a store that has it from an earlier file. Its key is "preference",
"reward" or "correction", and "of" is its run.

Each line has the format's version, so that files can be joined. JSON has no NaN or infinity, so such a number
is written as null, and "non_finite" lists the path to each with its value.

A line has the lowest version whose reader would read it right. Version 2 added corrections that are a model's
or a tool call. Version 3 added feedback's scale and giver, and the long lists of `shared_lists`.
"""

import json
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from datetime import datetime
from functools import cache
from itertools import chain
from typing import Any, TextIO

from mapl_flow.core.errors import InputError
from mapl_flow.core.prefixes import Prefixes
from mapl_flow.core.records import Call, Correction, Feedback, Label, Preference, Run
from mapl_flow.core.scales import checked_scale
from mapl_flow.core.text import limits
from mapl_flow.data.occurrences import Occurrences
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.data.shared_lists import ListsIn, ListsOut, MissingListError, is_shared
from mapl_flow.store import Store
from mapl_flow.store.bulk import Entry, Given, all_preferences, all_withdrawals
from mapl_flow.store.label_rows import runs_of
from mapl_flow.store.lists import heads_within

logger = logging.getLogger(__name__)

NAME = "mapl-flow"
VERSION = 3

_MARK = "mapl_flow"
_KINDS: dict[str, type] = {"preference": Preference, "reward": Feedback, "correction": Correction, "run": Run}
_TOKENS_PER_ITEM = 128
_NEEDS_EARLIER = (
    "it needs an earlier line of its conversation, which is in neither the file nor the store; "
    "import that first, or export again with filters in place of removing lines"
)
_ID = re.compile("[0-9a-f]{32}")


def write(store: Store, runs: Iterable[Run], file: TextIO) -> dict[str, int]:
    """Write whole runs, and then the preferences among them. Returns how many of each, and of calls."""
    counts = {"runs": 0, "calls": 0, "preferences": 0}
    with closing(Occurrences()) as written, closing(ListsOut()) as lists:
        for run in runs:
            if file.write(_line(_run_line(run, lists))) > limits.LONGEST + 1:
                logger.warning("Run %s is too long for import to read. To move it, use: store copy", run.id)
            written.add(run.id)
            counts["runs"] += 1
            counts["calls"] += len(run.calls)
        for preference in all_preferences(store):
            if written.count(preference.winner) and written.count(preference.loser):
                file.write(_line({_MARK: _version([preference]), "preference": preference}))
                counts["preferences"] += 1
        for run_id, label, _ in all_withdrawals(store):
            if all(map(written.count, runs_of(run_id, label))):
                kind = next(name for name, record in _KINDS.items() if isinstance(label, record))
                file.write(_line({_MARK: 3, kind: label, "of": run_id}))
    return counts


def _run_line(run: Run, lists: ListsOut) -> dict[str, Any]:
    def of_call(call: Call) -> Any:
        own = {"messages": lists.shared(call.messages), "_raw": lists.within(call.raw)}
        ids = call.prompt_ids or ()
        whole = len(ids) - len(ids) % _TOKENS_PER_ITEM
        parts = lists.shared([ids[i : i + _TOKENS_PER_ITEM] for i in range(0, whole, _TOKENS_PER_ITEM)])
        return (
            _plain(call) | own | ({"prompt_ids": parts | {"rest": ids[whole:]}} if is_shared(parts) else {})
        )

    lists.begin_line(run)
    task = _plain(run.task) | {"messages": lists.shared(run.task.messages)}
    own = {"task": task, "calls": list(map(of_call, run.calls)), "_start": lists.within(run.start)}
    line = {_MARK: _version([*run.feedback, *run.corrections]), "run": _plain(run) | own}
    return line | {_MARK: 3, "lists": lists.new} if lists.is_used else line


def _version(labels: Sequence[Label]) -> int:
    if any(one.giver or getattr(one, "scale", None) for one in labels):
        return 3
    return 2 if any(one.source == "model" or getattr(one, "tool_calls", ()) for one in labels) else 1


def _line(value: Any) -> str:
    try:
        return _ENCODER.encode(value) + "\n"
    except ValueError:
        found: list[Any] = []
        finite = _without_non_finite(json.loads(json.dumps(value, default=_plain)), [], found)
        return _ENCODER.encode(finite | {"non_finite": found}) + "\n"


def _plain(item: Any) -> Any:
    if isinstance(item, datetime):
        return item.isoformat()
    return {name: getattr(item, name) for name in _written_fields(item.__class__)}


@cache
def _written_fields(record: Any) -> list[str]:
    return [field.name for field in fields(record) if field.name != "_store"]


# It writes ASCII, which carries NUL and lone surrogates whatever the file's encoding.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_plain)


def _without_non_finite(value: Any, path: list[str | int], found: list[Any]) -> Any:
    if isinstance(value, dict):
        return {key: _without_non_finite(item, [*path, key], found) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_non_finite(item, [*path, index], found) for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        found.append([path, str(value)])
        return None
    return value


def recognise(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get(_MARK)) is int


def read(row: Row, lists: ListsIn) -> Entry | Skipped | None:
    """`lists` has those of the file's earlier lines. None is for a line that it will give again later."""
    from pydantic import ValidationError

    line = row.value
    if line[_MARK] > VERSION:
        raise InputError(
            f"{row.place} is in version {line[_MARK]} of mapl-flow's format, and this mapl-flow reads up to "
            f"version {VERSION}. Upgrade mapl-flow to read it."
        )
    try:
        _restore_non_finite(line)
    except (LookupError, TypeError, ValueError):
        return _damaged(row, "non_finite")
    kind = next((name for name in _KINDS if name in line), "run")
    try:
        record = (
            _with_lists(line, lists) if "lists" in line else _adapter(kind).validate_python(line.get(kind))
        )
    except ValidationError as error:
        return _damaged(row, ".".join([kind, *(p for p in error.errors()[0]["loc"] if isinstance(p, str))]))
    except MissingListError:
        return None if lists.put_off(row) else Skipped(row.place, _NEEDS_EARLIER)
    except (LookupError, TypeError, ValueError, AttributeError):
        return _damaged(row, "lists")
    if isinstance(record, Preference):
        return Entry(row.place, given=(Given(record.winner, record),), dated=True)
    if not isinstance(record, Run):
        given = Given(str(line.get("of")), record)
        return Entry(row.place, given=(given,), dated=True) if record.withdrawn else _damaged(row, kind)
    if field := _unsound_field(record, lists.checked):
        return _damaged(row, f"run.{field}")
    return Entry(row.place, (record,), dated=True)


def _with_lists(line: dict[str, Any], lists: ListsIn) -> Run:
    """The messages are put in last, as validating would copy a whole conversation at each of its turns."""
    for given in line["lists"]:
        lists.add(given)
    own = line["run"] | {"task": dict(line["run"]["task"]), "calls": list(map(dict, line["run"]["calls"]))}
    messages = []
    for holder in (own["task"], *own["calls"]):
        given, holder["messages"] = holder["messages"], ()
        messages.append(tuple(lists.get(given) if is_shared(given) else given))
    for call in own["calls"]:
        call["_raw"] = lists.within(call["_raw"])
        if is_shared(ids := call["prompt_ids"]):
            call["prompt_ids"] = [*chain.from_iterable(lists.get(ids)), *ids["rest"]]
    run: Run = _adapter("run").validate_python(own | {"_start": lists.within(own["_start"])})
    calls = (replace(call, messages=its) for call, its in zip(run.calls, messages[1:], strict=True))
    return replace(run, task=replace(run.task, messages=messages[0]), calls=tuple(calls))


def _damaged(row: Row, field: str) -> Skipped:
    return Skipped(row.place, f'its "{field}" is missing or damaged')


@cache
def _adapter(kind: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(_KINDS[kind])


def _restore_non_finite(line: dict[str, Any]) -> None:
    for (*path, last), number in line.get("non_finite", ()):
        holder = line
        for step in path:
            holder = holder[step]
        holder[last] = float(number)


def _unsound_field(run: Run, checked: Prefixes[bool]) -> str | None:
    """What has the right types, and would still break whatever reads the run from the store."""

    def are_messages(items: Sequence[Any]) -> bool:
        return all(checked.fold(items, lambda _, item: _is_message(item))[0])

    ids = {call.id for call in run.calls}
    numbers = [n for f in run.feedback for n in (f.value or 0, *f.metrics.values())]
    sound = {
        "id": _ID.fullmatch(run.id),
        "team": run.team.strip(),
        "task.messages": are_messages(run.task.messages),
        "calls": len(ids) == len(run.calls)
        and all(_is_call(call, ids) and are_messages(call.messages) for call in run.calls),
        "feedback": all(map(math.isfinite, numbers)) and all(map(_fits_its_scale, run.feedback)),
        "credits": all(math.isfinite(credit.value) for credit in run.credits),
        "corrections": all(_is_tool_call(made) for one in run.corrections for made in one.tool_calls),
        "blame": not run.blame or all(map(math.isfinite, (run.blame.gain or 0, *run.blame.gains.values()))),
        "app_run_ids": all(map(_ID.fullmatch, run.app_run_ids)),
        "_start": not _names_a_list(run.start),
    }
    return next((field for field, holds in sound.items() if not holds), None)


def _fits_its_scale(given: Feedback) -> bool:
    try:
        return given.scale is None or bool(
            checked_scale(given.scale[0] if given.value is None else given.value, given.scale)
        )
    except InputError:
        return False


def _is_call(call: Call, ids: set[str]) -> bool:
    options, odds = call.settings.get("options"), call.settings.get("probabilities")
    drawn = isinstance(options, list) and isinstance(odds, list) and len(options) == len(odds)
    return (
        {"model": True, "tool": bool(call.tool_calls), "choice": drawn}[call.kind]
        and ids.issuperset(call.parents)
        and all(map(_is_tool_call, call.tool_calls))
        and not _names_a_list(call.raw)
    )


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict):
        return False
    made = message.get("tool_calls", [])
    return isinstance(message.get("role"), str) and isinstance(made, list) and all(map(_is_tool_call, made))


def _is_tool_call(made: Any) -> bool:
    function = made.get("function") if isinstance(made, Mapping) else None
    return isinstance(function, Mapping) and {"name", "arguments"} <= function.keys()


def _names_a_list(value: Any) -> bool:
    """The store keeps this form for its own lists, and would look for one that is not there."""
    try:
        return value is not None and bool(list(heads_within(value)))
    except KeyError:
        return True
