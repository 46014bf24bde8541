"""A table's cells as rows, whether they came from CSV or from a workbook: its header, and what is below."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from mapl_flow.core.errors import InputError
from mapl_flow.core.text.files import UserFile
from mapl_flow.data.readers.row import Row

# Whether these names, trimmed and in lower case, are the columns that the caller is looking for.
IsHeader = Callable[[list[str]], bool]

ROWS_SEARCHED = 20
_TOTALS = ("total", "totals", "grand total", "sum", "average")


class Cells(NamedTuple):
    """A row that is not empty. `set_off` says that an empty one is above it."""

    place: str
    cells: list[str]
    set_off: bool = False

    @property
    def names(self) -> list[str]:
        return [cell.strip().lower() for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


def filled_rows(rows: Iterable[tuple[str, list[str]]]) -> Iterator[Cells]:
    set_off = False
    for place, cells in rows:
        if not (is_empty := not any(cell.strip() for cell in cells)):
            yield Cells(place, cells, set_off)
        set_off = is_empty


def header_among(rows: Sequence[Cells], is_header: IsHeader) -> int | None:
    return next((index for index, row in enumerate(rows) if is_header(row.names)), None)


def refuse_repeated_column(place: str, names: Iterable[str]) -> None:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f'{place} has the column "{name:.60}" twice. Remove or rename one.')


def table_rows(file: UserFile, rows: Iterator[Cells], is_header: IsHeader, *, padded: bool) -> Iterator[Row]:
    """`padded` says that a row's empty cells at its end are left out, so that its length means nothing."""
    if not (first := list(islice(rows, ROWS_SEARCHED))):
        return
    start = _below_title(file, first, is_header)
    header, names = first[start], first[start].names
    # A data frame writes its index as a column: with no name, or as a copy of another.
    copies = [(names.index(name), i) for i, name in enumerate(names) if name and names.index(name) < i]
    if start + 1 == len(first):
        refuse_repeated_column(header.place, names)
    unnamed = [index for index, name in enumerate(names) if index and not name]
    last = header
    for last in chain(first[start + 1 :], rows):
        place, cells, _ = last
        if padded:
            cells += [""] * (len(names) - len(cells))
        elif len(cells) != len(names):
            raise InputError(
                f"{place} has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header "
                f"({', '.join(names):.200}) has {len(names)}. Put the header first, give each row a cell for "
                "each column, and put double quotes around text that holds the separator."
            )
        if differing := [names[own] for own, copy in copies if cells[own] != cells[copy]]:
            refuse_repeated_column(header.place, differing * 2)
        if any(cell.strip() for cell in chain((cells[index] for index in unnamed), cells[len(names) :])):
            _meet_unnamed(file, header, place)
        if len(names) > 1 and all(a.strip().lower() == b for a, b in zip(cells, names, strict=False)):
            raise InputError(f"{place} repeats the header. Remove it.")
        yield Row(place, {name: cell for name, cell in zip(names, cells, strict=False) if name})
    if last is not header and len(names) > 1 and next(filter(None, last.names)).rstrip(":") in _TOTALS:
        file.warn(f"{last.place} looks like a row of totals, and is read like any other. If so, remove it.")


def _below_title(file: UserFile, rows: Sequence[Cells], is_header: IsHeader) -> int:
    """The header's index. A title is told from rows of data by having fewer cells, or a gap below it."""
    if not (index := header_among(rows, is_header)):
        return 0
    header = rows[index]
    if not header.set_off and any(row.filled >= header.filled for row in rows[:index]):
        raise InputError(
            f"{header.place} looks like the header, but there are rows above it. Remove them, "
            "or leave an empty row below them."
        )
    file.warn(f"{header.place} is taken as the header, and what is above it is left out.")
    return index


def _meet_unnamed(file: UserFile, header: Cells, place: str) -> None:
    if header.filled == 1:
        # A spreadsheet pads a title with empty cells, so that it passes for a header.
        raise InputError(
            f'{place} has cells in columns with no name, below the header "{max(header.names):.60}". '
            "Remove any title above the real header, or name those columns."
        )
    file.warn(f"{header.place} has a column with no name, so its cells are left out.")
