"""Public benchmarks' files, as they are published: which field is the input, and what lies in other files."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError
from mapl_flow.data.readers.row import Row
from mapl_flow.data.tasks.files import read_rows
from mapl_flow.rewards.travel.briefs import briefs
from mapl_flow.rewards.travel.tables import read_tables

# The input, and then the other fields by which a benchmark is known.
_SHAPES = (
    ("prompt", "entry_point", "test"),  # HumanEval
    ("question", "function"),  # BFCL
    ("query", "reference_information"),  # TravelPlanner
    ("question", "answer"),  # GSM8K
    ("question", "ground_truth"),  # GSM8K's model solutions
    ("problem", "answer"),  # MATH-500
    ("problem", "solution"),  # MATH
)
_LOOK_UP = re.compile(r"""\{'Description': (['"])(.+?)\1, 'Content'""")


def known_input(names: Iterable[str]) -> str | None:
    fields = {str(name).strip().lower() for name in names}
    return next((shape[0] for shape in _SHAPES if fields.issuperset(shape)), None)


def completed(path: str | PathLike[str], rows: list[Row], input_field: str | None) -> list[Row]:
    """The rows with what their benchmark keeps elsewhere. Any other file's rows stay as they are."""
    first = rows[0].value
    if not isinstance(first, Mapping) or not all(isinstance(row.value, Mapping) for row in rows):
        return rows
    if first.keys() >= {"id", "question", "function"} and "ground_truth" not in first:
        return _with_possible_answers(Path(path), rows)
    if _travel_chat(first) and "input" not in first and (input_field or "").lower() != "messages":
        rows = _with_reference_information(Path(path), rows)
    return [with_briefs(row) for row in rows]


def with_briefs(row: Row) -> Row:
    """A travel task's tables also become columns of text that fit a prompt."""
    look_ups = row.value.get("reference_information") if isinstance(row.value, Mapping) else None
    if isinstance(look_ups, str):
        with suppress(ValueError, RecursionError):
            look_ups = json.loads(look_ups)
    # Another kind of task may have a field of this name.
    if not isinstance(look_ups, Mapping) or not any(str(key).startswith("Flight from") for key in look_ups):
        return row
    try:
        columns = briefs(read_tables(look_ups))
    except ValueError as error:
        raise InputError(f'{row.place} has a malformed "reference_information". {error}') from None
    return Row(row.place, {**columns, **row.value, "reference_information": look_ups})


def _with_possible_answers(path: Path, rows: list[Row]) -> list[Row]:
    name = path.name.removesuffix(".gz")
    files = [path.parent / "possible_answer" / one for one in (name, f"{name}.gz")]
    file = next(filter(Path.exists, files), None)
    if not file:
        return rows
    answers: dict[str, Any] = {}
    for answer in read_rows(file):
        if not isinstance(answer.value, Mapping) or not answer.value.keys() >= {"id", "ground_truth"}:
            raise InputError(f'{answer.place} needs an "id" and a "ground_truth". Add them, or remove it.')
        key, truth = str(answer.value["id"]), answer.value["ground_truth"]
        if answers.setdefault(key, truth) != truth:
            raise InputError(f'{answer.place} is a second answer for the id "{key}". Remove one.')
    for row in rows:
        if str(row.value.get("id")) not in answers:
            raise InputError(
                f'{row.place} has the id "{row.value.get("id")}", which is not in {file}. '
                "Use questions and answers of the same release, or remove this task."
            )
    return [Row(row.place, {**row.value, "ground_truth": answers[str(row.value["id"])]}) for row in rows]


def _travel_chat(fields: Mapping[str, Any]) -> tuple[frozenset[str], dict[str, str]] | None:
    """The titles of the look-ups in one of TravelPlanner's chats, and its query and plan."""
    messages = fields.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        return None
    said = {str(message.get("role")): str(message.get("content")) for message in messages}
    given, _, query = said.get("user", "").rpartition("Query:")
    if not (titles := frozenset(found[2] for found in _LOOK_UP.finditer(given))):
        return None
    return titles, {"query": query.strip(), "annotated_plan": said.get("assistant", "")}


def _with_reference_information(path: Path, rows: list[Row]) -> list[Row]:
    """The files share no id. Matching by the look-ups' titles, not by line, lets either be cut or sorted."""
    tables = {
        frozenset(row.value): row.value
        for file in sorted(path.parent.glob("*ref_info.jsonl*"))
        if file.name.endswith((".jsonl", ".gz")) and not file.name.startswith(".")
        for row in read_rows(file)
        if isinstance(row.value, Mapping)
    }
    joined = []
    for row in rows:
        if not (chat := _travel_chat(row.value)):
            raise InputError(f"{row.place} is not a TravelPlanner chat, as the first task is. Remove it.")
        titles, fields = chat
        if titles not in tables:
            raise InputError(
                f"{row.place} is a TravelPlanner task, and no file beside it has its tables. "
                "Put the benchmark's train_ref_info.jsonl in the same folder."
            )
        others = {name: value for name, value in row.value.items() if name != "messages"}
        joined.append(Row(row.place, {**fields, **others, "reference_information": tables[titles]}))
    return joined
