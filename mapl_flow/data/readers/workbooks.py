"""The rows of one sheet of an Excel workbook."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from mapl_flow.core.errors import InputError, suggest
from mapl_flow.core.text import limits
from mapl_flow.core.text.files import UserFile
from mapl_flow.data.readers.formulas import as_written
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.table_rows import (
    ROWS_SEARCHED,
    Cells,
    IsHeader,
    filled_rows,
    header_among,
    table_rows,
)
from mapl_flow.data.readers.workbook_cells import cell_text

_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_CONTENTS = "xl/workbook.xml"
_EXCELS_LAST_ROW = 1 << 20
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+):[A-Z]+(\d+)"')
_SAVE_AS_CSV = "save the sheet as CSV"


def split_sheet(path: str | PathLike[str]) -> tuple[str, str | None]:
    """The file and the sheet of `book.xlsx#Sheet`."""
    named = re.fullmatch(r"(?i)(.+?\.xls[xm])#(.+)", str(path))
    return (named[1], named[2]) if named and not Path(path).exists() else (str(path), None)


def is_workbook(file: UserFile) -> bool:
    return file.head.startswith((_ZIP, _OLD_EXCEL))


def workbook_rows(file: UserFile, sheet: str | None, is_header: IsHeader) -> Iterator[Row]:
    with _understood(file):
        book = _Workbook(file)
        rows = book.rows(book.choose(sheet, is_header))
        yield from as_written(table_rows(file, filled_rows(rows), is_header, padded=True))


@contextmanager
def _understood(file: UserFile) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    # A damaged workbook makes zipfile, the XML parser and openpyxl raise errors of a dozen kinds.
    except Exception:
        raise InputError(f"{file.name} is a cut off or damaged workbook. Copy or save it again.") from None


class _Workbook:
    def __init__(self, file: UserFile) -> None:
        self._file = file
        if file.head.startswith(_OLD_EXCEL):
            raise InputError(
                f"{file.name} is an old .xls workbook, or has a password. Save it as a plain .xlsx."
            )
        with ZipFile(file.raw) as archive:
            if _CONTENTS not in archive.namelist():
                raise InputError(
                    f"{file.name} is a zip archive, and not an Excel workbook. "
                    "Unpack it, or save it as .xlsx or CSV."
                )
            # zipfile reads no more of a member than the archive declares.
            self._size = sum(member.file_size for member in archive.infolist())
            file.check_inflation(self._size, file.size, _SAVE_AS_CSV)
            if self._size > limits.LARGEST_HELD:
                raise InputError(
                    f"{file.name} unpacks to over {limits.LARGEST_HELD:,} bytes, which is the limit. "
                    "Save the sheet as CSV."
                )
            # Libraries that write formulas give them no result, or 0, and ask Excel to work them out.
            self._is_uncalculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read(_CONTENTS)))
        self._reader = self._load(data_only=True)

    def _load(self, *, data_only: bool) -> Any:
        from openpyxl.reader.excel import ExcelReader

        reader = ExcelReader(self._file.raw, read_only=True, data_only=data_only, keep_links=False)
        # Its warnings are about styles and drawings that it would not write back.
        with warnings.catch_warnings(action="ignore"):
            reader.read()
        for sheet in reader.wb.worksheets:
            # Some programs declare too few rows, and the rest would be dropped.
            sheet.reset_dimensions()
        return reader

    def choose(self, wanted: str | None, is_header: IsHeader) -> str:
        """The sheet that is named, or the only one that has the header, or the only one with anything."""
        sheets, name = self._reader.wb.worksheets, self._file.name
        titles: dict[str, str] = {sheet.title.lower(): sheet.title for sheet in sheets}
        if wanted is not None:
            if wanted.lower() not in titles:
                raise InputError(f'{name} has no sheet "{wanted}". {suggest(wanted, titles.values())}')
            return titles[wanted.lower()]
        starts = {sheet.title: self._start(sheet) for sheet in sheets if sheet.sheet_state == "visible"}
        fitting = [title for title, rows in starts.items() if header_among(rows, is_header) is not None]
        used = [title for title, rows in starts.items() if rows]
        chosen, *others = fitting or used or titles.values()
        if others and used:
            raise InputError(
                f"{name} has several sheets that could be meant: {', '.join([chosen, *others])}. "
                f'Name one, as in "{name}#{chosen}".'
            )
        if len(used) > 1:
            self._file.warn(f'{name} has several sheets, and only "{chosen}" is read.')
        return str(chosen)

    def _start(self, sheet: Any) -> list[Cells]:
        rows = islice(_quietly(sheet.iter_rows(values_only=True)), 10 * ROWS_SEARCHED)
        texts = (("", ["" if value is None else str(value) for value in row]) for row in rows)
        return list(islice(filled_rows(texts), ROWS_SEARCHED))

    def rows(self, title: str) -> Iterator[tuple[str, list[str]]]:
        where = f'{self._file.name}, sheet "{title}"'
        formulas, merged = self._formulas(title), _MergedCells(self._reader, title)
        size = 0
        for number, row in enumerate(_quietly(self._reader.wb[title].iter_rows()), 1):
            if number > _EXCELS_LAST_ROW:
                raise InputError(f"{where} has more rows than Excel allows. Save it again, or as CSV.")
            cells = merged.filled(number, [self._text(where, cell, formulas) for cell in row])
            # A text is stored once, however many cells show it.
            size += len(cells) + sum(map(len, cells))
            self._file.check_inflation(size, self._file.size, _SAVE_AS_CSV)
            self._file.count(size, min(size / self._size, 1))
            yield f"{where}, row {number}", cells

    def _formulas(self, title: str) -> Iterator[Any]:
        """openpyxl gives results or formulas, so this is a second pass, made only as far as it is asked."""
        for row in _quietly(self._load(data_only=False).wb[title].iter_rows()):
            yield from filter(_is_stored, row)

    def _text(self, where: str, cell: Any, formulas: Iterator[Any]) -> str:
        value = cell.value
        if cell.data_type == "e":
            raise InputError(f"{where}, cell {cell.coordinate} holds the error {value}. Mend or empty it.")
        # A formula whose result is empty text has another type.
        is_doubtful = cell.data_type == "n" and (value is None or (value == 0 and self._is_uncalculated))
        twins = (one for one in formulas if (one.row, one.column) == (cell.row, cell.column))
        if is_doubtful and _is_stored(cell) and next(twins).data_type == "f":
            raise InputError(
                f"{where}, cell {cell.coordinate} is a formula whose result was not saved. Open the file in "
                'a spreadsheet and save it. If it is text that starts with "=", store it as text.'
            )
        return "" if value is None else cell_text(value, cell.number_format)


class _MergedCells:
    """A cell that is merged over several rows shows in each of them, and is stored in the first."""

    def __init__(self, reader: Any, title: str) -> None:
        from openpyxl.utils import coordinate_to_tuple

        # First row -> column -> last row.
        self._starts: dict[int, dict[int, int]] = {}
        # Column -> last row and text.
        self._open: dict[int, tuple[int, str]] = {}
        # openpyxl tells of them only if it holds the whole sheet in memory.
        path = next(link.target for sheet, link in reader.parser.find_sheets() if sheet.name == title)
        with reader.archive.open(path) as xml:
            text = b""
            while more := xml.read(1 << 20):
                text = text[-100:] + more
                for corner, last in _MERGED.findall(text):
                    first, column = coordinate_to_tuple(corner.decode())
                    self._starts.setdefault(first, {})[column - 1] = int(last)

    def filled(self, number: int, cells: list[str]) -> list[str]:
        self._open = {column: held for column, held in self._open.items() if held[0] >= number}
        # A row with nothing of its own is only the lower part of a tall one.
        for column, (_, text) in self._open.items() if any(cells) else ():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = text
        starts = self._starts.get(number, {}).items()
        self._open |= {column: (last, cells[column]) for column, last in starts if column < len(cells)}
        return cells


def _is_stored(cell: Any) -> bool:
    """What openpyxl puts in a row's gaps has no place of its own."""
    return hasattr(cell, "row")


def _quietly(rows: Iterator[Any]) -> Iterator[Any]:
    """Without openpyxl's warning that it skips a drop-down list or a colour scale."""
    while True:
        with warnings.catch_warnings(action="ignore"):
            row = next(rows, None)
        if row is None:
            return
        yield row
