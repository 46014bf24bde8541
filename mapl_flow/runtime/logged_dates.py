"""A replay's prompts hold today's date, where its log holds the day of the run. This puts that day back.

Which dates come from the clock is learned from calls that no change has reached: there, nothing else can
have moved them. A date that comes from a changed answer is left alone.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from mapl_flow.core.answers import answer_text
from mapl_flow.core.grouping import grouped
from mapl_flow.core.records import Call, Run

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_STAMP = re.compile(
    r"(?<![0-9A-Za-z])(?:"
    r"(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d{4}[年년] ?\d\d?[月월] ?\d\d?[日일]"
    rf"|{_DAY}[ -](?:of )?{_MONTH},?[ -]\d{{4}}|{_MONTH} +{_DAY}(?:,? \d{{4}})?|{_MONTH} \d{{4}})"
    r"|(?P<weekday>(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:(?:s|nes|rs|ur)?day)?\b))(?!\d)"
    r"|(?<![\d:])(?P<time>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm]\b)?(?:[+-]\d\d:?\d\d| \d{4}\b)?)"
)
_MASK = "\0"
_BEFORE, _AFTER = 16, 8
_ASKED = ("messages", "tools", "tool_calls")

# A stamp's kind, and the words around it in its line.
_Setting = tuple[str, str, str]


class LoggedDates:
    def __init__(self, logged: Run) -> None:
        self._run = logged
        # By setting and present text. The time is never the same twice, so it goes by its setting alone.
        self._then: dict[tuple[_Setting, str], str] = {}
        self._at: dict[tuple[str, _Setting], str] = {}
        self._anywhere: dict[str, str] = {}
        self._meant: set[str] = set()
        self._calls_so_far: Callable[[], Iterable[Call]] = tuple
        self._day = date.today()

    @cached_property
    def _logged(self) -> set[str]:
        return {stamp for call in self._run.calls for _, stamp in _stamps(call)}

    def __bool__(self) -> bool:
        """Whether the log holds any date."""
        return bool(self._logged)

    @property
    def moved(self) -> Mapping[str, str]:
        """Each date that is put back, and what it was."""
        return {now: then for (setting, now), then in self._then.items() if now and setting[0] == "date"}

    def for_replay(self, answers: Iterable[str], calls_so_far: Callable[[], Iterable[Call]]) -> "LoggedDates":
        """A copy. Today's date is meant as it stands in a given answer, or in one that a call has got."""
        own = copy(self)
        meant = {found[0] for text in answers for found in _STAMP.finditer(text)}
        vars(own).update(
            _then=dict(self._then), _at=dict(self._at), _anywhere=dict(self._anywhere), _meant=meant
        )
        own._calls_so_far = calls_so_far  # noqa: SLF001
        return own

    def learn(self, candidates: Sequence[Call], call: Call) -> None:
        """From a call that no change has reached, and the logged ones that it may stand for."""
        if not (candidates and (present := _stamps(call))):
            return
        # Calls that start together may each have a date of their own, and take one another's addresses.
        logged = max(candidates, key=lambda c: (len({*present} & {*_stamps(c)}), c.address == call.address))
        before = grouped(_stamps(logged))
        for setting, stamps in grouped(present).items():
            if len(stamps) != len(before.get(setting, ())):
                continue
            for now, then in zip(stamps, before[setting], strict=True):
                if now != then:
                    self._then.setdefault((setting, ""), then)
                    self._then[setting, now] = self._at[logged.address, setting] = then
                    if setting[0] == "date" and now not in self._logged:
                        self._anywhere[now] = then

    def teller(self, address: str) -> Callable[[str], str]:
        """What tells a text as it would have been in the logged call at this address."""

        def retell(text: str) -> str:
            pieces, end = [], 0
            for setting, found in _found_in(text):
                pieces += [text[end : found.start()], self._stamp(address, setting, found[0])]
                end = found.end()
            return "".join([*pieces, text[end:]])

        return retell if self._then else str

    def restored(self, call: Call) -> Call:
        if not self._then:
            return call
        retell = self.teller(call.address)
        return replace(call, **{key: retold(getattr(call, key), retell) for key in _ASKED})

    def _stamp(self, address: str, setting: _Setting, now: str) -> str:
        is_ticking = now not in self._logged and (setting[0] == "time" or date.today() != self._day)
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


def retold(value: Any, retell: Callable[[str], str]) -> Any:
    """A copy of JSON's types, with each text retold."""
    if isinstance(value, dict):
        return {key: retold(item, retell) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(retold(item, retell) for item in value)
    return retell(value) if isinstance(value, str) else value


def _stamps(call: Call) -> list[tuple[_Setting, str]]:
    found: list[tuple[_Setting, str]] = []

    def note(text: str) -> str:
        found.extend((setting, stamp[0]) for setting, stamp in _found_in(text))
        return text

    retold(call.tool_calls if call.kind == "tool" else (call.messages, call.tools), note)
    return found


def _found_in(text: str) -> Iterator[tuple[_Setting, re.Match[str]]]:
    stamps = list(_STAMP.finditer(text))
    masked, removed = _STAMP.sub(_MASK, text) if stamps else "", 0
    for stamp in stamps:
        at = stamp.start() - removed
        before, after = masked[max(at - _BEFORE, 0) : at], masked[at + 1 : at + 1 + _AFTER]
        yield (str(stamp.lastgroup), before.rpartition("\n")[2], after.partition("\n")[0]), stamp
        removed += len(stamp[0]) - 1
