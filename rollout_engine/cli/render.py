"""Groups as JSON Lines for programs and as text for people."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rollout_engine.cli.media_parts import kind_of_part, parts_of
from rollout_engine.cli.records import Entry, Prompt

if TYPE_CHECKING:
    from rollout_engine import Group

FORMAT_VERSION = 1

# What can drive a terminal, reorder text, or end a line for readers such as str.splitlines.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spell out control characters, bar newline and tab. The escapes are valid in JSON too."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def json_line(entry: Entry, group: Group) -> str:
    return to_json(
        {
            "format_version": FORMAT_VERSION,
            "prompt": _without_padding(entry.prompt),
            "record": entry.record,
            "prompt_ids": group.prompt_ids,
            "seed": group.seed,
            "rollouts": [  # dataclasses.asdict would deep-copy every number
                {f.name: getattr(rollout, f.name) for f in dataclasses.fields(rollout) if f.compare}
                for rollout in group.rollouts
            ],
        }
    )


def to_json(value: Any) -> str:
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_as_json).encode
    try:
        return harmless(encode(value))
    except ValueError:
        return harmless(encode(_finite(value)))


def text_block(line: str) -> str:
    """The view for people of what `json_line` gave."""
    group = json.loads(line)
    lines = [f"=== prompt: {len(group['prompt_ids'])} tokens, seed {group['seed']}"]
    lines.append(_show(group["prompt"]))
    if group["record"]:
        lines += ["--- record", _show(to_json(group["record"]))]
    for rollout in group["rollouts"]:
        size = counted(len(rollout["token_ids"]), "token")
        lines.append(f"--- rollout {rollout['index']}: {size}, {rollout['finish_reason']}")
        lines.append(_show(rollout["token_ids" if rollout["text"] is None else "text"]))
    return "\n".join(lines) + "\n"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _without_padding(prompt: Any) -> Any:
    from rollout_engine.tokenization.tables import restored_messages  # imports numpy

    return restored_messages(prompt)[0] if isinstance(prompt[0], dict) else prompt


def _show(content: Prompt) -> str:
    if not isinstance(content, str):
        turns = [f"{m['role']}: {_show_content(m)}" for m in content if isinstance(m, dict)]
        content = "\n".join(turns) or str(content)
    return textwrap.indent(harmless(content), "    ")  # so that no text can pass for a heading


def _show_content(message: dict[str, Any]) -> str:
    texts = [f"<{kind}>" if (kind := kind_of_part(p)) else p["text"] for p in parts_of([message])]
    return "".join(texts) or str(message.get("content", ""))


def _as_json(value: object) -> object:
    """For a sampling mask, a stored picture, and what Parquet has but JSON lacks, like bytes."""
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    """JSON has no infinity, so the log-probability of an impossible token becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
