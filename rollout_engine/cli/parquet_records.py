"""Records from Parquet. Only the prompt column is read."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import no_column, prompt_columns

MAX_COLUMN_BYTES = 4_000_000_000
MAX_ROW_BYTES = 100_000_000


def parquet_records(file: BinaryIO, column: str | None) -> Iterator[tuple[str, Any]]:
    """Yield (place, record)."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        names = prompt_columns(table.schema_arrow.names, column)
        if not names:
            raise no_column(table.schema_arrow.names, column)
        _check_size(table.metadata, names)
        batches = table.iter_batches(batch_size=1024, columns=names, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"not a readable Parquet file ({error})") from error


def _check_size(metadata: Any, names: list[str]) -> None:
    """Judge by the footer, since a small file can unpack to any size."""
    prefixes = tuple(f"{name}." for name in names)  # a nested column is stored as its leaves
    total = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        size = sum(
            chunk.total_uncompressed_size
            for chunk in map(group.column, range(group.num_columns))
            if f"{chunk.path_in_schema}.".startswith(prefixes)
        )
        if size > MAX_ROW_BYTES * max(group.num_rows, 1):
            raise InputError(f"a prompt is over {MAX_ROW_BYTES:,} bytes long")
        total += size
    if total > MAX_COLUMN_BYTES:
        raise InputError(f"over {MAX_COLUMN_BYTES:,} bytes of prompts; split the file")
