"""Tasks from a file, or from Python values."""

import logging
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from mapl_flow.core.errors import InputError
from mapl_flow.core.records import Message, Task, spelled
from mapl_flow.data.readers.json_values import is_missing
from mapl_flow.data.readers.row import Row
from mapl_flow.data.tasks.benchmarks import completed, known_input, with_briefs
from mapl_flow.data.tasks.files import INPUT_NAMES, is_table, read_rows
from mapl_flow.data.tasks.sources import data_set_rows, logged_tasks, names_data_set, names_logs

if TYPE_CHECKING:
    from mapl_flow.store import StoreLike

logger = logging.getLogger(__name__)

# What the Python API takes wherever it wants tasks.
Tasks = str | PathLike[str] | Iterable[Task | str | Mapping[str, Any]]

# Such as 0,5 or 1.234,5. Not 1,000, which is as likely to be a thousand.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d{1,3}([. \xa0\u202f]\d{3})+,\d+|\d+,(\d{1,2}|\d{4,}))")


def read_tasks(
    path: str | PathLike[str],
    *,
    input_field: str | None = None,
    skip: int = 0,
    limit: int | None = None,
    team: str | None = None,
    store: "StoreLike" = None,
) -> list[Task]:
    """Read a task file, a data set (`hf:NAME:SPLIT`), or the inputs that `team` has in `store` (`logged`).

    All of it is checked, up to the limits on its size, whatever `skip` and `limit` keep.
    """
    if skip < 0:
        raise InputError(f"--skip must be 0 or more, not {skip}.")
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be 1 or more, not {limit}.")
    if names_logs(path) and input_field:
        raise InputError("Logged runs know their input. Leave out --input-field.")
    enough = limit and skip + limit
    tasks = logged_tasks(str(path), team, store) if names_logs(path) else _tasks_in(path, input_field, enough)
    if skip >= len(tasks):
        raise InputError(f"--skip {skip} leaves no tasks, as {path} has {len(tasks)}. Skip fewer.")
    return tasks[skip:][:limit]


def _tasks_in(path: str | PathLike[str], input_field: str | None, enough: int | None) -> list[Task]:
    def is_header(names: list[str]) -> bool:
        return spelled(input_field or "input", names) is not None or bool(
            not input_field and known_input(names)
        )

    rows = data_set_rows(str(path), enough) if names_data_set(path) else read_rows(path, is_header, enough)
    if not rows:
        raise InputError(f"{path} has no tasks. Add one on each line, below the header if it is a table.")
    rows = completed(path, rows, input_field)
    field = _input_field(path, rows, input_field)
    tasks = [_task(row, field) for row in rows]
    if is_table(path):
        _warn_of_decimal_commas(rows, field)
    return tasks


def _warn_of_decimal_commas(rows: list[Row], field: str) -> None:
    """1,5 may be a number or a list, so it stays as it is written."""
    for row in rows:
        for name, cell in row.value.items():
            if isinstance(cell, str) and name != field.lower() and _DECIMAL_COMMA.fullmatch(cell.strip()):
                logger.warning(
                    '%s: "%s" stays text, and a reward will not read it as one number. '
                    'If the column "%s" has decimal commas, write points.',
                    *(row.place, cell, name),
                )
                return


def as_tasks(tasks: Tasks, team: str | None = None, store: "StoreLike" = None) -> list[Task]:
    """Tasks from a file's path, or from Task objects, strings and mappings with the key "input"."""
    if isinstance(tasks, str | PathLike):
        return read_tasks(tasks, team=team, store=store)
    if isinstance(tasks, Mapping | bytes) or not isinstance(tasks, Iterable):
        raise InputError(f"tasks must be a path or a list of tasks, not {type(tasks).__name__}.")
    result = [
        item if isinstance(item, Task) else _task(with_briefs(Row(f"tasks[{index}]", item)), "input")
        for index, item in enumerate(tasks)
    ]
    if not result:
        raise InputError("tasks is empty. Give at least one task.")
    for index, task in enumerate(result):
        if not isinstance(task.input, str):
            raise InputError(
                f"The input of tasks[{index}] is {type(task.input).__name__}. "
                "Make it text, and give any other values as Task(text, fields={...})."
            )
    return result


def _input_field(path: str | PathLike[str], rows: list[Row], chosen: str | None) -> str:
    """The field that holds the input. A file that has it nowhere gets one message, and not one for a row."""
    wanted = chosen or "input"
    records = [row.value for row in rows if isinstance(row.value, Mapping)]
    names = list(dict.fromkeys(name for record in records for name in record))
    if not records and wanted != "input":
        raise InputError(f'{path} has no fields, so none is "{wanted}". Leave out --input-field.')
    if not records or spelled(wanted, names) is not None:
        return wanted
    if chosen is None and (known := known_input(names)):
        return known
    fix = "Choose one with --input-field."
    if chosen is None and len(names) == 1:
        # With no header, the first task would be lost. With a title, the real header would be a task.
        doubtful = is_table(path) and (
            not re.fullmatch(r"[\w-]+( [\w-]+){0,2}", names[0]) or re.search(r"[;\t|]", records[0][names[0]])
        )
        if not doubtful:
            if is_table(path) and names[0].removesuffix("s") not in (*INPUT_NAMES, "task", "text"):
                logger.warning(
                    '%s: "%s" is taken as the header. If it is a task or a title, start with "input".',
                    *(path, names[0]),
                )
            return str(names[0])
        fix = 'Make the first line a header, such as "input", or choose this column with --input-field.'
    noun = "column" if is_table(path) else "field"
    raise InputError(f'{path} has no {noun} "{wanted}". Its {noun}s are: {", ".join(names)}. {fix}')


def _task(row: Row, field: str) -> Task:
    fields = {field: row.value} if isinstance(row.value, str) else row.value
    if not isinstance(fields, Mapping):
        raise InputError(
            f'{row.place} is not a task: {row.value!r:.60}. Write it as text, or as {{"{field}": "..."}}.'
        )
    key = spelled(field, fields.keys())
    if key is None:
        raise InputError(
            f'{row.place} has no field "{field}". Its fields are: {", ".join(map(str, fields)) or "none"}. '
            "Add it, or remove this task."
        )
    value = fields[key]
    earlier: tuple[Message, ...] = ()
    if isinstance(value, list | tuple) and value:
        value, earlier = _split_chat(value, f'{row.place}: "{field}"')
    if type(value) in (int, float):
        value = "" if is_missing(value) else str(value)
    if value and not isinstance(value, str):
        raise InputError(f'{row.place}: "{field}" is {value!r:.60}. Make it text or a list of chat messages.')
    if not value or not value.strip():
        raise InputError(f'{row.place} has an empty "{field}". Fill it in, or remove this task.')
    task = Task(value, {name: item for name, item in fields.items() if name != key}, earlier)
    vars(task)["is_users_own"] = True
    return task


def _split_chat(items: Iterable[Any], place: str) -> tuple[Any, tuple[Message, ...]]:
    """The last user message's content, and the messages before it."""
    # BFCL groups its messages into turns.
    messages = [message for item in items for message in (item if isinstance(item, list) else [item])]
    if not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise InputError(
            f'{place} is a list, but not of chat messages. Make it text, or give each item a "role" and a '
            '"content". A list of tasks belongs at the top level.'
        )
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise InputError(f'{place} has no message with the role "user". Add one, or remove this task.')
    content = messages[asked[-1]].get("content")
    if isinstance(content, list):
        parts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise InputError(f"{place} has a user message with a part that is not text. Remove that part.")
        content = "\n".join(parts)
    return content, tuple(dict(message) for message in messages[: asked[-1]])
