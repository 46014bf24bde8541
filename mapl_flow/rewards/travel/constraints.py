"""TravelPlanner's constraints. Each function yields the ways in which a plan breaks one."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import ceil

from mapl_flow.rewards.travel.plans import Day, Visit, plain
from mapl_flow.rewards.travel.queries import Wishes
from mapl_flow.rewards.travel.tables import DRIVING, FLIGHT, TAXI, Place, Tables

Plan = Sequence[Day]
Problems = Iterator[str]

_ROOM_TYPES = {
    "entire room": {"entire home/apt"},
    "private room": {"private room"},
    "shared room": {"shared room"},
    "not shared room": {"entire home/apt", "private room"},
}


def within_sandbox(plan: Plan, tables: Tables) -> Problems:
    if not any(day.journey or _visits(day) for day in plan):
        yield "Nothing is planned."
    for number, day in enumerate(plan, 1):
        if day.journey and not day.journey.ride:
            yield f"Day {number}: the tables have no such transportation."
        for visit in _visits(day):
            if not visit.place:
                yield f'Day {number}: the tables have no "{visit.name}".'


def complete(plan: Plan, tables: Tables) -> Problems:
    entries = 0
    for number, day in enumerate(plan, 1):
        travels = day.start != day.end
        needs = {
            "city": day.start,
            "transportation": day.journey or not travels,
            "attraction": day.attractions or travels,
            "breakfast, lunch or dinner": len(day.meals) == 3 or travels,
            "accommodation": day.stay or number == len(plan),
        }
        yield from (f"Day {number} has no {name}." for name, met in needs.items() if not met)
        # The benchmark counts the day's number and its city as entries.
        entries += 2 + len(day.meals) + sum(map(bool, (day.journey, day.attractions, day.stay)))
    if entries < 3 * len(plan):
        yield "More than half of the plan is empty."
    visited = {city for day in plan for city in (day.start, day.end)} - {plain(tables.origin), ""}
    if len(visited) != len(tables.destinations):
        yield f"It visits {len(visited)} cities, not {len(tables.destinations)}."


def within_city(plan: Plan, tables: Tables) -> Problems:
    for number, day in enumerate(plan, 1):
        if not day.start:
            yield f"Day {number} has no city."
        if day.journey and (day.journey.start, day.journey.end) != (day.start, day.end):
            yield f"Day {number}: the transportation is between other cities."
        for visit in (*day.meals, *day.attractions):
            if visit.city not in (day.start, day.end):
                yield f'Day {number}: "{visit.name}" is not in that day\'s city.'
        if day.stay and day.stay.city != day.end:
            yield f'Day {number}: "{day.stay.name}" is not in the city where the day ends.'


def city_route(plan: Plan, tables: Tables) -> Problems:
    city = origin = plain(tables.origin)
    for number, day in enumerate(plan, 1):
        if day.start != city:
            yield f"Day {number} does not start where the traveller is."
        city = day.end
    stops = [city for city, _ in groupby([origin, *(day.end for day in plan)])][1:]
    if stops[-1:] != [origin]:
        yield "It is no round trip."
    if len(set(stops)) < len(stops):
        yield "It comes back to a city that it has left."
    if not set(stops) <= {origin, *map(plain, tables.destinations)}:
        yield "It goes to a city that is not among the destinations."


def diverse_restaurants(plan: Plan, tables: Tables) -> Problems:
    return _repeats([meal for day in plan for meal in day.meals], "restaurant")


def diverse_attractions(plan: Plan, tables: Tables) -> Problems:
    return _repeats([sight for day in plan for sight in day.attractions], "attraction")


def consistent_transport(plan: Plan, tables: Tables) -> Problems:
    modes = {day.journey.mode for day in plan if day.journey}
    if not plan[0].journey:
        yield "Day 1 has no transportation."
    if DRIVING in modes and modes & {FLIGHT, TAXI}:
        yield "It mixes self-driving with a flight or a taxi, which leaves the car behind."


def minimum_nights(plan: Plan, tables: Tables) -> Problems:
    if not any(day.stay for day in plan):
        yield "It has no accommodation."
    for stay, days in groupby(day.stay for day in plan):
        nights = len(list(days))
        if stay and not stay.place:
            yield f'The tables have no "{stay.name}".'
        elif stay and stay.place and nights < stay.place.minimum_nights:
            yield f'"{stay.name}" needs {stay.place.minimum_nights:g} nights, and gets {nights}.'


def budget(plan: Plan, wishes: Wishes) -> Problems:
    rides = [day.journey.ride for day in plan if day.journey and day.journey.ride]
    cost = sum(ride.cost * ceil(wishes.people / ride.seats) for ride in rides)
    cost += sum(meal.cost * wishes.people for meal in _restaurants(plan))
    cost += sum(stay.cost * ceil(wishes.people / stay.occupancy) for stay in _nights(plan))
    if cost > wishes.budget:
        yield f"It costs ${cost:,.0f}, and the budget is ${wishes.budget:,.0f}."


def house_rule(plan: Plan, wishes: Wishes) -> Problems:
    for stay in dict.fromkeys(_nights(plan)):
        if f"no {wishes.house_rule}" in plain(stay.house_rules):
            yield f'"{stay.name}" allows no {wishes.house_rule}.'


def room_type(plan: Plan, wishes: Wishes) -> Problems:
    for stay in dict.fromkeys(_nights(plan)):
        if wishes.room_type and plain(stay.room_type) not in _ROOM_TYPES[wishes.room_type]:
            yield f'"{stay.name}" is of the type "{stay.room_type}".'


def cuisine(plan: Plan, wishes: Wishes) -> Problems:
    served = {plain(name) for meal in _restaurants(plan) for name in meal.cuisines}
    return (f"No meal is {name}." for name in wishes.cuisine if plain(name) not in served)


def transportation(plan: Plan, wishes: Wishes) -> Problems:
    for number, day in enumerate(plan, 1):
        if day.journey and f"no {day.journey.mode}" == wishes.transportation:
            yield f"Day {number} goes against the wish for {wishes.transportation}."


COMMONSENSE = (
    within_sandbox,
    complete,
    within_city,
    city_route,
    diverse_restaurants,
    diverse_attractions,
    consistent_transport,
    minimum_nights,
)
# Each is named after the wish that it checks, and applies only where the traveller has that wish.
HARD = (budget, house_rule, room_type, cuisine, transportation)


def _visits(day: Day) -> list[Visit]:
    return [*day.meals, *day.attractions, *([day.stay] if day.stay else [])]


def _restaurants(plan: Plan) -> list[Place]:
    return [meal.place for day in plan for meal in day.meals if meal.place]


def _nights(plan: Plan) -> list[Place]:
    return [day.stay.place for day in plan if day.stay and day.stay.place]


def _repeats(visits: list[Visit], noun: str) -> Problems:
    if not visits:
        yield f"It has no {noun}."
    for visit in dict.fromkeys(visits):
        if visits.count(visit) > 1:
            yield f'"{visit.name}" is visited more than once.'
