"""Dates, weekdays and times in a text, and whether one that has changed came from a clock."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
STAMP = re.compile(
    r"(?<![0-9A-Za-z])(?:"
    r"(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d{4}[年년] ?\d\d?[月월] ?\d\d?[日일]"
    rf"|{_DAY}[ -](?:of )?{_MONTH},?[ -]\d{{4}}|{_MONTH} +{_DAY}(?:,? \d{{4}})?|{_MONTH} \d{{4}})"
    rf"|(?P<weekday>(?:{'|'.join(_WEEKDAYS)})(?:(?:s|nes|rs|ur)?day)?\b))(?!\d)"
    r"|(?<![\d:])(?P<time>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm]\b)?(?:[+-]\d\d:?\d\d| \d{4}\b)?)"
)
# As in "Today is" or "Current date and time:", with nothing but other stamps after it.
# "The deadline is now" does not, and nor does "open today at".
_NAMES_THE_PRESENT = re.compile(
    r"(?i)(?:(?<![a-z])(?:(?:today|yesterday|tomorrow)(?! at\b)|(?<!\bis )(?<!\bare )now|current"
    r"|it is|it's|the (?:date|time) is)|^\W*(?:date|time)|今天|今日|现在|現在|当前|오늘|현재)"
    r"(?:[^\w.!?]|[_Ts是はの日期时间은는]|is|was|the|date|time|day|and|at|now|local|utc)*$"
)
_MASK = "\0"
_BEFORE, _AFTER, _PHRASE = 16, 8, 48
# How far from today a date may be that is reckoned from it.
_REACH = 400
_DAY_SECONDS, _SLACK = 24 * 3600, 90


class Setting(NamedTuple):
    """A stamp's kind, and the words around it in its line."""

    kind: str
    before: str
    after: str
    names_the_present: bool


def stamps_in(text: str) -> Iterator[tuple[Setting, re.Match[str]]]:
    stamps = list(STAMP.finditer(text))
    masked, removed = STAMP.sub(_MASK, text) if stamps else "", 0
    for stamp in stamps:
        at = stamp.start() - removed
        before = masked[max(at - _PHRASE, 0) : at].rpartition("\n")[2]
        after = masked[at + 1 : at + 1 + _AFTER].partition("\n")[0]
        is_present = bool(_NAMES_THE_PRESENT.search(before))
        yield Setting(str(stamp.lastgroup), before[-_BEFORE:], after, is_present), stamp
        removed += len(stamp[0]) - 1


def kept_pace(kind: str, then: str, now: str, first: datetime, second: datetime) -> bool:
    """Whether a stamp has moved as far as a clock has between these two moments."""
    on_the_wall = [(first.astimezone(zone), second.astimezone(zone)) for zone in (UTC, None)]
    if kind == "time":
        passed = (b.replace(tzinfo=None) - a.replace(tzinfo=None) for a, b in on_the_wall)
        misses = (_seconds(now) - _seconds(then) - one.total_seconds() for one in passed)
        return any((miss + _SLACK) % _DAY_SECONDS <= 2 * _SLACK for miss in misses)
    # The app may have any time zone.
    shifts = (timedelta(hours=half / 2) for half in range(-24, 29))
    days = {((first + shift).date(), (second + shift).date()) for shift in shifts}
    return any(_reads(then, a) and _reads(now, b) for a, b in days) or any(
        _are_reckoned_alike(then, now, a.date(), b.date()) for a, b in on_the_wall
    )


@lru_cache(maxsize=1000)
def _are_reckoned_alike(then: str, now: str, first: date, second: date) -> bool:
    """As "in 30 days" is. A month alone fits too many days to tell."""
    shifts = () if re.fullmatch(r"\D+\d{4}", then) else map(timedelta, range(-_REACH, _REACH))
    return any(_reads(then, first + shift) and _reads(now, second + shift) for shift in shifts)


def _reads(stamp: str, day: date) -> bool:
    """Whether it may stand for this day, in any order of its parts."""
    if not (numbers := sorted(map(int, re.findall(r"\d+", stamp)))):
        return stamp.startswith(_WEEKDAYS[day.weekday()])
    if any(month in stamp for month in _MONTHS):
        return _MONTHS[day.month - 1] in stamp and numbers in ([day.day], [day.year], [day.day, day.year])
    return numbers in (sorted([day.day, day.month, year]) for year in (day.year, day.year % 100))


def _seconds(time: str) -> int:
    hours, minutes = map(int, re.findall(r"\d+", time)[:2])
    if "m" in time.lower():
        hours = hours % 12 + 12 * ("p" in time.lower())
    return 3600 * hours + 60 * minutes
