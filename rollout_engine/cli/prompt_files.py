"""Read a prompt file: tell its format, and remember where each prompt came from."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.json_records import json_records
from rollout_engine.cli.parquet_records import parquet_records
from rollout_engine.cli.records import Prompt, prompt_columns, to_prompt
from rollout_engine.cli.text_lines import Line, read_lines

MAX_PROMPTS = 5_000_000
MAX_FILE_BYTES = 4_000_000_000  # not for Parquet files, whose other columns are never read

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FOREIGN_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".yaml", ".yml", ".xml", ".arrow")
_ARCHIVE_MARKS = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY")
_CONVERT = "convert it to JSON Lines or Parquet"

# Starts as a JSON record does, unlike "[INST] Hello", "[1] Hello" or "{name}, hello".
_JSON_START = re.compile(r"""\s*( \{\s*["'}] | \[\s*["{\[] | [\[{]\s*$ | \[[\d\s,]*\]?$ )""", re.X)
_QUOTED = re.compile(r'\s*".*"\s*')
_COLUMN_NAME = re.compile(r"[\w.:# -]{0,40}")


class Entry(NamedTuple):
    prompt: Prompt
    place: str  # for error messages: "train.jsonl: line 3"


def read_prompts(path: str, *, column: str | None = None, plain: bool = False) -> list[Entry]:
    """The prompts of a file, or of standard input for "-". `plain` takes lines literally."""
    name = "standard input" if path == "-" else path
    entries: list[Entry] = []
    try:
        with _open_seekable(path) as file:
            for place, record in _records(file, Path(path).suffix.lower(), column, plain):
                if len(entries) == MAX_PROMPTS:
                    raise InputError(f"over {MAX_PROMPTS:,} prompts; split the file")
                try:
                    entries.append(Entry(to_prompt(record, column), f"{name}: {place}"))
                except InputError as error:
                    raise InputError(f"{place}: {error}") from None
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
    file: BinaryIO, suffix: str, column: str | None, plain: bool
) -> Iterator[tuple[str, Any]]:
    head = file.read(1 << 16)
    file.seek(-len(head), os.SEEK_CUR)
    if head.startswith(_ARCHIVE_MARKS):
        raise InputError(f"this is compressed or a spreadsheet; unpack it, or {_CONVERT}")
    if not plain and (suffix == ".parquet" or head.startswith(b"PAR1\x15")):
        return parquet_records(file, column)
    if not plain and suffix in _FOREIGN_SUFFIXES:
        raise InputError(f"{suffix} files are not read; {_CONVERT} (--plain reads lines as text)")

    _check_size(os.fstat(file.fileno()).st_size)
    lines = read_lines(file, head)
    if (first := next(lines, None)) is None:
        return iter(())
    lines = chain([first], lines)
    if not plain:
        quoted = suffix != ".txt" and _QUOTED.fullmatch(first[1])
        if _is_header(first[1]):
            raise InputError(
                f"line {first[0]}: this looks like a CSV header; {_CONVERT} "
                "(--plain reads lines as text)"
            )
        if suffix in _JSON_SUFFIXES or quoted or _JSON_START.match(first[1]):
            return json_records(lines, column)
        if suffix != ".txt":
            lines = map(_refuse_json, lines)
    return ((f"line {number}", text) for number, text in lines)


def _is_header(line: str) -> bool:
    """Tell `id,question,answer` from "Problem, as stated: find x" and from a JSON string."""
    cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", line[:10_000])]
    if len(cells) == 1 and _QUOTED.fullmatch(line):
        return False
    names = all(_COLUMN_NAME.fullmatch(cell) and cell.count(" ") < 2 for cell in cells)
    return names and bool(prompt_columns(cells, None))


def _refuse_json(line: Line) -> Line:
    number, text = line
    if text.lstrip().startswith('{"'):
        raise InputError(f"line {number}: JSON among lines of text; --plain reads all as text")
    return line
