"""A run's answer. Its last state also holds its question, and on a thread the answers of earlier turns."""

import json
import logging
import re
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from mapl_flow.core.errors import InputError, describe
from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.records import Call, Run, Task
from mapl_flow.runtime.recording.states import NOT_STATE, as_mapping, as_text, last_message, listed
from mapl_flow.runtime.state_codec import Decoder, encode, has_opaque, is_small

logger = logging.getLogger(__name__)

Where = str | Callable[[Any], Any] | None
# The keys of a state that a run gave no value. False marks one whose value is an earlier turn's.
Unchanged = Mapping[str, bool]

_USUAL_KEYS = ("answer", "response", "reply", "result", "report", "generation")
_FINAL_KEYS = {f"final_{key}" for key in (*_USUAL_KEYS, "output")}
ANSWER_KEYS = {"output", "structured_response", *_USUAL_KEYS, *_FINAL_KEYS}
_MISSING = 'The graph ended with no "{}", which is the team\'s output.'


class Turn:
    """A graph's state before its first node. What a node only passes on is the same object afterwards.

    A resumed run has only copies, so it is told which keys were `unchanged` when it stopped.
    """

    def __init__(self, loop: Any, unchanged: Unchanged | None) -> None:
        if unchanged is None and (loop.input is None or getattr(loop.input, "resume", None) is not None):
            # The turn began before recording did.
            unchanged = {}
        given = as_mapping(loop.input)
        given = given if isinstance(given, Mapping) else {}
        held = held_in(loop)
        held = held if unchanged is None else {key: held[key] for key in unchanged if key in held}
        self._loop, self._values, self._versions = loop, held, dict(loop.checkpoint["channel_versions"])
        self._own = unchanged or {key: key in given or key not in self._versions for key in held}
        self._messages = list(listed(held.get("messages")))
        # A node may edit these in place, and write them back.
        self._copies = {
            key: encode(value)
            for key, value in held.items()
            if key != "messages" and not isinstance(value, str)
        }

    def unchanged(self, state: Mapping[str, Any]) -> dict[str, bool]:
        return {
            key: self._own.get(key, True) for key, value in state.items() if self._is_as_before(key, value)
        }

    def _is_as_before(self, key: str, value: Any) -> bool:
        if key == "messages":
            return all(any(last is old for old in self._messages) for last in listed(value)[-1:])
        if key not in self._values or value is not self._values[key]:
            return False
        if self._loop.checkpoint["channel_versions"].get(key) == self._versions.get(key):
            return True
        return not _is_shared(value) and (key not in self._copies or encode(value) == self._copies[key])


def _is_shared(value: Any) -> bool:
    """Python has one such object for all who make it."""
    return value is None or isinstance(value, int) or (isinstance(value, str) and len(value) < 2)


def held_in(loop: Any) -> dict[str, Any]:
    own = ((key, one) for key, one in loop.channels.items() if not key.startswith(NOT_STATE))
    return {key: channel.get() for key, channel in own if channel.is_available()}


def output_of(state: Any, where: Where, task: Task, unchanged: Unchanged | None, team: str | None) -> str:
    """Raises InputError if the key or the function that a team names gives no answer.

    `unchanged` is None for what a function returned, which is no graph's state. If a `team` is given and its
    answer is in doubt, the user is asked to name it.
    """
    old = unchanged or {}
    if callable(where):
        return _by_function(state, where, old)
    state = as_mapping(state)
    if where and where != "messages":
        if not isinstance(state, Mapping) or where not in state or old.get(where) is False:
            raise InputError(_MISSING.format(where))
        return as_text(state[where])
    if not isinstance(state, Mapping):
        return as_text(state)
    new = {key: value for key, value in state.items() if key not in old}
    last = last_message(new.get("messages"))
    is_question = last and last["role"] == "user" and as_text(last.get("content")) == task.input
    said = as_text(last.get("content") or "") if last and not is_question else None
    if where:
        return said or ""
    for key in ("output", "structured_response"):
        if new.get(key) is not None:
            return as_text(new[key])
    if unchanged is None and "messages" not in state:
        return as_text(state)
    new = {key: value for key, value in new.items() if not (last and key == "messages")}
    filled = [key for key, value in new.items() if _may_answer(value, task)]
    final = [key for key in filled if key in _FINAL_KEYS]
    usual = [] if said and last and last["role"] == "assistant" else [k for k in filled if k in _USUAL_KEYS]
    if len(keys := final or usual or (filled if said is None else [])) == 1:
        return as_text(new[keys[0]])
    if said is not None or not filled:
        return said or ""
    if team:
        _ask_for_output(team, tuple(map(str, filled)))
    return as_text(new)


def is_stream(output: str) -> bool:
    """Whether a graph has returned a stream for its caller to read, and no text."""
    return bool(re.fullmatch(r'"<(\w*Stream\w*|(async_)?generator)>"', output))


def streamed(output: str, calls: Sequence[Call], streams: Collection[str]) -> str:
    """What such a stream has brought, once it is whole. `streams` are the calls that opened one, by id."""
    last = next((call for call in reversed(calls) if call.id in streams), None)
    return last.output if last and last.status == "ok" and is_stream(output) else output


def _may_answer(value: Any, task: Task) -> bool:
    """A model's answer may equal the question, but is never the same object."""
    return value is not None and value is not task.input and not (isinstance(value, str) and not value)


def _by_function(state: Any, where: Callable[[Any], Any], unchanged: Unchanged) -> str:
    try:
        answer = where(state)
    except Exception as error:
        raise InputError(f"The team's output function failed: {describe(error)}") from error
    for key in (key for key, is_given in unchanged.items() if not is_given):
        if not _is_shared(answer) and answer is as_mapping(state)[key]:
            raise InputError(_MISSING.format(key))
    return as_text(answer)


@lru_cache(maxsize=64)
def _ask_for_output(team: str, keys: tuple[str, ...]) -> None:
    logger.warning(
        'Which key holds the answer of "%s"? Its runs set %s, so their output is all of those, as JSON. '
        'Name one with "output: KEY" in the team file, or with Team(graph, output=KEY).',
        *(team, ", ".join(keys)),
    )


def end_of(
    state: Mapping[str, Any], unchanged: Unchanged, where: Where, start: Mapping[str, Any]
) -> dict[str, Any]:
    """What `with_output` needs. Only the last message is kept, as the run's calls hold the others.

    A run that has its named answer keeps only small values, in case that another is named.
    """
    values = {key: value for key, value in state.items() if key not in unchanged}
    values = {key: one for key, one in values.items() if not where or key == "messages" or is_small(one)}
    if "messages" in values:
        values["messages"] = list(listed(values["messages"])[-1:])
    own, held = encode(values), _held_at(start)
    # Of a dictionary that has grown, such as an agent's files, the start has the rest.
    dicts = (key for key in own if _is_dict(own[key]) and _is_dict(held.get(key)))
    grown = [key for key in dicts if held[key].keys() <= own[key].keys()]
    for key in grown:
        own[key] = {name: one for name, one in own[key].items() if held[key].get(name, ...) != one}
    end: dict[str, Any] = {"values": own} | ({"grown": grown} if grown else {})
    if where:
        whole = {key for key in own if key != "messages" and not has_opaque(own[key])}
        end |= {"where": _mark(where), "lacking": [str(key) for key in state if key not in whole]}
    return end


def _held_at(start: Mapping[str, Any]) -> Mapping[str, Any]:
    return next((saved["values"] for saved in start.get("checkpoints", ())), {})


def _is_dict(encoded: Any) -> bool:
    return isinstance(encoded, dict) and "$" not in encoded


def _mark(where: Where) -> str:
    code = getattr(getattr(where, "func", where), "__code__", None)
    return where if isinstance(where, str) else text_of(code).hash if code else type(where).__name__


def with_output(run: Run, where: Where) -> Run:
    """A whole run with the answer that its team's `output` names now.

    If the log does not hold that, a run keeps an answer that was named then. Any other raises InputError.
    """
    if not where or run.status != "ok" or not run.start:
        return run
    if "end" not in run.start:
        # Only a job gives a run a seed, and a job has its team.
        return _as_first_released(run, where) if run.seed is None else run
    end, decode = run.start["end"], Decoder((), {})
    if "values" not in end or end.get("where") == _mark(where):
        return run
    state = decode(end["values"])
    state |= {key: decode(_held_at(run.start)[key]) | state[key] for key in end.get("grown", ())}
    if "where" not in end:
        given = as_mapping(decode(run.start["input"]))
        state = {**(given if isinstance(given, Mapping) else {}), "messages": [], **state}
    elif callable(where):
        return _by_another_function(run, where, state, end.get("lacking", ()))
    elif where != "messages" and where in end.get("lacking", ()):
        return run
    return replace(run, output=output_of(state, where, run.task, {}, None))


def _by_another_function(run: Run, where: Where, values: dict[str, Any], lacking: Collection[str]) -> Run:
    state = _Watched(dict.fromkeys(lacking) | values)
    with suppress(InputError):
        output = output_of(state, where, run.task, {}, None)
        if state.read.isdisjoint(lacking):
            return replace(run, output=output)
    return run


class _Watched(UserDict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self.data[key]

    def __repr__(self) -> str:
        return repr(dict(self))


def _as_first_released(run: Run, where: Where) -> Run:
    """Release 0.1 kept no last state. Its output was the last message, or else the whole state as JSON."""
    with suppress(ValueError):
        if isinstance(state := json.loads(run.output), dict):
            return replace(run, output=output_of(state, where, run.task, {}, None))
    if run.output == run.input:
        raise InputError(
            f"Run {run.id[:8]} was stored without its answer. Replay it, which is free, and score that."
        )
    return run
