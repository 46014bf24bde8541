"""Two teams that read generated notes with eight fields. Unseen notes share no value with the others."""

import random
from difflib import SequenceMatcher
from statistics import fmean

from mapl_flow import Agent, Run, Task, Team
from mapl_graphs import parallel, routing

# For each field: the value in the prompts' example, those for training, and the unseen ones.
FIELDS = {
    "color": ("gray", "red blue green black white brown", "pink yellow purple orange golden"),
    "animal": ("rat", "dog cat horse cow fox bear frog goat", "wolf duck sheep deer mouse tiger"),
    "city": ("Bern", "Paris Rome Oslo Lima Cairo Tokyo", "Madrid Dublin Berlin Boston Delhi"),
    "name": ("Tom", "Ann Ben Cara Dan Eva Finn Gus Hana", "Ian Jo Kim Leo Mia Ned"),
    "day": ("Sunday", "Monday Tuesday Friday", "Wednesday Thursday Saturday"),
    "food": ("corn", "bread rice cheese soup cake", "pasta beans honey toast"),
    "month": ("May", "January March June August October", "February April July December"),
    "vehicle": ("tram", "bus car train bike", "boat taxi truck van"),
}
NOTE = "On a {day} in {month}, {name} took the {vehicle} to {city} and gave {food} to a {color} {animal}."
EXAMPLE = {field: values[0] for field, values in FIELDS.items()}
ROUTED = list(FIELDS)[:6]


def notes(count: int, *, unseen: bool) -> list[Task]:
    rng = random.Random(int(unseen))
    drawn = [{key: rng.choice(own[1 + unseen].split()) for key, own in FIELDS.items()} for _ in range(count)]
    return [Task(NOTE.format(**fields), fields) for fields in drawn]


def questions(count: int, *, unseen: bool) -> list[Task]:
    return [
        Task(f"{note.input} What {kind}?", {"answer": note.fields[kind], "category": kind})
        for i, note in enumerate(notes(count, unseen=unseen))
        for kind in [ROUTED[i % len(ROUTED)]]
    ]


def _reader(field: str, model: str, question: str) -> Agent:
    prompt = f"Q: {NOTE.format(**EXAMPLE)} What {field}?\nA: {EXAMPLE[field]}\nQ: {question}\nA:"
    return Agent(
        f"{field}-reader", model, system="Answer with one word.", prompt=prompt, temperature=0.8, max_tokens=3
    )


def _plain(text: str) -> str:
    return text.strip(' \n."').casefold()


def likeness(task: Task, run: Run) -> float:
    return SequenceMatcher(None, _plain(run.output), _plain(task.fields["answer"])).ratio()


def right_fields(task: Task, run: Run) -> float:
    return fmean(_plain(run.outputs[f"{field}-reader"]) == _plain(task.fields[field]) for field in FIELDS)


def six_proposers(model: str) -> Team:
    """Each has an example of one kind of question. The reward is graded, by the letters that are right."""
    return routing([_reader(field, model, "{input}") for field in ROUTED], name="six", reward=likeness)


def eight_readers(model: str) -> Team:
    """Each extracts one field, and the reward is the share of the fields that is right."""
    readers = [_reader(field, model, f"{{input}} What {field}?") for field in FIELDS]
    return parallel(readers, name="eight", reward=right_fields)
