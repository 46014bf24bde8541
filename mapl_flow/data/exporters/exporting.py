"""`export_logs` and `to_dataset`: a store's runs as a file or a data set for other tools."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from mapl_flow.core.errors import InputError
from mapl_flow.data import own_format
from mapl_flow.data.exporters.export_filters import checked_filters, filtered_logs
from mapl_flow.data.exporters.export_rows import FORMATS, format_named, rows_of
from mapl_flow.data.exporters.row_writers import Row, as_dataset, csv_writer, open_text, replacing, row_writer
from mapl_flow.data.feedback.logs import Logs
from mapl_flow.data.feedback.selection import Selection
from mapl_flow.store import StoreLike, as_store

_AGENT = "{agent}"


@dataclass
class Exported:
    """`files` gives the number of rows in each file, and `reasons` why `skipped` rows were left out."""

    runs: int = 0
    calls: int = 0
    preferences: int = 0
    skipped: int = 0
    files: dict[str, int] = field(default_factory=dict)
    reasons: Mapping[str, int] = field(default_factory=dict)


def export_logs(
    format: str, path: str | PathLike[str], *, store: StoreLike = None, **filters: Any
) -> Exported:
    """Write runs to a file, replaced only once it is whole. `{agent}` in `path` gives each agent one.

    The filters are the flags of `mapl-flow export`: team, agent, version, origin, tag, since, split,
    limit, select, threshold, reward_source and pairs_per_task.
    """
    kind, opened, file = format_named(format), as_store(store), Path(path).expanduser()
    chosen = checked_filters(filters, kind, opened)
    _check_ending(format, file)
    if opened.database.file == file.resolve():
        raise InputError(f"{file} is the store itself. Choose another file.")
    logs = filtered_logs(opened, chosen, kind)
    if kind.takes == "runs":
        with replacing(file) as partial, open_text(partial) as text:
            counts = own_format.write(opened, logs.read(True), text)
        return Exported(
            counts["runs"], counts["calls"], counts["preferences"], files={str(file): counts["runs"]}
        )

    result, skipped, runs = Exported(), Counter[str](), set()
    with ExitStack() as files:
        writers: dict[str, Callable[[Row], None]] = {}
        # An imported agent's name is any text, and must not choose a folder.
        for run, agent, row in rows_of(format, logs, chosen, skipped, chosen.pairs_per_task):
            name = str(file).replace(_AGENT, re.sub(r"[^\w-]+", "_", agent or "team"))
            if name not in writers:
                partial = files.enter_context(replacing(Path(name)))
                writers[name] = files.enter_context(
                    csv_writer(partial)
                    if kind.takes == "outputs"
                    else row_writer(partial, kind.columns or {})
                )
            writers[name](row)
            result.files[name] = result.files.get(name, 0) + 1
            runs.add(run.id)
    rows, is_pairs = sum(result.files.values()), kind.takes == "pairs"
    result.runs, result.calls, result.preferences = len(runs), rows * (1 + is_pairs), rows * is_pairs
    if kind.takes == "outputs":
        result.calls = 0
    result.skipped, result.reasons = skipped.total(), dict(+skipped)
    return result


def to_dataset(format: str, *, store: StoreLike = None, **filters: Any) -> Any:
    """The rows of "sft", "kto", "dpo" or "parquet" as a `datasets.Dataset`. It filters as `export_logs`."""
    kind, opened = format_named(format), as_store(store)
    chosen = checked_filters(filters, kind, opened)
    return dataset_of(format, filtered_logs(opened, chosen, kind), chosen, chosen.pairs_per_task)


def dataset_of(format: str, logs: Logs, selection: Selection, pairs_per_task: int | None = None) -> Any:
    if not (columns := format_named(format).columns):
        tables = [name for name, kind in FORMATS.items() if kind.columns]
        raise InputError(f'The format "{format}" is a file alone. A data set is one of: {", ".join(tables)}.')
    rows = rows_of(format, logs, selection, Counter(), pairs_per_task)
    return as_dataset((row for _, _, row in rows), columns)


def endings(format: str) -> tuple[str, ...]:
    """The kinds of file that a format goes in. The first is the usual one."""
    kind = format_named(format)
    own_kind = {"calls": (".parquet",), "outputs": (".csv",)}.get(kind.takes)
    return own_kind or ((".jsonl", ".parquet") if kind.columns else (".jsonl",))


def _check_ending(format: str, file: Path) -> None:
    """Any other name, such as a pipe's, gets the format's usual kind, if that is text."""
    named = re.search(r"\.(parquet|csv|tsv|xlsx?|jsonl)(\.gz)?$", file.name.lower())
    allowed = endings(format)
    fits = {*allowed, *(f"{ending}.gz" for ending in allowed if ending != ".parquet")}
    if named[0] not in fits if named else allowed[0] == ".parquet":
        raise InputError(f'The format "{format}" goes in a {" or ".join(allowed)} file.')
