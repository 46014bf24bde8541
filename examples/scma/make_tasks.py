"""Writes tasks.csv and unseen.csv: word problems of one step. The files share no name, thing or sum."""

import csv
import itertools
import random
from pathlib import Path

WORDS = {
    "tasks.csv": (120, "Ann Ben Cara Dan Eva Finn", "apples pens books coins shells cards"),
    "unseen.csv": (60, "Ian Kim Leo Mia Ned", "stamps pears cups rings kites"),
}


def problem(kind, a, b, name, things):
    if kind == "+":
        return f"{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?", a + b
    if kind == "-":
        return f"{name} has {a + b} {things} and gives away {b}. How many {things} are left?", a
    return f"{name} has {a} boxes with {b} {things} in each. How many {things} are there in all?", a * b


rng = random.Random(0)
sums = list(itertools.product("+-*", range(2, 10), range(2, 10)))
rng.shuffle(sums)
for file, (count, names, things) in WORDS.items():
    rows = [problem(*sums.pop(), rng.choice(names.split()), rng.choice(things.split())) for _ in range(count)]
    with (Path(__file__).parent / file).open("w", newline="") as out:
        csv.writer(out, lineterminator="\n").writerows([("input", "answer"), *rows])
