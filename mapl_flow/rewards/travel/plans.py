"""A plan read from the agents' answers, with each entry looked up in the tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mapl_flow.rewards.call_parsing import parse_objects
from mapl_flow.rewards.travel.tables import DRIVING, FLIGHT, TAXI, Place, Ride, Tables

MEALS = ("breakfast", "lunch", "dinner")
LOGISTICS = ("transportation", "accommodation")
LEISURE = (*MEALS, "attraction")

# What was written, by the number of the day and the name of the entry.
Draft = dict[int, dict[str, str]]

_ALIASES = {
    "current city": "current_city",
    "city": "current_city",
    "transport": "transportation",
    "attractions": "attraction",
    "accommodations": "accommodation",
    "days": "day",
}
_DAY_LINE = re.compile(r"\W*+day *+(\d{1,3})\b[ :*\u2013\u2014-]*+(.*)", re.IGNORECASE)
_ENTRY_LINE = re.compile(r"\W*+([a-z_ ]++)\**+:[ *]*+(.*)", re.IGNORECASE)
_SUMMARY_LINE = re.compile(
    r"(?=#|.*(?::|\*\*))\W*+(?:\w+ ){0,3}(?:total|cost|budget|summary|note)s?(?: \w+){0,3}\W*+", re.IGNORECASE
)
# A price, or a word on who plans it, names no more than a dash does.
_NOTHING = re.compile(
    r"[-\u2013\u2014. ]*+(?:none|n/a|not (?:needed|required|applicable)|free|\$[\d,.]++)?[. ]*+(?:\(.*\)\.?)?"
    r"|[^,(]*\bteammate.*"
)
_JOURNEY = re.compile(r"\bfrom (.+?) to ([^,;]+)")
_MOST_CHARACTERS = 1000


@dataclass(frozen=True)
class Visit:
    """A place as it was written. `place` is None if the tables do not have it."""

    name: str
    city: str | None
    place: Place | None


@dataclass(frozen=True)
class Journey:
    """Transport as it was written. `ride` is None if the tables do not have it on that day."""

    mode: str | None
    start: str
    end: str
    ride: Ride | None


@dataclass(frozen=True)
class Day:
    """Cities are in the form of `plain`, and are empty if the plan names none."""

    start: str
    end: str
    journey: Journey | None
    meals: tuple[Visit, ...]
    attractions: tuple[Visit, ...]
    stay: Visit | None


def plain(text: str) -> str:
    """Asterisks go, as Markdown's cannot be told from those in names such as "*Fresh Budget Room"."""
    return " ".join(text.casefold().replace("\u2019", "'").replace("*", "").split())


def read_draft(text: str) -> Draft:
    """A plan as the benchmark's list of objects, or as lines such as "Day 1:" and "Lunch: ..."."""
    days = list(_objects(text)) or _lines(text)
    return {number: {key: value for key, value in entries.items() if value} for number, entries in days}


def _objects(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    number = 0
    for found in parse_objects(text):
        if entries := _entries(found.items()):
            written = re.search(r"\d{1,3}", entries.pop("day", ""))
            number = int(written[0]) if written else number + 1
            yield number, entries


def _lines(text: str) -> list[tuple[int, dict[str, str]]]:
    days: list[tuple[int, dict[str, str]]] = []
    is_in_day = False
    for line in text.splitlines():
        if day := _DAY_LINE.match(line):
            line = day[2] if ":" in day[2] else f"city: {day[2]}"
            days.append((int(day[1]), {}))
            is_in_day = True
        elif _SUMMARY_LINE.fullmatch(line):
            is_in_day = False
        if is_in_day and (entry := _ENTRY_LINE.match(line)):
            for key, value in _entries([(entry[1], entry[2])]).items():
                # An entry that comes again is a remark. The day's title only stands in for its city.
                if key == "current_city" or key not in days[-1][1]:
                    days[-1][1][key] = value
    # A closing remark that starts with "Day 1" must not wipe that day.
    return [(number, entries) for number, entries in days if entries.keys() & {*LOGISTICS, *LEISURE}]


def _entries(pairs: Iterable[tuple[str, Any]]) -> dict[str, str]:
    entries = {}
    for key, value in pairs:
        name = _ALIASES.get(plain(key), plain(key))
        if name in ("day", "current_city", *LOGISTICS, *LEISURE) and not isinstance(value, dict):
            text = ";".join(map(str, value)) if isinstance(value, list) else str(value)
            text = plain(text[:_MOST_CHARACTERS])
            entries[name] = "" if _NOTHING.fullmatch(text) else text
    return entries


def _last_with(drafts: Sequence[Draft], keys: Sequence[str]) -> Draft:
    return next((one for one in reversed(drafts) if any(day.keys() & keys for day in one.values())), {})


def merge(drafts: Sequence[Draft], tables: Tables) -> list[Day]:
    """Each half of the plan is taken whole from the last agent that wrote any of it."""
    logistics, leisure = _last_with(drafts, LOGISTICS), _last_with(drafts, LEISURE)
    days = []
    for number in range(1, tables.days + 1):
        ours, theirs = logistics.get(number, {}), leisure.get(number, {})
        where = ours.get("current_city") or theirs.get("current_city", "")
        cities = _day_ends(where, tables)
        way, stay = ours.get("transportation"), ours.get("accommodation")
        listed = map(str.strip, _without_cost(theirs.get("attraction", "")).split(";"))
        sights = [sight for sight in listed if not _NOTHING.fullmatch(sight)]
        day = Day(
            *cities,
            journey=_journey(way, cities, number, tables) if way else None,
            meals=tuple(_visit(theirs[meal], cities, tables.restaurants) for meal in MEALS if meal in theirs),
            attractions=tuple(_visit(sight, cities, tables.attractions) for sight in sights),
            stay=_visit(stay, cities, tables.accommodations) if stay else None,
        )
        days.append(day)
    return days


def _city(text: str) -> str:
    """The published plans write "Dallas(Texas)"."""
    return re.split(r"[(,]", text)[0].strip(" .")


def _day_ends(text: str, tables: Tables) -> tuple[str, str]:
    text = re.sub(r" ?(?:->|\u2192) ?", " to ", text)
    # Without "from" it must join two of the trip's cities, as "Bray (a walk to the mill)" is no journey.
    bare = _journey_ends(f"from {text}")
    if bare and set(bare) <= {plain(city) for city in (tables.origin, *tables.destinations)}:
        return bare
    return _journey_ends(text) or (_city(text), _city(text))


def _journey_ends(text: str) -> tuple[str, str] | None:
    found = _JOURNEY.search(text)
    return (_city(found[1]), _city(found[2])) if found else None


def _without_cost(text: str) -> str:
    return re.sub(r"[;,] ?cost:[^;]*", "", text)


def _journey(text: str, cities: tuple[str, str], day: int, tables: Tables) -> Journey:
    number = re.search(r"\bf\d+\b", text)
    wordings = {TAXI: "taxi", DRIVING: "self[- ]?driv", FLIGHT: r"flight|\bf\d"}
    mode = next((mode for mode, wording in wordings.items() if re.search(wording, text)), None)
    start, end = _journey_ends(text) or cities
    for ride in tables.rides:
        if (ride.mode, plain(ride.start), plain(ride.end)) == (mode, start, end) and (
            not ride.when or (number and number[0] == plain(ride.number) and tables.day_of(ride.when) == day)
        ):
            return Journey(mode, start, end, ride)
    return Journey(mode, start, end, None)


def _visit(text: str, cities: tuple[str, str], places: list[Place]) -> Visit:
    """A name with or without its city, perhaps followed by a remark in brackets."""
    text = _without_cost(text).rstrip("; ")
    # Names have commas and brackets of their own, so the longest one that fits is meant.
    for place in sorted(places, key=lambda place: (-len(place.name), plain(place.city) not in cities)):
        name, city = plain(place.name), plain(place.city)
        if text.startswith(name) and re.fullmatch(
            rf"(?: ?\([^()]*\))?(?: ?, ?{re.escape(city)})?(?: ?\([^()]*\))?\.?", text[len(name) :]
        ):
            return Visit(name, city, place)
    name, comma, city = text.rpartition(",")
    return Visit(name.strip(), _city(city), None) if comma else Visit(text, None, None)
