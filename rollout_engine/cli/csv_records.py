"""Records from CSV and TSV. Every value stays the text that was typed."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice

from rollout_engine.cli.csv_header import Header, Row, width
from rollout_engine.cli.errors import InputError
from rollout_engine.cli.render import counted

_NO_SEPARATOR = "\x1f"
_QUOTING = (
    'a cell with a separator, a line break or a quote needs "quotes", with inner ones doubled'
)


def csv_records(lines: Iterable[str], header: Header) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield (place, record)."""
    rows = _rows(lines, header)
    _, cells = next(rows)
    names = [cell.strip() for cell in cells]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"line {header.line}: two columns are named {name!r}; rename one")
    fewest, most = width(names), len(names)
    for number, row in rows:
        if row == cells:  # joined files repeat the header
            continue
        if not fewest <= len(row) <= most:
            raise InputError(
                f"line {number}: {counted(len(row), 'cell')} where the header on line "
                f"{header.line} has {most}; {_QUOTING}"
            )
        columns = enumerate(zip(names, row, strict=False), 1)
        record = {name or f"column {i}": cell for i, (name, cell) in columns if name or cell}
        yield f"line {number}", record


def _rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, Row]]:
    """The header and the rows below it that are not empty, with the line on which each starts."""
    single = len(header.cells) == 1  # then a spreadsheet need not have quoted a comma
    reader = csv.reader(
        islice(lines, header.line - 1, None),
        delimiter=_NO_SEPARATOR if single else header.separator,
        skipinitialspace=not single and all(cell.startswith(" ") for cell in header.cells[1:]),
        strict=True,
    )
    number = header.line
    try:
        for row in reader:
            if width(row):
                yield number, row
            number = header.line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"line {number}: a cell opens with a quote and does not end with one; {_QUOTING}"
        ) from error
