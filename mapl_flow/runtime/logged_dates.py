"""A replay's prompts hold today's date, where its log holds the day of the run. This puts that day back.

Which dates come from the clock is learned from calls that no change has reached. A date that comes from a
changed answer is left alone, and so is one that somebody has edited.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from datetime import date, datetime
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

from mapl_flow.core.answers import answer_text
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Call, Run
from mapl_flow.runtime.stamps import (
    STAMP,
    Reading,
    Setting,
    as_heard,
    is_the_clocks,
    passage_of,
    stamps_in,
    states_several_days,
)

_ASKED = ("messages", "tools", "tool_calls")


class LoggedDates:
    def __init__(self, logged: Run, rehearsed: Sequence[Call] = ()) -> None:
        self._run = logged
        self._rehearsed_several_days = bool(rehearsed and self) and states_several_days(
            chain.from_iterable(map(_stamps, rehearsed))
        )
        # By setting and present text. The time is never the same twice, so it goes by its setting alone.
        self._then: dict[tuple[Setting, str], str] = {}
        self._at: dict[tuple[str, Setting], str] = {}
        self._anywhere: dict[str, str] = {}
        # For each passage that was compared with the log: whether its stamp stays as it is.
        self._stays: dict[tuple[str, ...], bool] = {}
        self._meant: set[str] = set()
        # By agent, then and now: a stamp that is put back for its words alone, as the clocks do not show it.
        self.assumed: dict[str, tuple[str, str]] = {}
        self._calls_so_far: Callable[[], Iterable[Call]] = tuple
        self._day = date.today()

    @cached_property
    def _past(self) -> dict[str, list[tuple[Setting, str]]]:
        """By each logged call's id."""
        return {call.id: _stamps(call) for call in self._run.calls}

    @cached_property
    def _logged(self) -> dict[str, datetime]:
        """Each stamp, and when a call first held it."""
        return {stamp: call.started_at for call in self._run.calls[::-1] for _, stamp in self._past[call.id]}

    @cached_property
    def _has_several_days(self) -> bool:
        return self._rehearsed_several_days or states_several_days(chain.from_iterable(self._past.values()))

    def __bool__(self) -> bool:
        """Whether the log holds any date."""
        return bool(self._logged)

    def for_replay(self, answers: Iterable[str], calls_so_far: Callable[[], Iterable[Call]]) -> "LoggedDates":
        """A copy. Today's date is meant as it stands in a given answer, or in one that a call has got."""
        own = copy(self)
        meant = {found[0] for text in answers for found in STAMP.finditer(text)}
        learned = {
            name: dict(vars(self)[name]) for name in ("_then", "_at", "_anywhere", "_stays", "assumed")
        }
        vars(own).update(learned, _meant=meant)
        own._calls_so_far = calls_so_far  # noqa: SLF001
        return own

    def learn(self, candidates: Sequence[Call], call: Call, normalize: Callable[[str], str] | None) -> None:
        """From a call that no change has reached, and the logged ones that it may stand for."""
        if not (candidates and (matches := _found(call))):
            return
        present = [(setting, stamp[0]) for setting, stamp in matches]
        logged = self._likeliest(candidates, call.address, {one for one in present if one[1] in self._logged})
        before, found = _with_their_days(self._past[logged.id]), grouped(matches)
        several = self._has_several_days or states_several_days(present)
        answered = _answered_texts(call)
        for setting, stamps in _with_their_days(present).items():
            if len(stamps) != len(before.get(setting, ())):
                continue
            for (now, day), (then, its_day), one in zip(stamps, before[setting], found[setting], strict=True):
                # The clock may have been read for this call, for an earlier one, or when the run began.
                moments = (logged.started_at, self._logged[then], self._run.started_at)
                olds, new = [Reading(then, its_day, at) for at in moments], Reading(now, day, call.started_at)
                is_sure = now != then and (
                    (normalize and _says_the_same(normalize, setting, then, now))
                    # Where both show the clock, the app's texts need not be searched.
                    or _has_ticked(setting.doubted(), olds, new)
                )
                is_in_doubt = several or one.string in answered
                if is_sure or (
                    now != then and _has_ticked(as_heard(setting, one, is_in_doubt=is_in_doubt), olds, new)
                ):
                    # A weekday or a time goes by the date beside it.
                    if not (is_sure or setting.date_at):
                        self.assumed.setdefault(logged.agent, (then, now))
                    self._then.setdefault((setting, ""), then)
                    self._then[setting, now] = self._at[logged.address, setting] = then
                    if setting.kind == "date" and now not in self._logged:
                        self._anywhere[now] = then
                    self._stays[passage_of(one)] = False
                else:
                    self._stays.setdefault(passage_of(one), True)

    def _likeliest(self, candidates: Sequence[Call], address: str, kept: set[tuple[Setting, str]]) -> Call:
        """Calls that start together may each have a date of their own, and take one another's addresses."""
        own = next((one for one in candidates if one.address == address), None)
        if own and kept.issubset(self._past[own.id]):
            return own
        return max(candidates, key=lambda one: (len(kept.intersection(self._past[one.id])), one is own))

    def teller(self, address: str) -> Callable[[str], str]:
        """What tells a text as it would have been in the logged call at this address."""

        def retell(text: str) -> str:
            pieces, end = [], 0
            for setting, found in stamps_in(text):
                if not self._stays.get(passage_of(found)):
                    pieces += [text[end : found.start()], self._stamp(address, setting, found[0])]
                    end = found.end()
            return "".join([*pieces, text[end:]])

        return retell if self._then else str

    def restored(self, call: Call) -> Call:
        if not self._then:
            return call
        retell = self.teller(call.address)
        return replace(call, **{key: retold(getattr(call, key), retell) for key in _ASKED})

    def _stamp(self, address: str, setting: Setting, now: str) -> str:
        is_ticking = now not in self._logged and (setting.kind == "time" or date.today() != self._day)
        if is_ticking and (setting, "") in self._then:
            return self._at.get((address, setting), self._then[setting, ""])
        return self._then.get((setting, now)) or (now if self._is_meant(now) else self._anywhere[now])

    def _is_meant(self, stamp: str) -> bool:
        """The logged day's "tomorrow" may well be today."""
        if stamp in self._anywhere and stamp not in self._meant:
            ended = (call for call in self._calls_so_far() if call.status == "ok")
            if not any(stamp in (answer_text(c) if c.kind == "model" else c.output) for c in ended):
                return False
            self._meant.add(stamp)
        return True


def _with_their_days(stamps: Sequence[tuple[Setting, str]]) -> dict[Setting, list[tuple[str, str]]]:
    return grouped((one, (stamp, stamps[at + one.date_at][1])) for at, (one, stamp) in enumerate(stamps))


def _answered_texts(call: Call) -> set[str]:
    """Those of the user's messages that the prompt itself answers, as it does a few-shot example."""
    pairs = pairwise(call.messages)
    asked = [
        a for a, b in pairs if (a["role"], b["role"]) == ("user", "assistant") and not b.get("tool_calls")
    ]
    return {stamp.string for _, stamp in _found_in(asked)}


def _has_ticked(setting: Setting, olds: Sequence[Reading], new: Reading) -> bool:
    return any(is_the_clocks(setting, old, new) for old in olds)


def _says_the_same(normalize: Callable[[str], str], setting: Setting, *stamps: str) -> bool:
    return len({normalize(f"{setting.before}{stamp}{setting.after}") for stamp in stamps}) == 1


def retold(value: Any, retell: Callable[[str], str]) -> Any:
    """A copy of JSON's types, with each text retold."""
    if isinstance(value, dict):
        return {key: retold(item, retell) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(retold(item, retell) for item in value)
    return retell(value) if isinstance(value, str) else value


def _stamps(call: Call) -> list[tuple[Setting, str]]:
    return [(setting, stamp[0]) for setting, stamp in _found(call)]


def _found(call: Call) -> list[tuple[Setting, re.Match[str]]]:
    return _found_in(call.tool_calls if call.kind == "tool" else (call.messages, call.tools))


def _found_in(value: Any) -> list[tuple[Setting, re.Match[str]]]:
    found: list[tuple[Setting, re.Match[str]]] = []

    def note(text: str) -> str:
        found.extend(stamps_in(text))
        return text

    retold(value, note)
    return found
