"""Records from Parquet."""

from collections.abc import Container, Iterator
from typing import Any, BinaryIO

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import fold, no_column, prompt_columns

MAX_TABLE_BYTES = 4_000_000_000
MAX_ROW_BYTES = 100_000_000
# A row may hold megabytes of pictures, so neither a row group nor many rows are read at once.
_BUFFER_BYTES, _BATCH_ROWS = 2**20, 16


def parquet_records(
    file: BinaryIO, column: str | None, media_columns: Container[str]
) -> Iterator[tuple[str, Any]]:
    """Yield (place, record). `media_columns` will not stay in memory, so they may be any size."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        if not prompt_columns(table.schema_arrow.names, column):
            raise no_column(table.schema_arrow.names, column)
        _check_size(table.metadata, media_columns)
        batches = table.iter_batches(batch_size=_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"not a readable Parquet file ({error})") from error


def _check_size(metadata: Any, media_columns: Container[str]) -> None:
    """Judge by the footer, since a small file can unpack to any size."""
    total = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = list(map(group.column, range(group.num_columns)))
        if sum(chunk.total_uncompressed_size for chunk in chunks) > MAX_ROW_BYTES * max(
            group.num_rows, 1
        ):
            raise InputError(f"a row is over {MAX_ROW_BYTES:,} bytes long")
        kept = (c for c in chunks if fold(c.path_in_schema.partition(".")[0]) not in media_columns)
        total += sum(chunk.total_uncompressed_size for chunk in kept)
    if total > MAX_TABLE_BYTES:
        raise InputError(f"over {MAX_TABLE_BYTES:,} bytes when unpacked; split the file")
