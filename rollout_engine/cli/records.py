"""Split one record of a file into its prompt and the rest, and check the prompt's shape."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rollout_engine.cli.errors import InputError
from rollout_engine.cli.media_parts import Media, is_text_part, kind_of_part

Prompt = str | list[int] | list[dict[str, Any]]

_ID_COLUMNS = ("prompt_ids", "input_ids")
# The first rank present wins: data sets keep the raw question beside the prompt built from it.
COLUMN_RANKS = (
    ("prompt", "messages"),
    ("question", "problem"),
    _ID_COLUMNS,
    ("text",),
)

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs", "continue_final_message")

SURROGATE = re.compile(r"[\ud800-\udfff]")
_OBJECTS_AS_TEXT = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.S)
_ROLE_KEY = re.compile(r"""[{,]\s*["']role["']\s*:""", re.I)
BLANK: tuple[object, ...] = (None, "", [], {})  # what tables pad their rows with


class Entry(NamedTuple):
    prompt: Prompt
    place: str
    """For error messages: "train.jsonl: line 3"."""
    record: dict[str, Any]
    """The row's other columns, as they were read."""
    prompt_fields: dict[str, Any]
    """Those of them that the engine reads with the prompt, such as `tools`."""
    media: Mapping[str, Media] = {}
    """Its pictures and clips, by kind."""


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


def flag_entry(text: str) -> Entry:
    try:
        return to_entry(text, "--prompt")
    except InputError as error:
        raise InputError(f"--prompt: {error}") from None


def to_entry(record: object, place: str, column: str | None = None) -> Entry:
    if not isinstance(record, dict):
        if column is not None:
            raise InputError(f"--column {column} was given, but this record has no columns")
        return Entry(_prompt(record), place, {}, {})
    name = _prompt_column(record, column)
    prompt = _prompt(_unpacked_prompt(record, name))
    others = {key: value for key, value in record.items() if key != name}
    return Entry(prompt, place, others, _prompt_fields(name, others))


def _prompt_column(record: dict[str, Any], column: str | None) -> str:
    names = prompt_columns(record, column)
    if not names:
        raise no_column(record, column)
    names = [name for name in names if record[name] not in BLANK] or names
    if any(record[name] != record[names[0]] for name in names if record[name] not in BLANK):
        raise InputError(f"{' and '.join(names)} could each be the prompt; choose with --column")
    return names[0]


def _unpacked_prompt(record: dict[str, Any], name: str) -> object:
    if not isinstance(value := record[name], str):
        return value
    is_list = fold(name) in ("messages", *_ID_COLUMNS) and value.lstrip().startswith("[")
    is_chat = _OBJECTS_AS_TEXT.fullmatch(value) and _ROLE_KEY.search(value)
    return unpacked(name, value) if is_list or is_chat else value


def unpacked(name: str, value: object) -> Any:
    """Tables often store a nested value as JSON text, and CSV has no other way."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if fold(value) in ("true", "false") else value)
    except (ValueError, RecursionError):
        raise InputError(f"{name} holds text that is not valid JSON: {value!r:.60}") from None


def _prompt_fields(name: str, others: dict[str, Any]) -> dict[str, Any]:
    wanted = (
        (*TEMPLATE_COLUMNS, "attention_mask") if fold(name) == "input_ids" else TEMPLATE_COLUMNS
    )
    fields = {}
    for key, value in others.items():
        if fold(key) in wanted and value not in BLANK:
            if fold(key) in fields:
                raise InputError(f"two columns are named {fold(key)}; rename one")
            try:
                fields[fold(key)] = unpacked(key, value)
            except InputError as error:
                raise InputError(f"{error}; rename the column if it is not for the model") from None
    return {key: value for key, value in fields.items() if value not in BLANK}


def _prompt(value: object) -> Prompt:
    if value in BLANK:
        raise InputError("the prompt is empty")
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, list) and all(type(item) is int for item in value):
        return value
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [_message(item, number) for number, item in enumerate(value, 1)]
    raise InputError(
        f"a prompt is text, a list of chat messages or a list of token ids, not {value!r:.60}"
    )


def _message(fields: dict[str, Any], number: int) -> dict[str, Any]:
    # Nulls stay, since by them the engine knows a chat that a table has padded.
    message: dict[str, Any] = {}
    for key, value in fields.items():
        name = fold(key) if fold(key) in ("role", "content") else key
        if message.get(name) is None:
            message[name] = value
    role = message.get("role")
    if not isinstance(role, str) or not role.strip():
        raise InputError(f"message {number} has no role")
    if fold(role) in ("system", "user", "assistant", "tool"):
        message["role"] = fold(role)  # a template would drop or misprint "User"
    content = message.get("content")
    if isinstance(content, list) and all(map(is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if isinstance(content, str):
        message["content"] = _text(content)
    elif isinstance(content, list) and any(map(kind_of_part, content)):
        for part in content:
            if not kind_of_part(part) and not is_text_part(part):
                raise InputError(f"message {number} has a part that is no text, image or video")
    elif not (message.get("tool_calls") if content is None else message["role"] == "tool"):
        raise InputError(f"the content of message {number} must be text, or parts that have a type")
    return message


def _text(text: str) -> str:
    if bad := SURROGATE.search(text):
        raise InputError(f"the text is not valid Unicode at character {bad.start() + 1}")
    return text
