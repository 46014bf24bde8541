"""The rows of a log of any size. Its content says whether it is JSON, Parquet or a table, not its name."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError
from mapl_flow.core.text import limits
from mapl_flow.core.text.files import UserFile, opened
from mapl_flow.data.readers.csv_rows import csv_rows
from mapl_flow.data.readers.json_stream import Splits, json_rows, starts_as_json
from mapl_flow.data.readers.parquet_rows import is_parquet, parquet_rows
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.skipped import Skipped
from mapl_flow.data.readers.table_rows import IsHeader
from mapl_flow.data.readers.workbooks import is_workbook, split_sheet, workbook_rows


class Document:
    """While `rows` is read, `size_read` counts its bytes, unpacked, and `share_read` goes from 0 to 1."""

    def __init__(self, path: Path, splits: Splits, is_header: IsHeader = lambda _: False) -> None:
        name, self._sheet = split_sheet(path)
        self.path = Path(name)
        if self.path.is_dir():
            raise InputError(f"{path} is a folder. Name the files in it, as in {path / '*.jsonl'}")
        if not self.path.exists():
            raise InputError(f"{name} does not exist. Check the path.")
        self._splits, self._is_header = splits, is_header
        self.size, self.size_read, self.share_read = self.path.stat().st_size, 0, 0.0

    def rows(self) -> Iterator[Row | Skipped]:
        with opened(self.path) as file:
            for row in self._rows(file):
                self.size_read, self.share_read = file.size_read, file.share_read
                yield row

    def _rows(self, file: UserFile) -> Iterator[Row | Skipped]:
        if is_parquet(file):
            return (Row(row.place, _without_nulls(row.value)) for row in parquet_rows(file))
        if is_workbook(file):
            return _checked_first(lambda: workbook_rows(file, self._sheet, self._is_header))
        if starts_as_json(file):
            return json_rows(file, limits.DEEPEST_LOG, self._splits)
        try:
            return _checked_first(lambda: csv_rows(file, self._is_header))
        except InputError as error:
            if file.ending in (".csv", ".tsv"):
                raise
            start = file.text().read(1024).strip().partition("\n")[0]
            raise InputError(
                f'{file.name}, line 1 is not in a known format: JSON starts with "{{" or "[", '
                f"and not with {start[:20]!r}.{'' if 'json' in file.ending else f' As a table: {error}'}"
            ) from None


def _checked_first(rows: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """A misplaced quote may be noticed only many rows later, so a table with any fault adds nothing."""
    for _ in rows():
        pass
    return rows()


def _without_nulls(value: Any) -> Any:
    """Parquet gives each row every key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
