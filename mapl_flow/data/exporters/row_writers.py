"""Rows to JSON Lines, to CSV, to Parquet, or to a `datasets.Dataset`."""

import csv
import gzip
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from mapl_flow.core.errors import InputError
from mapl_flow.core.escapes import encodable, inert, inert_json
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.records import new_id
from mapl_flow.data.readers.formulas import guarded

Row = dict[str, Any]
Columns = Mapping[str, str]

_BATCH = 1000


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write in place of `path`, which is untouched unless the block ends well."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")
    # A pipe or a device must not be replaced by a file.
    if path.exists() and not path.is_file():
        yield path
        return
    partial = path.resolve().with_name(f".{new_id()[:8]}.{path.name}")
    try:
        # A file of people's conversations may have been closed to other users.
        if path.exists():
            partial.touch(path.stat().st_mode & 0o777 | 0o600)
        yield partial
        partial.replace(path.resolve())
    finally:
        partial.unlink(missing_ok=True)


def open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "wt", compresslevel=6, encoding="utf-8", newline="\n")
    return path.open("w", encoding="utf-8", newline="\n")


@contextmanager
def row_writer(path: Path, columns: Columns) -> Iterator[Callable[[Row], None]]:
    """Parquet if the file's name says so, and otherwise JSON Lines."""
    if path.suffix.lower() != ".parquet":
        with open_text(path) as file:
            yield lambda row: print(_json_line(row), file=file)
        return
    features = _features(columns, "A Parquet file")
    from pyarrow import parquet

    waiting: list[Row] = []
    with parquet.ParquetWriter(path, features.arrow_schema) as writer:

        def add(row: Row) -> None:
            waiting.append(row)
            if len(waiting) == _BATCH:
                writer.write_table(_table(waiting, columns, features))
                waiting.clear()

        yield add
        writer.write_table(_table(waiting, columns, features))


@contextmanager
def csv_writer(path: Path) -> Iterator[Callable[[Row], None]]:
    """The first row's keys are the header."""
    with open_text(path) as file:
        # Without a byte-order mark, Excel takes the file for Windows-1252.
        file.write("\ufeff")
        writer, header = csv.writer(file), list[str]()

        def add(row: Row) -> None:
            if not header:
                header.extend(row)
                writer.writerow(header)
            writer.writerow(_csv_cell(row[name]) for name in header)

        yield add


def _csv_cell(value: Any) -> Any:
    return guarded(inert(encodable(value))) if isinstance(value, str) else value


def _json_line(row: Row) -> str:
    return inert_json(encodable(json.dumps(row, ensure_ascii=False, default=str)))


def as_dataset(rows: Iterable[Row], columns: Columns) -> Any:
    features, remaining = _features(columns, "A data set"), iter(rows)
    import datasets
    import pyarrow

    batches = iter(lambda: list(islice(remaining, _BATCH)), [])
    table = pyarrow.concat_tables([_table(batch, columns, features) for batch in batches])
    return datasets.Dataset(table, info=datasets.DatasetInfo(features=features))


def _features(columns: Columns, needed_by: str) -> Any:
    require_extra("data", needed_by)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from datasets import Features, Json, List, Value

    # As JSON, so that no message is given the keys of another, filled with nulls.
    nested = {"json": Json(), "messages": List(Json())}
    return Features({name: nested[kind] if kind in nested else Value(kind) for name, kind in columns.items()})


def _table(rows: list[Row], columns: Columns, features: Any) -> Any:
    import pyarrow
    from datasets.table import table_cast

    def cell(value: Any, kind: str) -> Any:
        if kind == "messages":
            return [cell(message, "json") for message in value]
        return encodable(json.dumps(value, ensure_ascii=False, default=str) if kind == "json" else value)

    table = pyarrow.table({name: [cell(row[name], kind) for row in rows] for name, kind in columns.items()})
    return table_cast(table, features.arrow_schema) if rows else features.arrow_schema.empty_table()
