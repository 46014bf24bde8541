"""Writes tasks.csv and unseen.csv, which share no name, colour, animal or city."""

import csv
import random
from pathlib import Path

WORDS = {
    "tasks.csv": {
        "name": "Ann Ben Cara Dan Eva Finn Gus Hana",
        "color": "red blue green black white brown",
        "animal": "dog cat horse cow fox bear frog goat",
        "city": "Paris Rome Oslo Lima Cairo Tokyo",
    },
    "unseen.csv": {
        "name": "Ian Jo Kim Leo Mia Ned",
        "color": "pink yellow purple orange golden",
        "animal": "wolf duck sheep deer mouse tiger",
        "city": "Madrid Dublin Berlin Boston Delhi",
    },
}
KINDS = ["color", "animal", "city"]

for file, count in (("tasks.csv", 96), ("unseen.csv", 36)):
    rng, rows = random.Random(file), {}
    while len(rows) < count:
        one = {kind: rng.choice(words.split()) for kind, words in WORDS[file].items()}
        kind = KINDS[len(rows) % 3]
        text = "{name} saw the {color} {animal} in {city}.".format(**one)
        rows.setdefault(text, [f"{text} What {kind}?", one[kind], kind])
    with (Path(__file__).parent / file).open("w", newline="") as out:
        csv.writer(out, lineterminator="\n").writerows([["input", "answer", "category"], *rows.values()])
