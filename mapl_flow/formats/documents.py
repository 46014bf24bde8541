"""The rows of a file of any size. Its content says whether it is JSON, Parquet or a table, not its name."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mapl_flow.errors import InputError
from mapl_flow.extras import require_extra
from mapl_flow.formats.json_stream import Scanner, Splits, has_object_lines, line_rows
from mapl_flow.formats.skipped import Skipped
from mapl_flow.row_files import TABLES, Row, file_type, table_rows
from mapl_flow.text_files import is_windows_1252, read_text

_CHUNK = 1 << 20
_PARQUET_ROWS = 256
_DAMAGED_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)

Binary = io.BufferedReader | gzip.GzipFile


class Document:
    """While `rows` is read, `size_read` counts its bytes, unpacked, and `share_read` goes from 0 to 1."""

    def __init__(self, path: Path, splits: Splits) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name the files in it, as in {path / '*.jsonl'}")
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if not path.is_file():
            raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it as a file.")
        self._path, self._splits = path, splits
        self.size, self.size_read, self.share_read = path.stat().st_size, 0, 0.0
        self.is_table = False

    def rows(self) -> Iterator[Row | Skipped]:
        place = str(self._path)
        try:
            with self._path.open("rb") as raw:
                if raw.peek(4).startswith(b"PAR1"):
                    yield from self._parquet_rows()
                    return
                binary = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
                with io.TextIOWrapper(binary, _encoding(binary), errors="surrogateescape") as text:
                    for row in self._text_rows(text):
                        place = row.place
                        self.size_read, self.share_read = binary.tell(), raw.tell() / self.size
                        yield row
        except _DAMAGED_GZIP:
            raise InputError(
                f"{place}: the gzip data is cut off or damaged. Copy or compress it again."
            ) from None
        except UnicodeError:
            raise InputError(f"{place}: the text is cut off or damaged. Save the file as UTF-8.") from None
        except OSError as error:
            raise InputError(f"{self._path} cannot be read: {error.strerror}. Check its owner.") from None

    def _text_rows(self, text: io.TextIOWrapper) -> Iterator[Row | Skipped]:
        path = str(self._path)
        by_line = has_object_lines(text)
        text.seek(0)
        first = text.read(1024).lstrip()[:1]
        text.seek(0)
        if by_line:
            return line_rows(path, text)
        if first in ("{", "["):
            return iter(Scanner(path, text, self._splits))
        self.is_table = True
        whole = read_text(path)
        try:
            # All of it at once, so that a table with a misplaced quote adds nothing.
            return iter(list(table_rows(path, whole)))
        except InputError:
            if file_type(path) in TABLES:
                raise
            raise InputError(
                f'{path}, line 1 is not in a known format: JSON starts with "{{" or "[", '
                "and the file is not a table either."
            ) from None

    def _parquet_rows(self) -> Iterator[Row]:
        require_extra("data", "Reading Parquet")
        import pyarrow.parquet

        number = 0
        try:
            with pyarrow.parquet.ParquetFile(self._path, buffer_size=_CHUNK, pre_buffer=False) as file:
                for batch in file.iter_batches(_PARQUET_ROWS):
                    self.size_read += batch.nbytes
                    for value in batch.to_pylist():
                        number += 1
                        self.share_read = number / file.metadata.num_rows
                        yield Row(f"{self._path}, row {number}", _without_nulls(value))
        except (pyarrow.ArrowException, OSError):
            place = f"{self._path}, row {number + 1}" if number else self._path
            raise InputError(f"{place}: the Parquet data is cut off or damaged. Copy it again.") from None


def _encoding(binary: Binary) -> str:
    encoding: str = json.detect_encoding(binary.read(4))
    if encoding == "utf-8":
        binary.seek(0)
        chunks = iter(lambda: binary.read(_CHUNK) + binary.readline(_CHUNK), b"")
        # Damage is reported where the reading of rows meets it.
        with suppress(*_DAMAGED_GZIP):
            if all(chunk.isascii() or is_windows_1252(chunk) for chunk in chunks):
                encoding = "cp1252"
    binary.seek(0)
    return encoding


def _without_nulls(value: Any) -> Any:
    """Parquet gives each row every key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
