"""Records from JSON Lines or JSON, which are both a series of JSON values."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.records import TEMPLATE_COLUMNS, fold, is_message, prompt_columns

_LIST_KEYS = ("prompts", "questions", "problems", "data", "rows", "records", "items", "examples")
_NOT_SPACE = re.compile(r"\S")


def json_records(lines: Iterable[str], column: str | None) -> Iterator[tuple[str, Any]]:
    """Yield (place, record)."""
    values = _values(iter(lines))
    opening = list(islice(values, 2))
    if len(opening) == 1 and (items := _items(opening[0][1], column)) is not None:
        yield from ((f"item {number}", item) for number, item in enumerate(items, 1))
    else:
        yield from ((f"line {number}", value) for number, value in chain(opening, values))


def _values(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Each value, with the number of the line on which it starts. Only its lines are in memory."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    text, first_line = "", 1
    number, start, end = 1, 0, 0  # of the last value, in `text`
    while True:
        if not (found := _NOT_SPACE.search(text, end)):
            number = first_line = first_line + text.count("\n")
            text, start, end = next(lines, ""), 0, 0
            if not text:
                return
            continue
        number += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The text doubles, so that a long value is not parsed again for each of its lines.
            if error.pos == len(text) and (more := _at_least(len(text) - start, lines)):
                done = text.rfind("\n", 0, start) + 1
                text, first_line = text[done:] + more, number
                start = end = start - done
                continue
            raise _syntax_error(error, first_line - 1) from None
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        except RecursionError:
            raise _not_json(number, "nested too deeply") from None
        except ValueError:
            raise _not_json(number, "a number is too long") from None
        yield number, value


def _at_least(characters: int, lines: Iterator[str]) -> str:
    taken = []
    while characters > 0 and (line := next(lines, "")):
        taken.append(line)
        characters -= len(line)
    return "".join(taken)


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for key, value in pairs if len(fields) < len(pairs) else ():
        if fields[key] != value:
            raise InputError(f"the key {key!r} has two values; remove one")
    return fields


def _items(document: Any, column: str | None) -> list[Any] | None:
    """The records that a file's only value lists, or None if it is a record itself."""
    if isinstance(document, dict) and not prompt_columns(document, column):
        lists = [value for key, value in document.items() if fold(key) in _LIST_KEYS]
        if len(lists) != 1 or not isinstance(lists[0], list):
            return None
        for key in document:
            if fold(key) in TEMPLATE_COLUMNS and document[key]:
                raise InputError(f"{key} stands beside the list of records; put it in each record")
        return lists[0]
    if not isinstance(document, list):
        return None
    is_prompt = (
        document and column is None and (type(document[0]) is int or is_message(document[0]))
    )
    return None if is_prompt else document


def _syntax_error(error: json.JSONDecodeError, earlier_lines: int) -> InputError:
    reason = error.msg.removesuffix(" at")
    # A line that is cut short is only noticed at the next record, or at the end of the file.
    if error.colno == 1 and (error.pos == len(error.doc) or reason != "Expecting value"):
        last_line = error.doc[: error.pos].rstrip().count("\n") + 1
        return _not_json(earlier_lines + last_line, f"{reason} after the end of the line")
    return _not_json(earlier_lines + error.lineno, f"{reason} at column {error.colno}")


def _not_json(number: int, reason: str) -> InputError:
    return InputError(f"line {number}: not valid JSON ({reason}); --plain reads lines as text")
