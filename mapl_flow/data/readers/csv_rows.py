"""The rows of a CSV or TSV file, one at a time."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from mapl_flow.core.errors import InputError
from mapl_flow.core.text import limits
from mapl_flow.core.text.files import UserFile, too_long
from mapl_flow.data.readers.formulas import as_written
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.table_rows import ROWS_SEARCHED, IsHeader, filled_rows, header_among, table_rows

_HEAD = 1 << 16
# Excel writes and reads a first line such as "sep=;".
_HINT = re.compile(r'\A"?sep=(.)"?\n')
_QUOTES = 'Put double quotes around the whole cell, and write "" for each one inside it.'


def csv_rows(file: UserFile, is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LONGEST + 1))
    records = _records(file, *_dialect(file, is_header))
    return as_written(table_rows(file, filled_rows(records), is_header, padded=False))


def _dialect(file: UserFile, is_header: IsHeader) -> tuple[str, bool]:
    """The separator that gives the header, or else the first line's commonest. And if a space follows it."""
    hint = _HINT.match(head := file.text().read(_HEAD))
    head = _HINT.sub("", head).lstrip("\n ")
    if head.startswith("```"):
        raise InputError(f"{file.name} starts with a code fence. Remove the ``` lines around the table.")
    first_line = re.sub(r'"[^"]*"', '""', head.partition("\n")[0])
    is_tsv = file.ending in (".tsv", ".txt")
    likeliest = sorted("\t,;|" if is_tsv else ",;\t|", key=first_line.count, reverse=True)
    if hint and hint[1] in ",;\t|":
        likeliest = [hint[1]]
    elif is_tsv and "\t" in first_line:
        likeliest = ["\t"]
    for separator in likeliest:
        records = (("", cells) for cells in csv.reader(io.StringIO(head), delimiter=separator))
        rows = list(islice(filled_rows(records), ROWS_SEARCHED))
        if (index := header_among(rows, is_header)) is not None:
            return separator, any(cell.startswith(" ") for cell in rows[index].cells[1:])
    return likeliest[0], f"{likeliest[0]} " in first_line


def _records(file: UserFile, separator: str, spaced: bool) -> Iterator[tuple[str, list[str]]]:
    """Each row, with the line that it starts on."""
    place, size = f"{file.name}, line 1", 0

    def lines() -> Iterator[str]:
        nonlocal size
        for number, line in enumerate(file.lines()):
            size += len(line)
            if size > limits.LONGEST + 1:
                raise too_long(f"The row at {place}", f"A quote may not be closed. {_QUOTES}")
            yield line if number else _HINT.sub("\n", line)

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            yield place, cells
            place, size = f"{file.name}, line {reader.line_num + 1}", 0
    except csv.Error:
        raise InputError(
            f"{place} has a quote that is not closed at the end of its cell. {_QUOTES}"
        ) from None
