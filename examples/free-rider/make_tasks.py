"""Writes tasks.csv and unseen.csv, which share no sentence's colour or animal."""

import csv
import itertools
import random
from pathlib import Path

PARTS = {
    "tasks.csv": (96, "red blue green black white brown", "dog cat horse cow fox bear frog goat"),
    "unseen.csv": (30, "pink yellow purple orange golden", "wolf duck sheep deer mouse tiger"),
}
FRAMES = ["Ann saw the {} {} in Paris.", "The {} {} ran past Ben.", "Eva fed her {} {} at noon."]

for file, (count, colors, animals) in PARTS.items():
    every = list(itertools.product(FRAMES, colors.split(), animals.split()))
    rows = [(frame.format(*words), *words) for frame, *words in random.Random(file).sample(every, count)]
    with (Path(__file__).parent / file).open("w", newline="") as out:
        csv.writer(out, lineterminator="\n").writerows([("input", "color", "animal"), *rows])
