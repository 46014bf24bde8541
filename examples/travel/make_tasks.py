"""Writes tasks.jsonl beside this file: trips between made-up towns, with tables in TravelPlanner's form."""

import json
import random
from pathlib import Path
from typing import Any

TOWNS = ["Alder Bay", "Brookmere", "Cinder Falls", "Dunwick", "Elm Harbor", "Fernvale"]
SIGHTS = ["Clock Tower", "Rose Garden", "Railway Museum", "Old Mill"]
RESTAURANTS = {
    "Copper Kettle": "Cafe, American",
    "Lantern House": "Chinese, Tea",
    "Olive Yard": "Mediterranean, Italian",
    "Saffron Table": "Indian",
    "Petit Four": "French, Bakery",
    "Blue Cactus": "Mexican, BBQ",
}
# The name, type, rules, fewest nights and most guests.
STAYS = [
    ("Garden Cottage", "Entire home/apt", "No smoking", 2, 4),
    ("Attic Room", "Private room", "No pets & No parties", 1, 2),
    ("Hostel Bunk", "Shared room", "No children under 10 & No visitors", 1, 1),
    ("Lakeside Villa", "Entire home/apt", "No parties", 5, 6),
]
# Who travels, the budget and any wishes.
TRIPS = [
    ("one person", 900, ""),
    ("one person", 700, "I would like a private room."),
    ("2 people", 1300, "Our pets are coming too."),
    ("2 people", 1200, "We want to eat French and Indian food."),
    ("a group of 4", 1800, "We need an entire home, and we will not fly."),
    ("a group of 3", 2400, "We cannot drive. We have children under 10, and we love Mexican food."),
]


def look_ups(home: str, town: str, rng: random.Random) -> dict[str, Any]:
    found: dict[str, Any] = {
        f"Attractions in {town}": [{"Name": name} for name in SIGHTS],
        f"Restaurants in {town}": [
            {"Name": name, "Average Cost": rng.randint(10, 50), "Cuisines": cuisines}
            for name, cuisines in RESTAURANTS.items()
        ],
        f"Accommodations in {town}": [
            {
                "NAME": name,
                "price": guests * rng.randint(30, 60),
                "room type": kind,
                "house_rules": rules,
                "minimum nights": nights,
                "maximum occupancy": guests,
            }
            for name, kind, rules, nights, guests in STAYS
        ],
    }
    distance = rng.randint(300, 900)
    for start, end, day in ((home, town, "2025-05-09"), (town, home, "2025-05-11")):
        way = f"from {start} to {end}"
        flight = {"Flight Number": f"F{rng.randrange(10**6, 10**7)}", "Price": rng.randint(90, 220)}
        found[f"Flight {way} on {day}"] = [{**flight, "DepTime": "09:10", "ArrTime": "10:35"}]
        found[f"Self-driving {way}"] = f"self-driving, {way}, distance: {distance} km, cost: {distance // 20}"
        found[f"Taxi {way}"] = f"taxi, {way}, distance: {distance} km, cost: {distance}"
    return found


def make_tasks() -> list[dict[str, Any]]:
    rng = random.Random(0)
    tasks = []
    for party, budget, wishes in TRIPS:
        home, town = rng.sample(TOWNS, 2)
        query = (
            f"Plan a 3-day trip from {home} to {town} for {party}, from May 9th to May 11th, 2025. "
            f"The budget is ${budget:,}. {wishes}"
        )
        tasks.append({"query": query.strip(), "reference_information": look_ups(home, town, rng)})
    return tasks


if __name__ == "__main__":
    lines = [json.dumps(task) + "\n" for task in make_tasks()]
    Path(__file__).with_name("tasks.jsonl").write_text("".join(lines), encoding="utf-8")
