"""TravelPlanner's reference information: what there is to choose from, and the outline of the trip."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from math import inf
from typing import Any

FLIGHT, DRIVING, TAXI = "flight", "self-driving", "taxi"

_PLACES = re.compile(r"(Attractions|Restaurants|Accommodations) in (.+)")
_FLIGHTS = re.compile(r"Flight from (.+) to (.+) on (\d{4}-\d\d-\d\d)")
_ROAD = re.compile(r"(Self-driving|Taxi) from (.+) to (.+)")


@dataclass(frozen=True)
class Place:
    """An attraction, a restaurant or a place to stay. `cost` is for one meal, or one room for a night."""

    name: str
    city: str
    cost: float = 0
    cuisines: tuple[str, ...] = ()
    room_type: str = ""
    house_rules: str = ""
    minimum_nights: float = 1
    occupancy: int = 1


@dataclass(frozen=True)
class Ride:
    """A way from one city to another. `cost` is for one vehicle of `seats`, and a flight has one seat."""

    mode: str
    start: str
    end: str
    cost: float
    seats: int = 1
    number: str = ""
    when: date | None = None
    times: str = ""


@dataclass(frozen=True)
class Tables:
    """`legs` are the journeys that flights were looked up for, in order, whether or not there were any."""

    legs: list[tuple[date, str, str]] = field(default_factory=list)
    rides: list[Ride] = field(default_factory=list)
    attractions: list[Place] = field(default_factory=list)
    restaurants: list[Place] = field(default_factory=list)
    accommodations: list[Place] = field(default_factory=list)

    @property
    def origin(self) -> str:
        return self.legs[0][1]

    @property
    def destinations(self) -> set[str]:
        return {end for _, _, end in self.legs} - {self.origin}

    @property
    def days(self) -> int:
        return self.day_of(self.legs[-1][0])

    def day_of(self, when: date) -> int:
        return (when - self.legs[0][0]).days + 1


def read_tables(look_ups: Any) -> Tables:
    """Raises ValueError, with a sentence that says what is wrong."""
    if not isinstance(look_ups, Mapping):
        raise ValueError('It must be an object with a key for each look-up, such as "Restaurants in Boise".')
    tables = Tables()
    for title, found in look_ups.items():
        try:
            _add(tables, title, found)
        except KeyError as error:
            raise ValueError(f'A row of "{title}" has no {error}. Add it.') from None
        except (TypeError, ValueError) as error:
            raise ValueError(f'"{title}" cannot be read: {error}.') from None
    tables.legs.sort()
    if len(tables.legs) < 2:
        raise ValueError('Give each leg of the trip a look-up such as "Flight from A to B on 2022-03-16".')
    return tables


def _add(tables: Tables, title: str, found: Any) -> None:
    # A look-up that found nothing is a sentence.
    rows = [] if isinstance(found, str) else found
    if places := _PLACES.fullmatch(title):
        kind, city = places.groups()
        getattr(tables, kind.lower()).extend(_place(kind, city, row) for row in rows)
    elif flights := _FLIGHTS.fullmatch(title):
        start, end, when = flights[1], flights[2], date.fromisoformat(flights[3])
        tables.legs.append((when, start, end))
        for row in rows:
            times = f"{row['DepTime']}-{row['ArrTime']}"
            number = str(row["Flight Number"])
            tables.rides.append(Ride(FLIGHT, start, end, _number(row, "Price"), 1, number, when, times))
    elif road := _ROAD.fullmatch(title):
        mode = road[1].lower()
        if cost := re.search(r"cost: \$?(\d[\d,]*(?:\.\d+)?)", found):
            seats = 4 if mode == TAXI else 5
            tables.rides.append(Ride(mode, road[2], road[3], float(cost[1].replace(",", "")), seats))
    else:
        raise ValueError("it is no look-up of attractions, restaurants, accommodations or transport")


def _place(kind: str, city: str, row: Mapping[str, Any]) -> Place:
    name = " ".join(str(row["NAME" if kind == "Accommodations" else "Name"]).split())
    if kind == "Attractions":
        return Place(name, city)
    if kind == "Restaurants":
        cuisines = tuple(cuisine.strip() for cuisine in str(row["Cuisines"]).split(","))
        return Place(name, city, _number(row, "Average Cost"), cuisines)
    return Place(
        name,
        city,
        _number(row, "price"),
        room_type=str(row["room type"]),
        house_rules=str(row["house_rules"] or ""),
        minimum_nights=_number(row, "minimum nights"),
        occupancy=max(int(_number(row, "maximum occupancy")), 1),
    )


def _number(row: Mapping[str, Any], column: str) -> float:
    # A price of NaN would pass any budget.
    with suppress(TypeError, ValueError):
        if 0 <= (number := float(row[column])) < inf:
            return number
    raise ValueError(f'"{column}" must be a number of 0 or more, not {row[column]!r:.30}')
