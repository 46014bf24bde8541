"""The rows of a JSON, CSV, TSV or plain text file, each with its place in the file."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from mapl_flow.errors import InputError
from mapl_flow.text_files import read_text

TABLES = (".csv", ".tsv")
JSON = (".json", ".jsonl", ".ndjson")

_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Row:
    """A row's content, and the words that start a message about it, such as "tasks.csv, line 3"."""

    place: str
    value: Any


def file_type(path: str | PathLike[str]) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def read_rows(path: str | PathLike[str]) -> list[Row]:
    """Dictionaries for a table, values for JSON, and strings for any other file."""
    text = read_text(path)
    if file_type(path) in JSON:
        return _json_rows(str(path), text)
    if file_type(path) in TABLES:
        return list(table_rows(str(path), text))
    # Not `splitlines`, which also breaks at characters that an editor shows within a line.
    lines = enumerate(text.split("\n"), 1)
    return [Row(f"{path}, line {number}", line.strip()) for number, line in lines if line.strip()]


def _json_rows(path: str, text: str) -> list[Row]:
    rows = list(_json_values(path, text))
    if len(rows) == 1 and isinstance(rows[0].value, list):
        return [Row(f"{path}, item {number}", item) for number, item in enumerate(rows[0].value, 1)]
    return rows


def _json_values(path: str, text: str) -> Iterator[Row]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        place = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short is noticed only on the next one, so both are named.
            raise InputError(
                f"{path if text[start] == '[' else place} is not valid JSON. "
                f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}. "
                "Mend it: the file must be one array, or have one object on each line."
            ) from None
        except InputError as error:
            raise InputError(f"{path if text[start] == '[' else place} {error}") from None
        except (ValueError, RecursionError):
            raise InputError(f"{place} has too long a number or too deep a nesting. Quote it.") from None
        yield Row(place, value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        key = _repeated(key for key, _ in pairs)
        raise InputError(f'has the key "{key}" twice in one object. Remove or rename one.')
    return value


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def table_rows(path: str, text: str) -> Iterator[Row]:
    names: list[str] = []
    header: list[str] = []
    for line, cells in _table_cells(path, text):
        place = f"{path}, line {line}"
        if not header:
            header, names = cells, [cell.strip().lower() for cell in cells]
            if name := _repeated(filter(None, names)):
                raise InputError(f'{place} has the column "{name}" twice. Remove or rename one.')
        elif len(cells) != len(header):
            raise InputError(
                f"{place} has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header ({', '.join(names)}) "
                f"has {len(header)}. Put the header first, give each row a cell for each column, "
                "and put double quotes around text that holds the separator."
            )
        elif not any(names[1:]) and any(cell.strip() for cell in cells[1:]):
            # A spreadsheet pads a title with empty cells, so that it passes for a header.
            raise InputError(
                f'{place} has cells in columns with no name, below the header "{header[0]}". '
                "Remove any title above the real header, or name those columns."
            )
        elif cells == header and len(header) > 1:
            raise InputError(f"{place} repeats the header. Remove that line.")
        else:
            yield Row(place, {name: cell for name, cell in zip(names, cells, strict=True) if name})


def _table_cells(path: str, text: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line that it starts on."""
    first_line = re.sub(r'"[^"]*"', '""', text.lstrip("\n ").partition("\n")[0])
    separator = max("\t,;" if file_type(path) == ".tsv" else ",;\t|", key=first_line.count)
    if file_type(path) == ".tsv" and "\t" in first_line:
        separator = "\t"
    # Excel writes and reads a first line such as "sep=;".
    text = re.sub(r"\Asep=.\n", "\n", text)

    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    spaced = f"{separator} " in first_line
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}, line {line} has a quote that is not closed at the end of its cell. "
            'Put double quotes around the whole cell, and write "" for each one inside it.'
        ) from None
