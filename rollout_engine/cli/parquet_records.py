"""Records from Parquet."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import no_column, prompt_columns

MAX_TABLE_BYTES = 4_000_000_000
MAX_ROW_BYTES = 100_000_000


def parquet_records(file: BinaryIO, column: str | None) -> Iterator[tuple[str, Any]]:
    """Yield (place, record)."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        if not prompt_columns(table.schema_arrow.names, column):
            raise no_column(table.schema_arrow.names, column)
        _check_size(table.metadata)
        batches = table.iter_batches(batch_size=1024, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"not a readable Parquet file ({error})") from error


def _check_size(metadata: Any) -> None:
    """Judge by the footer, since a small file can unpack to any size."""
    total = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        size = sum(group.column(i).total_uncompressed_size for i in range(group.num_columns))
        if size > MAX_ROW_BYTES * max(group.num_rows, 1):
            raise InputError(f"a row is over {MAX_ROW_BYTES:,} bytes long")
        total += size
    if total > MAX_TABLE_BYTES:
        raise InputError(f"over {MAX_TABLE_BYTES:,} bytes when unpacked; split the file")
