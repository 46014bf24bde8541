"""The rows of a task file, which are held in memory. Its name says what kind of text it is."""

import re
from collections.abc import Iterator
from os import PathLike

from mapl_flow.core.errors import InputError
from mapl_flow.core.text import limits
from mapl_flow.core.text.files import UserFile, ending_of, opened
from mapl_flow.data.readers.csv_rows import csv_rows
from mapl_flow.data.readers.json_stream import json_rows
from mapl_flow.data.readers.parquet_rows import is_parquet, parquet_rows
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.data.readers.table_rows import IsHeader
from mapl_flow.data.readers.workbooks import is_workbook, split_sheet, workbook_rows

# What files commonly call a task's input.
INPUT_NAMES = ("input", "question", "prompt", "query", "problem", "instruction")

_JSON = (".json", ".jsonl", ".ndjson")
_CSV = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls")
_BINARY = {".parquet": "a Parquet file"} | dict.fromkeys(_WORKBOOKS, "an Excel workbook")
# Each line of their markup would pass for a task.
_UNREAD = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm", ".rtf")
# A header's names. In prose, several words come between commas that have a space after them.
_NAMES = re.compile(r'[\w"]*([,;] ?[\w"]*)+|(?!.*[,;|] )[\w\t ",;|-]*')


def is_table(path: str | PathLike[str]) -> bool:
    return ending_of(split_sheet(path)[0]) in (*_CSV, *_WORKBOOKS)


def read_rows(
    path: str | PathLike[str], is_header: IsHeader = lambda _: False, enough: int | None = None
) -> list[Row]:
    """Dictionaries for a table, values for JSON, and strings for any other file.

    A file that is too large to hold is read in part, if that part has `enough` rows.
    """
    name, sheet = split_sheet(path)
    held: list[Row] = []
    with opened(name) as file:
        if enough is None and file.size > limits.LARGEST_HELD:
            raise _too_large(name, f"{limits.LARGEST_HELD:,} bytes")
        for row in _rows(file, sheet, is_header):
            if isinstance(row, Skipped):
                raise row.error()
            is_full = len(held) == limits.MOST_TASKS
            if is_full or file.size_read > limits.LARGEST_HELD:
                if enough is not None and enough <= len(held):
                    break
                raise _too_large(
                    name, f"{len(held):,} tasks" if is_full else f"{limits.LARGEST_HELD:,} bytes"
                )
            held.append(row)
    return held


def _rows(file: UserFile, sheet: str | None, is_header: IsHeader) -> Iterator[Row | Skipped]:
    if is_parquet(file):
        return parquet_rows(file)
    if is_workbook(file):
        return workbook_rows(file, sheet, is_header)
    if (ending := file.ending) in _BINARY:
        raise InputError(f"{file.name} is not {_BINARY[ending]}. Export it again, or mend its name's ending.")
    if ending in _UNREAD:
        raise InputError(
            f"{file.name} cannot be read as tasks. Save them as .jsonl or .csv, or a line for each in a .txt."
        )
    if ending not in (*_JSON, *_CSV):
        ending = _ending_by_content(next(filter(str.strip, file.lines()), "").strip(), is_header)
    if ending in _JSON:
        return json_rows(file, limits.DEEPEST_TASK)
    if ending in _CSV:
        return csv_rows(file, is_header)
    lines = enumerate(map(str.strip, file.lines()), 1)
    return (Row(f"{file.name}, line {number}", line) for number, line in lines if line)


def _ending_by_content(line: str, is_header: IsHeader) -> str:
    """Notepad adds ".txt" to a name, Excel saves tables as "Unicode text", and a pipe has no ending."""
    if line in ("[", "{", "[{") or re.match(r'(\[\s*)?\{\s*"', line):
        return ".json"
    names = [name.strip(' "').lower() for name in re.split("[\t,;|]", line[:10_000])]
    is_table = _NAMES.fullmatch(line[:10_000]) and is_header(names)
    return ".csv" if is_table or re.fullmatch('"?sep=."?', line) else ".txt"


def _too_large(name: str, most: str) -> InputError:
    return InputError(
        f"{name} has over {most}, which is the limit. Split it, or take its start with --limit."
    )
