"""The reference tables as short text for a prompt: every row, but only the columns that a plan turns on."""

from collections.abc import Callable, Iterator
from itertools import groupby

from mapl_flow.rewards.travel.tables import FLIGHT, Place, Tables


def briefs(tables: Tables) -> dict[str, str]:
    stays = _by_city("Accommodations", tables.accommodations, _stay)
    meals = _by_city("Restaurants", tables.restaurants, lambda p: f" (${p.cost:g}; {', '.join(p.cuisines)})")
    sights = _by_city("Attractions", tables.attractions, lambda _: "")
    return {
        "route": "\n".join(_route(tables)),
        "transport_and_lodging": "\n".join([*_rides(tables), *stays]),
        "food_and_sights": "\n".join([*meals, *sights]),
    }


def _route(tables: Tables) -> Iterator[str]:
    journeys = {tables.day_of(when): (start, end) for when, start, end in tables.legs}
    city = tables.origin
    for day in range(1, tables.days + 1):
        start, city = journeys.get(day, (city, city))
        yield f"Day {day}: {city}" if start == city else f"Day {day}: from {start} to {city}"


def _rides(tables: Tables) -> Iterator[str]:
    for when, start, end in tables.legs:
        yield f"Transportation from {start} to {end} on day {tables.day_of(when)}:"
        for ride in tables.rides:
            if (ride.start, ride.end) == (start, end) and ride.when in (when, None):
                if ride.mode == FLIGHT:
                    yield f"Flight {ride.number} (${ride.cost:g} each; {ride.times})"
                else:
                    yield f"{ride.mode.capitalize()} (${ride.cost:g} for {ride.seats})"


def _by_city(kind: str, places: list[Place], details: Callable[[Place], str]) -> Iterator[str]:
    for city, group in groupby(places, lambda place: place.city):
        yield f"{kind} in {city}:"
        yield from (place.name + details(place) for place in group)


def _stay(place: Place) -> str:
    price, nights = f"${place.cost:g} for {place.occupancy}", f"{place.minimum_nights:g}+ nights"
    return f" ({'; '.join(filter(None, [price, place.room_type, nights, place.house_rules]))})"
