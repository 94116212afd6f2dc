"""Read a prompt file: tell its format, and remember where each prompt came from."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from rollout_engine.cli.csv_header import SEARCHED_LINES, Header, find_header, require_header
from rollout_engine.cli.csv_records import csv_records
from rollout_engine.cli.errors import InputError
from rollout_engine.cli.json_records import json_records
from rollout_engine.cli.media_records import MediaReader
from rollout_engine.cli.parquet_records import parquet_records
from rollout_engine.cli.records import Entry, to_entry
from rollout_engine.cli.text_lines import read_lines
from rollout_engine.errors import ArgumentError

MAX_PROMPTS = 5_000_000
MAX_FILE_BYTES = 4_000_000_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_FOREIGN_SUFFIXES = (".xls", ".xlsx", ".yaml", ".yml", ".xml", ".arrow")
_ARCHIVE_MARKS = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY")
_CONVERT = "save it as CSV, JSON Lines or Parquet"

# Starts as a JSON record does, unlike "[INST] Hello", "[1] Hello" or "{name}, hello".
_JSON_START = re.compile(r"""\s*( \{\s*["'}] | \[\s*["{\[] | [\[{]\s*$ | \[[\d\s,]*\]?$ )""", re.X)
_JSON_STRING = re.compile(r'\s*"[^"\\]*(?:\\.[^"\\]*)*"\s*')
_COLUMN_NAME = re.compile(r"[\w.:#-]{0,40}( [\w.:#-]{1,40})?")


def read_prompts(
    path: str,
    *,
    column: str | None = None,
    plain: bool = False,
    image_column: str | None = None,
    only_marked: bool = False,
) -> list[Entry]:
    """The prompts of a file, or of standard input for "-". `plain` takes lines literally.

    `image_column` and `only_marked` are `MediaReader`'s.
    """
    name = "standard input" if path == "-" else path
    entries: list[Entry] = []
    media = MediaReader(image_column, only_marked)
    try:
        with _open_seekable(path) as file:
            for place, record in _records(file, Path(path).suffix.lower(), column, plain, media):
                if len(entries) == MAX_PROMPTS:
                    raise InputError(f"over {MAX_PROMPTS:,} prompts; split the file")
                try:
                    entries.append(media.read(to_entry(record, f"{name}: {place}", column), place))
                except (InputError, ArgumentError) as error:
                    raise InputError(f"{place}: {error}") from None
                media.check_marks()
        media.finish()
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if not entries:
        raise InputError(f"{name}: no prompts in it")
    return entries


@contextmanager
def _open_seekable(path: str) -> Iterator[BinaryIO]:
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:  # Parquet is read from its end
            while chunk := file.read(1 << 20):
                copy.write(chunk)
                _check_size(copy.tell())
            copy.seek(0)
            yield copy


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"over {MAX_FILE_BYTES:,} bytes; split the file")


def _records(
    file: BinaryIO, suffix: str, column: str | None, plain: bool, media: MediaReader
) -> Iterator[tuple[str, Any]]:
    head = file.read(1 << 16)
    file.seek(-len(head), os.SEEK_CUR)
    if head.startswith(_ARCHIVE_MARKS):
        raise InputError(f"this is compressed or a workbook; unpack it, or {_CONVERT}")
    if not plain and head.startswith(b"PAR1\x15" if suffix != ".parquet" else b"PAR1"):
        return parquet_records(file, column, [*chain(*media.columns.values())])
    if not plain and suffix in _FOREIGN_SUFFIXES:
        raise InputError(f"{suffix} files are not read; {_CONVERT} (--plain reads lines as text)")
    _check_size(os.fstat(file.fileno()).st_size)
    lines = read_lines(file, head)
    return _text_records(lines) if plain else _records_of_lines(lines, suffix, column)


def _records_of_lines(
    lines: Iterator[str], suffix: str, column: str | None
) -> Iterator[tuple[str, Any]]:
    blank = []
    while (first := next(lines, "")).isspace():
        blank.append("\n")
    if not first:
        return iter(())
    if _JSON_START.match(first):
        return json_records(chain(blank, [first], lines), column)
    opening = [*blank, first, *islice(lines, SEARCHED_LINES)]
    lines = chain(opening, lines)
    if suffix in _TABLE_SUFFIXES:
        return csv_records(lines, require_header(opening, column))
    json_string = _JSON_STRING.fullmatch(first)
    header = None if json_string and column is None else find_header(opening, column)
    if header and _is_table(header, column):
        return csv_records(lines, require_header(opening, column))
    if suffix in _JSON_SUFFIXES or (json_string and suffix != ".txt"):
        return json_records(lines, column)
    if suffix == ".parquet":
        raise InputError("not a readable Parquet file")
    return _text_records(lines if suffix == ".txt" else _refusing_json(lines))


def _is_table(header: Header, column: str | None) -> bool:
    """For a file that is not named as a table: tells `id,question` from "Problem, as stated"."""
    if column is not None:
        return True
    cells = header.cells
    named = all(_COLUMN_NAME.fullmatch(cell.strip(' "')) for cell in cells)
    spaced = any(cell.startswith(" ") for cell in cells)
    if spaced and not named:  # a sentence
        return False
    if len(cells) == 1 and header.titles:  # a prompt of one word
        return False
    uneven = any(len(title) != len(cells) for title in header.titles)
    if len(cells) == 1 or spaced or uneven or not named:
        raise InputError(
            f"line {header.line}: this could be a CSV header or a prompt; "
            "--column NAME reads the file as a table, and --plain reads lines as text"
        )
    return True


def _text_records(lines: Iterator[str]) -> Iterator[tuple[str, str]]:
    return ((f"line {n}", line[:-1]) for n, line in enumerate(lines, 1) if not line.isspace())


def _refusing_json(lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith('{"'):
            raise InputError(f"line {number}: JSON among lines of text; --plain reads all as text")
        yield line
