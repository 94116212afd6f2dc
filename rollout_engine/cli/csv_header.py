"""Find the header of a CSV or TSV file: the row that names a prompt column.

That row also settles the separator, which counting characters would get wrong: prompts are full of
commas and semicolons.
"""

import csv
from collections.abc import Iterator
from typing import NamedTuple

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import no_column, prompt_columns
from rollout_engine.cli.text_lines import MAX_LINE_CHARS

SEPARATORS = ",;\t|"
SEARCHED_LINES = 100
_SEARCHED_CHARS = 100_000  # of each line

csv.field_size_limit(MAX_LINE_CHARS)  # the default, 128 kB, is less than a long prompt

Row = list[str]


class Header(NamedTuple):
    line: int
    end: int  # the line after its last
    cells: Row
    separator: str
    titles: list[Row]
    """The rows above it that are not empty."""


def find_header(lines: list[str], column: str | None) -> Header | None:
    """Searches the first lines of a file."""
    return next(iter(_candidates(lines, column)), None)


def require_header(lines: list[str], column: str | None) -> Header:
    """Like `find_header`, for a file that is known to be a table."""
    candidates = _candidates(lines, column)
    if not candidates:
        rows = [row for separator in SEPARATORS for row in _rows(lines, separator)]
        if not rows:
            raise InputError("no prompts in it")
        first = min(rows, key=lambda row: (_filled(row.cells) < 2, row.line, -width(row.cells)))
        remedy = "add a header row if there is none"
        if later := _naming_a_prompt_column(lines, column):
            remedy = f"delete the rows above line {later[0].line} if that is the header"
        missing = no_column(filter(None, first.cells), column)
        raise InputError(f"line {first.line}: {missing}, or {remedy}")
    header = candidates[0]
    if any(title[0].startswith("```") for title in header.titles):  # its end would be a row
        raise InputError("the table is inside a Markdown fence; delete the two lines with ```")
    for other in candidates:
        if _filled(header.cells) == 1 and _filled(other.cells) > 1:
            raise InputError(
                f"lines {header.line} and {other.line} could each be the header; delete the first "
                "if it is a title, or put the second in quotes if it is a prompt"
            )
    return header


def width(cells: Row) -> int:
    """The number of cells, without the empty ones with which a spreadsheet pads a row."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _filled(cells: Row) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _candidates(lines: list[str], column: str | None) -> list[Header]:
    """The earliest first. The rows above a header must be titles, or it is a row of data."""
    return [
        row
        for row in _naming_a_prompt_column(lines, column)
        if all(_is_title(title, row.cells) for title in row.titles)
    ]


def _naming_a_prompt_column(lines: list[str], column: str | None) -> list[Header]:
    """Under the wrong separator, a line within a table's quoted cell would look like a row."""
    readings = [list(_rows(lines, separator)) for separator in SEPARATORS]
    quoted = {line for rows in readings for row in rows for line in range(row.line + 1, row.end)}
    found = [
        row
        for rows in readings
        for row in rows
        if row.line not in quoted and prompt_columns((c.strip(' "') for c in row.cells), column)
    ]
    return sorted(found, key=lambda row: (row.line, -len(row.cells)))


def _is_title(cells: Row, header: Row) -> bool:
    return _filled(cells) == 1 or width(cells) < width(header) or cells[0].startswith("# ")


def _rows(lines: list[str], separator: str) -> Iterator[Header]:
    reader = csv.reader((line[:_SEARCHED_CHARS] for line in lines), delimiter=separator)
    above: list[Row] = []
    line = 1
    for cells in reader:
        if width(cells):
            yield Header(line, reader.line_num + 1, cells, separator, above)
            above = [*above, cells]
        line = reader.line_num + 1
