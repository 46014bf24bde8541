"""Libraries that write files in their own C or Rust, where no audit event is raised."""

import os
import re
import sys
from functools import partial
from typing import Any

from mapl_flow.runtime.effects.callers import IMPORTS, always, caller_of_hook, guarding, judge
from mapl_flow.runtime.effects.databases import WRITE, sql_writes
from mapl_flow.runtime.effects.files import is_temporary, judge_change
from mapl_flow.runtime.wrapping import Method

_PATHS = ("file", "path", "where", "name", "file_name")


def _to_a_path(original: Method, owner: Any, /, *arguments: Any, **options: Any) -> Any:
    if guarding():
        path = next(iter((*arguments, *(options[key] for key in _PATHS if key in options))), None)
        if isinstance(path, str | os.PathLike):
            judge_change("write to", path)
    return original(owner, *arguments, **options)


def _open_hdf5(
    original: Method, file: Any, name: Any, mode: str = "r", *arguments: Any, **options: Any
) -> Any:
    if guarding() and mode != "r" and isinstance(name, str | bytes | os.PathLike):
        judge_change("write to", name)
    return original(file, name, mode, *arguments, **options)


def _ask_duckdb(original: Method, /, *arguments: Any, **options: Any) -> Any:
    if sandbox := guarding():
        duckdb, given = sys.modules["duckdb"], list(arguments)
        is_method = bool(given) and isinstance(given[0], duckdb.DuckDBPyConnection)
        connection = given.pop(0) if is_method else options.get("connection") or duckdb.default_connection()
        query = str(next(iter((*given, options.get("query", "")))))
        if exported := re.search(r"(?is)\b(?:copy\b.*\bto|export database)\s+'([^']+)'", query):
            judge_change("write to", exported[1])
        elif sql_writes(sandbox, None, [query]):
            _judge_duckdb(connection)
    # A query may name a data frame, which DuckDB looks for among its caller's variables.
    caller, ask = caller_of_hook(()), partial(original, *arguments, **options)
    return eval("_mapl_flow_ask()", caller.f_globals, {**caller.f_locals, "_mapl_flow_ask": ask})


def _append_to_duckdb(original: Method, connection: Any, /, *arguments: Any, **options: Any) -> Any:
    if guarding():
        _judge_duckdb(connection)
    return original(connection, *arguments, **options)


def _judge_duckdb(connection: Any) -> None:
    files = connection.cursor().execute("SELECT path FROM duckdb_databases()").fetchall()
    if not all(is_temporary(path) for (path,) in files if path):
        judge(WRITE, IMPORTS)


def _change_chroma(original: Method, owner: Any, /, *arguments: Any, **options: Any) -> Any:
    if guarding():
        settings = getattr(owner, "_client", owner).get_settings()
        if settings.is_persistent and not is_temporary(settings.persist_directory):
            judge(WRITE, IMPORTS)
    return original(owner, *arguments, **options)


WRAPPERS: dict[str, Method] = {
    "pyarrow.parquet: ParquetWriter: __init__": _to_a_path,
    "polars: DataFrame: write_avro write_csv write_ipc write_json write_ndjson write_parquet": _to_a_path,
    "polars: LazyFrame: sink_csv sink_ipc sink_ndjson sink_parquet": _to_a_path,
    "torch.serialization: _open_zipfile_writer_file: __init__": _to_a_path,
    "safetensors.numpy safetensors.torch: .: serialize_file": _to_a_path,
    "faiss: .: write_index write_index_binary": _to_a_path,
    "h5py: File: __init__": _open_hdf5,
    "duckdb: . DuckDBPyConnection: execute executemany sql query": _ask_duckdb,
    "duckdb: DuckDBPyConnection: append": _append_to_duckdb,
    "duckdb: DuckDBPyRelation: to_csv to_parquet write_csv write_parquet": _to_a_path,
    "duckdb: DuckDBPyRelation: create insert insert_into to_table update": always(WRITE, IMPORTS),
    "chromadb.api.models.Collection: Collection: add upsert update delete modify": _change_chroma,
    "chromadb.api.client: Client: delete_collection reset": _change_chroma,
}
