"""A run's answer. Its last state also holds its question, and on a thread the answers of earlier turns."""

import json
import logging
import re
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from mapl_flow.core.errors import InputError, describe
from mapl_flow.core.process.code_text import text_of
from mapl_flow.core.records import Call, Run, Task
from mapl_flow.runtime.recording.histories import encoded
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
_NOT_STORED = "Run {} was stored without {}. Replay it, which is free, and score that."
# The one key of a last state that is no mapping, such as what an entrypoint returns.
_RETURNED = "__returned__"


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


def end_of(result: Any, unchanged: Unchanged, where: Where, start: Mapping[str, Any]) -> dict[str, Any]:
    """What `with_output` needs beside the start. Of many or long messages, only the last is kept.

    A run that has its named answer keeps only small values, in case that another is named.
    """
    is_state = isinstance(result, Mapping) and all(type(key) is str and key != "$" for key in result)
    state, held = result if is_state else {_RETURNED: result}, _held_at(start)
    values = {
        k: one for k, one in state.items() if k not in unchanged or (k != "messages" and _is_empty(one))
    }
    values = {key: one for key, one in values.items() if not where or key == "messages" or is_small(one)}
    grown, lacking = [], []
    if isinstance(messages := values.get("messages"), list) and len(messages) > 1:
        before = held.get("messages") or ()
        known = len(before) if before and encoded(messages)[:-1][: len(before)] == before else 0
        if is_small(messages[known:]):
            values["messages"], grown = messages[known:], ["messages"] * bool(known)
        else:
            values["messages"], lacking = messages[-1:], ["messages"]
    own = {key: encode(one) for key, one in values.items()}
    # Of a dictionary that has grown, such as an agent's files, the start has the rest.
    for key in own:
        if _is_dict(own[key]) and _is_dict(held.get(key)) and held[key].keys() <= own[key].keys():
            own[key] = {name: one for name, one in own[key].items() if held[key].get(name, ...) != one}
            grown.append(key)
    lacking += [key for key in state if key not in own and key not in unchanged]
    more = {"grown": grown, "lacking": lacking, "where": where and _mark(where)}
    return {"values": own, "unchanged": dict(unchanged)} | {key: part for key, part in more.items() if part}


def _is_empty(value: Any) -> bool:
    """A key with a reducer starts so, and no input shows that."""
    return type(value) in (list, dict, set, str, int, float) and not value


def _held_at(start: Mapping[str, Any]) -> Mapping[str, Any]:
    return next((saved["values"] for saved in start.get("checkpoints", ())), {})


def _is_dict(logged: Any) -> bool:
    return isinstance(logged, dict) and "$" not in logged


def _mark(where: Where) -> str:
    code = getattr(getattr(where, "func", where), "__code__", None)
    return where if isinstance(where, str) else text_of(code).hash if code else type(where).__name__


def with_output(run: Run, where: Where) -> Run:
    """A whole run with the answer that its team's `output` names now.

    Raises NotLoggedError if the log lacks what that reads, and InputError if the run had no such answer.
    """
    if not where or run.status != "ok" or not run.start:
        return run
    if "end" not in run.start:
        # Only a job gives a run a seed, and a job has its team.
        return _as_first_released(run, where) if run.seed is None else run
    end = run.start["end"]
    if "values" not in end or end.get("where") == _mark(where):
        return run
    state = _LoggedState(run.start, needs_classes=callable(where))
    unchanged = {key: is_given for key, is_given in state.unchanged.items() if state.holds(key)}
    given: Any = state
    try:
        if _RETURNED in state:
            given = state[_RETURNED]
        elif where == "messages":
            given = {where: Decoder((), {})(end["values"].get(where))}
        elif callable(where) and all(map(state.holds, state)):
            given = dict(state)
        return replace(run, output=output_of(given, where, run.task, unchanged, None))
    except _Lacking as part:
        raise NotLoggedError(_NOT_STORED.format(run.id[:8], f"{part}, which the output reads")) from None
    except InputError as error:
        # The function may have failed only because it was given no real dictionary or list.
        if callable(where) and (given is state or state.lacking):
            raise NotLoggedError(f"{error} {_NOT_STORED.format(run.id[:8], 'its whole state')}") from error
        raise


class NotLoggedError(InputError):
    """A run's answer cannot be known, which is no fault of its team."""


class _Lacking(BaseException):
    """It passes any `except Exception` of the app's function."""


class _LoggedState(UserDict[str, Any]):
    """A run's last state. To read what the log lacks of it raises."""

    def __init__(self, start: Mapping[str, Any], *, needs_classes: bool) -> None:
        end, held = start["end"], _held_at(start)
        given = start["input"] if isinstance(start["input"], dict) else {}
        given = given.get("fields", {}) if "$" in given else given
        logged = dict(end["values"])
        for key in end.get("grown", ()):
            logged[key] = held[key] + logged[key] if key == "messages" else held[key] | logged[key]
        # An end that does not tell what was unchanged has only the last message.
        self.unchanged: Unchanged = end.get("unchanged", dict.fromkeys(given.keys() - logged.keys(), True))
        self.lacking = [
            *end.get("lacking", ()),
            *({"messages"} & logged.keys() if "unchanged" not in end else ()),
        ]
        for key, is_given in self.unchanged.items():
            source = given if is_given else held
            # A reducer may have made something else of what it was given.
            is_merged = is_given and (key == "messages" or (key in held and type(given.get(key)) is not str))
            if key in source and not is_merged:
                logged.setdefault(key, source[key])
        self._logged, self._needs_classes = logged, needs_classes
        self.data = dict.fromkeys([*logged, *self.lacking, *self.unchanged], ...)

    def holds(self, key: str) -> bool:
        with suppress(_Lacking):
            return self[key] is not ...
        return False

    def __getitem__(self, key: str) -> Any:
        if self.data[key] is ...:
            decode = Decoder((), {})
            value = decode(logged := self._logged.get(key))
            if key not in self._logged or has_opaque(logged) or (decode.missing and self._needs_classes):
                raise _Lacking(f'"{key}"')
            self.data[key] = _LastOnly(value) if key == "messages" and key in self.lacking else value
        return self.data[key]

    def __repr__(self) -> str:
        return repr(dict(self))


class _LastOnly(list[Any]):
    def _lack(self, *_: Any) -> Any:
        raise _Lacking("its earlier messages")

    __iter__ = __len__ = __contains__ = __add__ = __radd__ = __repr__ = copy = _lack

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if index in (-1, slice(-1, None)) else self._lack()

    def __reversed__(self) -> Iterator[Any]:
        yield self[-1]
        self._lack()


def _as_first_released(run: Run, where: Where) -> Run:
    """Release 0.1 kept no last state. Its output was the last message, or else the whole state as JSON."""
    with suppress(ValueError):
        if isinstance(state := json.loads(run.output), dict):
            return replace(run, output=output_of(state, where, run.task, {}, None))
    if run.output == run.input:
        raise NotLoggedError(_NOT_STORED.format(run.id[:8], "its answer"))
    return run
