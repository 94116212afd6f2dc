"""Records from JSON Lines or JSON. The content tells which, since the names get swapped."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import fold, is_message, prompt_columns
from rollout_engine.cli.text_lines import Line

MAX_DOCUMENT_CHARS = 500_000_000

_LIST_KEYS = ("prompts", "questions", "problems", "data", "rows", "records", "items", "examples")
_SPACE = re.compile(r"\s*")


def json_records(lines: Iterator[Line], column: str | None) -> Iterator[tuple[str, Any]]:
    """Yield (place, record) from at least one line."""
    first = next(lines)
    lines = chain([first], lines)
    values = _spread_values(list(_bounded(lines))) if _runs_on(first[1]) else map(_parse, lines)
    opening = list(islice(values, 2))
    if len(opening) == 1 and (items := _items(opening[0][1], column)) is not None:
        yield from ((f"item {number}", item) for number, item in enumerate(items, 1))
    else:
        yield from ((f"line {number}", value) for number, value in chain(opening, values))


def _items(document: Any, column: str | None) -> list[Any] | None:
    """The records that a file's only value lists, or None if it is a record itself."""
    if isinstance(document, dict) and not prompt_columns(document, column):
        lists = [value for key, value in document.items() if fold(key) in _LIST_KEYS]
        return lists[0] if len(lists) == 1 and isinstance(lists[0], list) else None
    if not isinstance(document, list):
        return None
    is_prompt = (
        document and column is None and (type(document[0]) is int or is_message(document[0]))
    )
    return None if is_prompt else document


def _runs_on(line: str) -> bool:
    """Whether the line is sound JSON as far as it goes, but unfinished."""
    if len(line) > 1_000_000 and line.rstrip().endswith(("]", "}")):
        return False  # a whole document on one line: not worth parsing twice
    try:
        json.loads(line)
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and error.pos == len(line)
    return False


def _parse(line: Line) -> tuple[int, Any]:
    number, text = line
    try:
        return number, json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _broken(number, error) from None


def _bounded(lines: Iterator[Line]) -> Iterator[Line]:
    size = 0
    for line in lines:
        size += len(line[1])
        if size > MAX_DOCUMENT_CHARS:
            raise InputError(f"over {MAX_DOCUMENT_CHARS:,} characters of JSON; use JSON Lines")
        yield line


def _spread_values(lines: list[Line]) -> Iterator[tuple[int, Any]]:
    """Values that span lines: one document, or indented records in a row as jq prints them."""
    text = "\n".join(line for _, line in lines)
    decoder = json.JSONDecoder()
    row = start = end = 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        row += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if (error.lineno, error.colno) == (2, 1):  # JSON Lines whose first line is cut short
                _parse(lines[0])
            raise _broken(lines[error.lineno - 1][0], error) from None
        except (ValueError, RecursionError) as error:
            raise _broken(lines[row][0], error) from None
        yield lines[row][0], value


def _broken(number: int, error: Exception) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    else:
        reason = (
            "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
        )
    return InputError(f"line {number}: not valid JSON ({reason}); --plain reads lines as text")
