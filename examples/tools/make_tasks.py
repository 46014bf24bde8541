"""Writes tasks.jsonl and unseen.jsonl beside this file. The two share no city."""

import json
import random
from pathlib import Path

CITIES = {
    "tasks.jsonl": (
        "London, Berlin, Madrid, Rome, Vienna, Dublin, Athens, Moscow, Cairo, Tokyo, Delhi, Sydney, Toronto, "
        "Chicago, Boston, Denver, Lima, Seoul, Beijing, Dubai, Prague, Warsaw, Miami, Houston, Mumbai, "
        "Bangkok, Nairobi, Santiago, Montreal, Hamburg, Naples, Glasgow"
    ),
    "unseen.jsonl": (
        "Oslo, Lisbon, Helsinki, Brussels, Geneva, Munich, Milan, Istanbul, Lagos, Manila, Jakarta, "
        "Melbourne, Seattle, Dallas, Atlanta, Vancouver, Havana, Shanghai, Budapest, Edinburgh"
    ),
}
COUNTS = {"tasks.jsonl": 160, "unseen.jsonl": 64}
REQUESTS = [
    "What is the weather in {weather} and the time in {time}?",
    "Tell me the weather in {weather} and the time in {time}.",
    "I need the weather for {weather} and the time for {time}.",
    "Check the weather in {weather}, then the time in {time}.",
]


def make_tasks(cities: list[str], count: int) -> list[dict[str, object]]:
    rng = random.Random(0)
    pairs = rng.sample([(a, b) for a in cities for b in cities if a != b], count)
    return [
        {
            "input": rng.choice(REQUESTS).format(weather=weather, time=time),
            "ground_truth": [{"get_weather": {"city": [weather]}}, {"get_time": {"city": [time]}}],
        }
        for weather, time in pairs
    ]


if __name__ == "__main__":
    for name, cities in CITIES.items():
        lines = [json.dumps(task) + "\n" for task in make_tasks(cities.split(", "), COUNTS[name])]
        Path(__file__).with_name(name).write_text("".join(lines), encoding="utf-8")
