"""What a traveller asks for. TravelPlanner's chat files have it only in the wording of the query."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mapl_flow.core.records import Task
from mapl_flow.rewards import unsuitable

_NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_NUMBER = rf"(\d{{1,3}}|{'|'.join(_NUMBERS)})"
_PEOPLE = [
    rf"\b{_NUMBER}[ -](?:people|persons?|individuals?|travell?ers?|adults?|participants|friends|guests)\b",
    rf"\b(?:group|party|family|team) of {_NUMBER}\b",
    rf"\b{_NUMBER} of us\b",
    rf"\bfor {_NUMBER}\b(?![ -](?:\w+ )?(?:days?|nights?|weeks?|cit))",
]
_REFUSAL = r"(?:\b(?:no|not|non|never|avoid\w*|without|cannot|exclud\w+|other than)\b|n['\u2019]t\b)[^.;?]*?"

# For each wish, its values in the benchmark's words, and the wording that asks for each.
_WORDINGS = {
    "house_rule": {
        "parties": r"\bparties\b|\bparty-friendly",
        "smoking": r"(?<!non-)(?<!no )\bsmok(?:ing|ers?)\b",
        "children under 10": r"\bchild|\bkids?\b",
        "pets": r"\bpets?\b",
        "visitors": r"\bvisitors?\b",
    },
    "room_type": {
        "entire room": r"\bentire (?:\w+ )?(?:room|home|apartment|house|accommodation)",
        "private room": r"\bprivate (?:room|accommodation)",
        "not shared room": r"(?:\b(?:not|non|neither|no)\b|n['\u2019]t\b)[- \w]{0,20}?shar|unshared",
        "shared room": r"\bshared room",
    },
    "transportation": {
        "no flight": rf"{_REFUSAL}\b(?:flights?|fly|flying|air|airlines?|(?:air)?planes?)\b",
        "no self-driving": rf"{_REFUSAL}\bdriv(?:e|ing)\b",
    },
}
_CUISINES = r"\b(?:American|Chinese|French|Indian|Italian|Mediterranean|Mexican)\b"


@dataclass(frozen=True)
class Wishes:
    people: int
    budget: float
    house_rule: str | None
    room_type: str | None
    cuisine: tuple[str, ...]
    transportation: str | None


def read_wishes(task: Task) -> Wishes:
    """A field of the task that is named like a wish is used in place of the wording."""
    query, fields = task.input.lower(), task.fields
    cuisine = fields["cuisine"] if "cuisine" in fields else re.findall(_CUISINES, task.input)
    if isinstance(cuisine, str):
        cuisine = cuisine.split(",")
    if not isinstance(cuisine, list | tuple | None):
        raise unsuitable(task, "cuisine", "travel", 'Give it a list, such as ["French", "Indian"].')
    return Wishes(
        people=int(_amount(task, "people", _people(query), "such as 2")),
        budget=_amount(task, "budget", _budget(query), "or write it as in $1,700"),
        cuisine=tuple(dict.fromkeys(filter(None, (str(name).strip() for name in cuisine or ())))),
        **{wish: _choice(task, wish, wordings) for wish, wordings in _WORDINGS.items()},
    )


def _people(query: str) -> int:
    for pattern in _PEOPLE:
        if found := re.search(pattern, query):
            return int(found[1]) if found[1].isdigit() else _NUMBERS.index(found[1]) + 1
    return 2 if re.search(r"\ba (?:pair|couple|duo)\b(?! of (?:days|cities))", query) else 1


def _budget(query: str) -> str | None:
    """With two sums in the query, there is no telling which is meant."""
    sums = set(re.findall(r"\$ ?(\d++(?:,\d{3})*+(?:\.\d\d)?+)(?![.,]?\w)", query))
    return sums.pop() if len(sums) == 1 else None


def _amount(task: Task, field: str, worded: Any, hint: str) -> float:
    given = task.fields.get(field)
    value = worded if given is None or not str(given).strip() else given
    digits = re.fullmatch(r"\$?(\d+(?:,\d{3})*(?:\.\d\d?)?)", str(value).strip())
    if not digits or (amount := float(digits[1].replace(",", ""))) < 1:
        raise unsuitable(task, field, "travel", f"Give it that field, with a number, {hint}.")
    return amount


def _choice(task: Task, wish: str, wordings: Mapping[str, str]) -> str | None:
    if wish not in task.fields:
        query = task.input.lower()
        found = {value: match for value, wording in wordings.items() if (match := re.search(wording, query))}
        if wish == "transportation":
            # In "no driving, so we will fly", the refusal belongs to the nearer one.
            return min(found, key=lambda value: found[value].end(), default=None)
        return next(iter(found), None)
    value = str(task.fields[wish] or "").strip().lower()
    if value and value not in wordings:
        raise unsuitable(task, wish, "travel", f"Leave it empty, or make it one of: {', '.join(wordings)}.")
    return value or None
