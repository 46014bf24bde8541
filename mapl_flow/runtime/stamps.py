"""Dates, weekdays and times in a text, and whether one that has changed came from a clock."""

import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta, timezone, tzinfo
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from mapl_flow.core.process.written_texts import texts_with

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
_UP_TO_THE_STAMP = (
    r"(?:\0 on|[^\w.!?]|[_Ts是はの日期时间은는]|is|was|the|date|time|day|and|at|now|local|utc)*$"
)
# As in "Today is" or "Current date and time:", with nothing but other stamps after it.
# "The deadline is now" does not, and nor does "open today at".
_NAMES_THE_PRESENT = re.compile(
    r"(?i)(?:(?<![a-z])(?:(?P<day>today|yesterday|tomorrow)(?! at\b)|(?<!\bis )(?<!\bare )now|current"
    r"|it is|it's|the (?:date|time) is)|今天|今日|现在|現在|当前|오늘|현재)" + _UP_TO_THE_STAMP
)
# These open a sentence, and say nothing but which day it is. "The sale ends today," does not.
# Nor do "Deadline: today," or "Deadline (current):", or "now" in "It was May 1, now May 8".
_STATES_THE_DAY = re.compile(
    r"(?i)(?:^|[.!?:;,(\[{>\u3002\uff0c]|\band)[\W_]*(?:the )?"
    r"(?:(?:today|now)(?=[\"'*`]* ?[:=>])"
    r"|(?:today(?:['\u2019]?s)?|now|current)(?=[ _(-]*(?:is|date|time|day|local|utc))"
    r"|今天|今日|现在|現在|当前|오늘|현재)" + _UP_TO_THE_STAMP
)
_BARE_LABEL = re.compile(r"(?i)^\W*(?:date|time)" + _UP_TO_THE_STAMP)
_EXAMPLE = re.compile(r"(?i)example(?!\.\w)|\be\.g\.|for instance|few.shot|例|예시")
_QUESTION = re.compile(r"(?i)[^\w\n]*(?:Q|question|input) ?\d*:")
_ANSWER = re.compile(r"(?im)^[^\w\n]*(?:A|answer|output|response|assistant|AI) ?\d*:[ \t]*\S")
_PLACEHOLDER = re.compile(r"\$?\{+[\w\s.:%|()'-]*\}+|%(?:\(\w+\)|-)?[A-Za-z]|\$[A-Za-z_]+")
_DAYS_AHEAD = {"yesterday": -1, "tomorrow": 1}
_UPTIME_DAYS = 90
_MASK = "\0"
_BEFORE, _AFTER, _PHRASE, _PASSAGE = 16, 8, 48, 200
# In seconds: how far a time in whole minutes may be behind its call's, and how far ahead.
_DAY_SECONDS, _EARLIER, _LATER = 24 * 3600, 150, 30


class Setting(NamedTuple):
    """A stamp's kind, and the words around it in its line. `days_ahead` is 1 after "Tomorrow is".

    `date_at` is -1 or 1 if the stamp just before or after it is a date, and otherwise 0.
    """

    kind: str
    before: str
    after: str
    names_the_present: bool
    states_the_day: bool
    has_a_bare_label: bool
    days_ahead: int
    date_at: int

    def doubted(self) -> "Setting":
        """Its words may be an example's, so they count for no more than a bare label."""
        is_labelled = self.has_a_bare_label or self.names_the_present
        return self._replace(names_the_present=False, states_the_day=False, has_a_bare_label=is_labelled)


class Reading(NamedTuple):
    """A stamp, the date beside it or else itself again, and when it was sent."""

    stamp: str
    day: str
    moment: datetime


def stamps_in(text: str) -> Iterator[tuple[Setting, re.Match[str]]]:
    stamps = list(STAMP.finditer(text))
    masked, removed = STAMP.sub(_MASK, text) if stamps else "", 0
    dates = {place for place, stamp in enumerate(stamps) if stamp["date"]}
    for place, stamp in enumerate(stamps):
        at = stamp.start() - removed
        before = masked[max(at - _PHRASE, 0) : at].rpartition("\n")[2]
        after = masked[at + 1 : at + 1 + _AFTER].partition("\n")[0]
        words, is_bare = _NAMES_THE_PRESENT.search(before), bool(_BARE_LABEL.search(before))
        ahead = _DAYS_AHEAD.get((words["day"] or "").lower(), 0) if words else 0
        touches = {-1: re.search(r"\0(?:\W|T|at)*$", before), 1: re.match(r"(?:\W|on)*\0", after)}
        sides = (side for side in touches if touches[side] and place + side in dates)
        date_at = 0 if place in dates else next(sides, 0)
        kind = str(stamp.lastgroup)
        # Only the first date after such words is the day.
        said, day = _STATES_THE_DAY.search(before), place + date_at
        states = day in dates and bool(said and dates.isdisjoint(range(place - said[0].count(_MASK), day)))
        yield Setting(kind, before[-_BEFORE:], after, bool(words), states, is_bare, ahead, date_at), stamp
        removed += len(stamp[0]) - 1


def as_heard(setting: Setting, stamp: re.Match[str], *, is_in_doubt: bool) -> Setting:
    """With only the weight that its words keep, if they may be an example's."""
    text, at = stamp.string, stamp.start()
    before, after = text[:at].rpartition("\n")[2], text[at:].partition("\n")[0]
    if not setting.names_the_present or _EXAMPLE.search(text, at - _PASSAGE, at) or _QUESTION.match(before):
        return setting.doubted()
    said = _NAMES_THE_PRESENT.search(STAMP.sub(_MASK, before[-_PASSAGE:]))
    words = re.sub(r"\W*(\0.*)?$", "", said[0]) if said else ""
    if not (words and (templates := _lines_that_fill_in(words))):
        return setting.doubted()
    # Up to its date, as the time differs with each call.
    statement = (before + after)[before.rfind(words) :][:_PASSAGE]
    day = next((one for one in STAMP.finditer(statement) if one["date"]), None) or STAMP.search(statement)
    if not day or _is_spelled_out(statement[: day.end()]):
        return setting.doubted()
    is_filled_in = any(fnmatchcase(_bare(before + after), one) for one in templates)
    is_in_doubt |= bool(_EXAMPLE.search(text, 0, at) or _ANSWER.search(text, at))
    return setting if is_filled_in and not is_in_doubt else setting._replace(states_the_day=False)


def states_several_days(stamps: Iterable[tuple[Setting, str]]) -> bool:
    """One day may come in several forms, also without its year."""
    days = [
        {int(number) % 100 for number in re.findall(r"\d+", stamp)}
        | {at for at, month in enumerate(_MONTHS, 1) if month in stamp}
        for stamp in {stamp for setting, stamp in stamps if setting.states_the_day and setting.kind == "date"}
    ]
    fullest = max(days, key=len, default=set())
    return not all(day <= fullest for day in days)


@lru_cache(maxsize=1000)
def _is_spelled_out(statement: str) -> bool:
    pattern = re.compile(r"\s+".join(map(re.escape, statement.split())) + r"(?!\d)")
    return any(map(pattern.search, texts_with(re.split(r"\W", statement)[0])))


@lru_cache(maxsize=1000)
def _lines_that_fill_in(words: str) -> set[str]:
    """The app's lines that have a placeholder after these words. Any other placeholder becomes `*`."""
    filled = re.compile(rf"({re.escape(words)})[^\w.!?\0]*\0(?:[^\w\0]|\b(?:at|on|T)\b)*")
    found = set()
    for text in texts_with(re.split(r"\W", words)[0]):
        for line in (_PLACEHOLDER.sub(_MASK, one) for one in text.splitlines() if words in one):
            if filled.search(line):
                # In YAML or JSON, a key comes first.
                forms = (line, re.sub(r"^\W*\w+\W?\s?[:=]", "", line))
                own = (filled.sub(r"\1 ", one) for one in forms if words in one)
                found |= {"*".join(map(_bare, one.split(_MASK))) for one in own}
    return found


def _bare(text: str) -> str:
    """Its words, without its stamps and what joins those."""
    return re.sub(r"\b(?:at|on|T|Z)\b|\W", "", STAMP.sub(" ", text))


def passage_of(stamp: re.Match[str]) -> tuple[str, ...]:
    """It tells an example's stamp from the real one, which often has the same setting."""
    text, (start, end) = stamp.string, stamp.span()
    around = text[max(start - _PHRASE, 0) : start], text[end : end + _PHRASE]
    return stamp[0], *(re.sub(r"\d", "", side) for side in around)


def is_the_clocks(setting: Setting, then: Reading, now: Reading) -> bool:
    """Whether both show their moments in one time zone. After words for the present, one may be older.

    It is not enough that a stamp has moved as far as the clock, as an edit may have moved it so too.
    """
    # That is the run's day, however the app came by it: at its start, from a setting or by a simulated clock.
    if setting.states_the_day:
        return True
    # An edit of a weekday or a month would often fit by chance.
    is_vague = setting.kind == "weekday" or re.fullmatch(r"\D+\d{4}", then.stamp)
    if is_vague and not (setting.names_the_present or setting.has_a_bare_label or setting.date_at):
        return False
    ahead = timedelta(setting.days_ahead)
    minutes = (one.moment.replace(second=0, microsecond=0) for one in (then, now))
    clocks = [
        (then.moment.astimezone(a) + ahead, now.moment.astimezone(b) + ahead) for a, b in _offsets(*minutes)
    ]
    shows = _shows_time if setting.kind == "time" else _shows_day
    if any(shows(then.stamp, a) and shows(now.stamp, b) for a, b in clocks):
        return True
    if not setting.names_the_present:
        return False
    # A process may read the clock once, when it starts. A time or a weekday then goes by its date.
    shows = _shows_day if setting.date_at else shows
    is_recent = shows is _shows_time or (_is_recent(then) and _is_recent(now))
    return is_recent and any(shows(then.day, a) or shows(now.day, b) for a, b in clocks)


def _is_recent(one: Reading) -> bool:
    """Whether a process that is still running may have started on its day."""
    return any(_reads(one.day, (one.moment - timedelta(ago)).date()) for ago in range(-2, _UPTIME_DAYS + 1))


@lru_cache(maxsize=1000)
def _offsets(first: datetime, second: datetime) -> set[tuple[timezone, timezone]]:
    """Each time zone's at both moments. Summer time may have begun or ended between them."""
    pairs = {(first.astimezone(zone).utcoffset(), second.astimezone(zone).utcoffset()) for zone in _zones()}
    return {(timezone(a or timedelta()), timezone(b or timedelta())) for a, b in pairs}


@cache
def _zones() -> list[tzinfo | None]:
    """A machine may have no named ones. None is its own."""
    fixed = (timezone(timedelta(hours=half / 2)) for half in range(-24, 29))
    return [None, *fixed, *map(ZoneInfo, available_timezones())]


def _shows_time(stamp: str, clock: datetime) -> bool:
    behind = 3600 * clock.hour + 60 * clock.minute + clock.second - _seconds(stamp)
    return (behind + _LATER) % _DAY_SECONDS <= _EARLIER + _LATER


def _shows_day(stamp: str, clock: datetime) -> bool:
    return any(_reads(stamp, (clock - timedelta(seconds=ago)).date()) for ago in (0, _EARLIER))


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
