"""Undoes what a Parquet file does to a chat.

A column has one type, so every mapping in it gets the keys of all the others, with nulls. pandas
also returns arrays for lists, and floats for those whole numbers that have nulls in their column.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_MAY_BE_NULL = ("default", "const")  # in a JSON schema


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def is_media_part(value: Any) -> bool:
    return isinstance(value, Mapping) and str(value.get("type")) in ("image", "video")


def from_arrow(value: Any) -> Any:
    """One of pyarrow's scalars as Python's value. Anything else stays as it is."""
    return value.as_py() if hasattr(value, "as_py") else value


def walk(value: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    """The value and all those within it, each with its key if it is in a mapping."""
    yield key, value
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from walk(item, name)
    elif isinstance(value, list | tuple) or _is_array_of_objects(value):
        for item in value:
            yield from walk(item)


def plain(value: Any) -> Any:
    """A copy that has lists for arrays, but shares pictures and clips."""
    if is_media_part(value):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def restored_messages(messages: list[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], bool]:
    """The messages as they were written, and whether that took a guess."""
    # In a table even the user's messages have `tool_calls`. Elsewhere a null argument is meant.
    tabular = all(message.keys() == messages[0].keys() for message in messages)
    restored, guessed = [], False
    for message in messages:
        fields = {name: value for name, value in message.items() if not is_missing(value)}
        if tabular and "tool_calls" in fields:
            calls = fields["tool_calls"]
            fields["tool_calls"] = _restored(calls, isinstance(calls, np.ndarray))
            guessed |= any(
                name == "arguments" and isinstance(item, Mapping) for name, item in walk(calls)
            )
        restored.append(plain(fields))
    return restored, guessed


def restored_tools(tools: Any) -> tuple[list[Any], bool]:
    """The schemas as they were written, and whether that took a guess."""
    values = list(walk(tools))
    by_pandas = any(isinstance(value, np.ndarray) for _, value in values)
    nulls = {key for key, value in values if key is not None and is_missing(value)}
    if not by_pandas and nulls.issubset(_MAY_BE_NULL):
        return plain(tools), False
    return _restored(tools, by_pandas), True


def restored_variables(variables: Mapping[str, Any], by_pandas: bool) -> tuple[Any, bool]:
    """The same for a template's variables. A row has nulls for those that only other rows set."""
    given = {name: value for name, value in variables.items() if not is_missing(value)}
    floats = [name for name, value in given.items() if by_pandas and _is_whole_float(value)]
    return plain(given | {name: int(given[name]) for name in floats}), bool(floats)


def _restored(value: Any, by_pandas: bool) -> Any:
    if isinstance(value, Mapping):
        return {
            name: int(item) if by_pandas and _is_whole_float(item) else _restored(item, by_pandas)
            for name, item in value.items()
            if not is_missing(item)
        }
    if isinstance(value, list | tuple) or _is_array_of_objects(value):
        return [_restored(item, by_pandas) for item in value]
    return plain(value)


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _is_array_of_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
