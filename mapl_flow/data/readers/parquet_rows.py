"""The rows of a Parquet file, a batch at a time."""

from collections.abc import Iterator

from mapl_flow.core.errors import InputError
from mapl_flow.core.process.extras import require_extra
from mapl_flow.core.text.files import UserFile
from mapl_flow.data.readers.row import Row
from mapl_flow.data.readers.table_rows import refuse_repeated_column

_BUFFER = 1 << 20
_BATCH = 256


def is_parquet(file: UserFile) -> bool:
    return file.head.startswith(b"PAR1")


def parquet_rows(file: UserFile) -> Iterator[Row]:
    require_extra("data", "A Parquet file")
    from pyarrow import ArrowException, parquet

    number = size = 0
    try:
        table = parquet.ParquetFile(file.raw, buffer_size=_BUFFER, pre_buffer=False)
        refuse_repeated_column(file.name, table.schema_arrow.names)
        for batch in table.iter_batches(_BATCH, use_threads=False):
            size += batch.nbytes
            for value in batch.to_pylist():
                number += 1
                file.count(size, number / table.metadata.num_rows)
                yield Row(f"{file.name}, row {number}", value)
    except (ArrowException, OSError):
        place = f"{file.name}, row {number + 1}" if number else file.name
        raise InputError(f"{place}: the Parquet data is cut off or damaged. Copy it again.") from None
