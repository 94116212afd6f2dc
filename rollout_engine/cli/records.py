"""Find the prompt in one record of a file, and check its shape."""

import json
import re
from collections.abc import Iterable
from typing import Any

from rollout_engine.cli.errors import InputError

Prompt = str | list[int] | list[dict[str, Any]]

# The first rank present wins: data sets keep the raw question beside the prompt built from it.
COLUMN_RANKS = (
    ("prompt", "messages"),
    ("question", "problem"),
    ("prompt_ids", "input_ids"),
    ("text",),
)

SURROGATE = re.compile(r"[\ud800-\udfff]")


def fold(name: str) -> str:
    return name.strip().casefold()


def prompt_columns(names: Iterable[str], column: str | None) -> list[str]:
    """The names among `names` that may hold the prompt; `column` is the user's choice."""
    names = list(names)
    if column in names:
        return [column]
    for rank in COLUMN_RANKS if column is None else [(fold(column),)]:
        if found := [name for name in names if fold(name) in rank]:
            return found
    return []


def no_column(names: Iterable[str], column: str | None) -> InputError:
    wanted = "prompt, messages, question or problem" if column is None else repr(column)
    found = ", ".join(names)[:200] or "none"
    return InputError(f"no {wanted} column (found: {found}); name the right one with --column")


def is_message(value: object) -> bool:
    return isinstance(value, dict) and {"role", "content"} <= set(map(fold, value))


def to_prompt(record: object, column: str | None = None) -> Prompt:
    if isinstance(record, dict):
        record = _pick(record, column)
    elif column is not None:
        raise InputError(f"--column {column} was given, but this record has no columns")
    if record is None or record in ("", []):
        raise InputError("the prompt is empty")
    if isinstance(record, str):
        return _text(record)
    if isinstance(record, list) and all(type(item) is int for item in record):
        return record
    if isinstance(record, list) and all(isinstance(item, dict) for item in record):
        return [_message(item, number) for number, item in enumerate(record, 1)]
    raise InputError(
        f"a prompt is text, a list of chat messages or a list of token ids, not {record!r:.60}"
    )


def _pick(record: dict[str, Any], column: str | None) -> object:
    names = prompt_columns(record, column)
    if not names:
        raise no_column(record, column)
    names = [name for name in names if record[name] is not None]  # tables pad with nulls
    if not names:
        return None
    value = record[names[0]]
    if any(record[name] != value for name in names):
        raise InputError(f"{' and '.join(names)} could each be the prompt; choose with --column")
    if fold(names[0]) == "messages" and isinstance(value, str) and value.lstrip().startswith("["):
        try:
            return json.loads(value)  # tables often store nested values as JSON text
        except (ValueError, RecursionError):
            raise InputError(f"{names[0]} holds a list as text that is not valid JSON") from None
    return value


def _message(fields: dict[str, Any], number: int) -> dict[str, Any]:
    # Nulls are a table's padding, and chat templates test whether a key is there at all.
    message = {
        fold(key) if fold(key) in ("role", "content") else key: value
        for key, value in fields.items()
        if value is not None
    }
    role = message.get("role")
    if not isinstance(role, str) or not role.strip():
        raise InputError(f"message {number} has no role")
    if fold(role) in ("system", "user", "assistant", "tool"):
        message["role"] = fold(role)  # a template would drop or misprint "User"
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if isinstance(content, str):
        message["content"] = _text(content)
    elif content is not None or "tool_calls" not in message:
        raise InputError(f"the content of message {number} must be text")
    return message


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _text(text: str) -> str:
    if bad := SURROGATE.search(text):
        raise InputError(f"the text is not valid Unicode at character {bad.start() + 1}")
    return text
