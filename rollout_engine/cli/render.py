"""Groups as JSON Lines for programs and as text for people."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rollout_engine.cli.records import Prompt

if TYPE_CHECKING:
    from rollout_engine import Group

FORMAT_VERSION = 1

# What can drive a terminal, reorder text, or end a line for readers such as str.splitlines.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spell out control characters, bar newline and tab. The escapes are valid in JSON too."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def json_line(prompt: Prompt, group: Group) -> str:
    record = {
        "format_version": FORMAT_VERSION,
        "prompt": prompt,
        "prompt_ids": group.prompt_ids,
        "seed": group.seed,
        "rollouts": [  # dataclasses.asdict would deep-copy every number
            {f.name: getattr(rollout, f.name) for f in dataclasses.fields(rollout) if f.compare}
            for rollout in group.rollouts
        ],
    }
    # A Parquet message may carry extras that JSON lacks, such as a timestamp.
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode
    try:
        return harmless(encode(record))
    except ValueError:
        return harmless(encode(_finite(record)))


def text_block(prompt: Prompt, group: Group) -> str:
    lines = [f"=== prompt: {len(group.prompt_ids)} tokens, seed {group.seed}", _show(prompt)]
    for rollout in group.rollouts:
        size = _count(len(rollout.token_ids), "token")
        lines.append(f"--- rollout {rollout.index}: {size}, {rollout.finish_reason}")
        lines.append(_show(rollout.token_ids if rollout.text is None else rollout.text))
    return "\n".join(lines) + "\n"


def summary(groups: Sequence[Group], seconds: float) -> str:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    tokens = sum(len(rollout.token_ids) for rollout in rollouts)
    reasons = Counter(rollout.finish_reason for rollout in rollouts).most_common()
    return (
        f"{_count(len(groups), 'prompt')}, {_count(len(rollouts), 'rollout')} "
        f"({', '.join(f'{count:,} {reason}' for reason, count in reasons)}), "
        f"{_count(tokens, 'token')} in {seconds:.1f} s: {tokens / seconds:,.0f} tokens/s"
    )


def _show(content: Prompt) -> str:
    if not isinstance(content, str):
        turns = [f"{m['role']}: {m.get('content', '')}" for m in content if isinstance(m, dict)]
        content = "\n".join(turns) or str(content)
    return textwrap.indent(harmless(content), "    ")  # so that no text can pass for a heading


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _finite(value: Any) -> Any:
    """JSON has no infinity, so the log-probability of an impossible token becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
