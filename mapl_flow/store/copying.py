"""`store copy`: every row of one store into another that is empty, with its weights."""

import shutil
from pathlib import Path

from sqlalchemy import Connection, Table, func, select

from mapl_flow.core.errors import InputError, MaplFlowError
from mapl_flow.core.process.fsync import sync_tree
from mapl_flow.core.progress import ProgressBar
from mapl_flow.store import Store, tables

_ROWS_AT_ONCE = 2000


def copy_store(source: Store, target: Store, *, progress: bool = True) -> dict[str, int]:
    """The number of rows in each table. It is read at one moment, and copied whole or not at all."""
    theirs, ours = source.database, target.database
    if theirs.name == ours.name:
        raise InputError(f"{ours.name} cannot be copied onto itself.")
    if theirs.file and not theirs.file.is_file():
        raise InputError(f"There is no store at {theirs.name}.")
    source.writer.flush()
    with theirs.transaction() as reading, ours.transaction(write=True, alone=True) as writing:
        if any(_count(writing, table) for table in tables.metadata.sorted_tables):
            raise InputError(
                f"{ours.name} is not empty. Copy into a new store, or add runs to this one with: "
                "mapl-flow export runs, and mapl-flow import"
            )
        counts = {table.name: _count(reading, table) for table in tables.metadata.sorted_tables}
        batches = sum(-(-count // _ROWS_AT_ONCE) for count in counts.values())
        with ProgressBar("Copying", batches, show=progress and batches > 20) as bar:
            for table in tables.metadata.sorted_tables:
                query = select(table).execution_options(yield_per=_ROWS_AT_ONCE)
                for rows in reading.execute(query).mappings().partitions():
                    writing.execute(table.insert(), list(map(dict, rows)))
                    bar.advance()
                _continue_serials(writing, table)
        # Before the commit, so that no version is ever listed without its weights.
        weights = target.trainings.weights
        _copy_weights(source.trainings.weights, weights)
        for manifest in reading.scalars(select(tables.versions.c.manifest)):
            if not all((weights / own["path"]).exists() for own in manifest["artifacts"].values()):
                raise InputError(
                    f"The weights of {manifest['name']} are not in {source.trainings.weights}, "
                    "so nothing was copied. Unset MAPL_FLOW_WEIGHTS, or set it to the source's folder."
                )
    return counts


def _count(connection: Connection, table: Table) -> int:
    return connection.scalar(select(func.count()).select_from(table)) or 0


def _continue_serials(connection: Connection, table: Table) -> None:
    """PostgreSQL numbers rows from a sequence, which has not seen the numbers that were copied."""
    if connection.dialect.name == "postgresql" and "serial" in table.c:
        sequence = func.pg_get_serial_sequence(table.name, "serial")
        connection.execute(
            select(func.setval(sequence, func.coalesce(func.max(table.c.serial), 0) + 1, False))
        )


def _copy_weights(source: Path, target: Path) -> None:
    if source == target or not source.is_dir():
        return
    if target.is_relative_to(source):
        raise InputError(f"The weights cannot be copied into their own folder, {source}.")
    try:
        shutil.copytree(source, target, dirs_exist_ok=True)
        sync_tree(target)
    except OSError as error:
        raise MaplFlowError(f"The weights could not be copied to {target}: {error}") from None
