"""The keywords of an episode, checked when they are made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollout_engine.config import MAX_STOPS
from rollout_engine.errors import ArgumentError
from rollout_engine.validation import (
    MAX_INT32,
    Checked,
    choice,
    integer,
    is_list,
    token_ids,
    wrong_type,
)

MAX_WORKERS = 64
Text = str | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class HogwildOptions(Checked):
    """The keywords of `generate_hogwild` beside those of sampling. docs/methods.md defines each."""

    workers: int = 2
    layout: str = "combined"
    preamble: Text | None = None
    others_header: Text | None = None
    own_header: Text | None = None
    label: Text | None = None
    nudge: Text | None = None
    nudge_every: int = 256
    step_end_ids: Sequence[int] = ()
    answer_pattern: str | None = None
    answer_suffix: Text | None = None
    answer_tokens: int = 16

    def __post_init__(self) -> None:
        self._check("workers", integer, 1, MAX_WORKERS)
        self._check("layout", choice, ("combined", "contiguous", "interleaved"))
        for name in ("preamble", "others_header", "own_header", "label", "nudge", "answer_suffix"):
            self._check_optional(name, _text)
        self._check("nudge_every", integer, 1, MAX_INT32)
        self._check("step_end_ids", token_ids, MAX_STOPS)
        self._check_optional("answer_pattern", _pattern)
        self._check("answer_tokens", integer, 0, MAX_INT32)


def _text(name: str, value: Any) -> Text:
    if not isinstance(value, str) and not is_list(value):
        raise wrong_type(name, "a string or a list of token ids", value)
    return value if isinstance(value, str) else token_ids(name, value, 2**24)


def _pattern(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a regular expression in a string", value)
    try:
        re.compile(value)
    except re.error as error:
        raise ArgumentError(f"{name} is no regular expression: {error}") from None
    return value


_DEFAULTS = {
    "preamble": (
        "\n\nYou are one of {workers} workers who solve this together, all writing at the same "
        "time. Agree at once on who takes which part. Read what the others have written as you go, "
        "and never repeat their work. Write short steps, with a blank line after each. Whoever has "
        "the final answer gives it in \\boxed{}."
    ),
    "others_header": "\n\nWhat the other workers are writing:",
    "own_header": "\n\nWhat I am writing:",
    "label": "\n\nWorker {worker}, step {step}:",
    "nudge": " First, is another worker already doing this? (yes/no)",
    "answer_pattern": r"\\boxed\{((?:[^{}]|\{[^{}]*\})+)\}",
    "answer_suffix": "\n\nTime is up. From the work above, the final answer is \\boxed{",
}


def with_wording(options: HogwildOptions, has_tokenizer: bool) -> HogwildOptions:
    """Fills in every text that is None. An empty preamble, or no tokenizer, leaves them empty."""
    silent = options.preamble in ("", ()) or not has_tokenizer
    missing = {name: "" if silent else text for name, text in _DEFAULTS.items()}
    if options.workers == 1 or options.layout == "interleaved":  # nobody is seen at work
        missing |= {"others_header": "", "own_header": ""}
    texts = {name: text for name, text in missing.items() if getattr(options, name) is None}
    return replace(options, **texts)  # type: ignore[arg-type]


def fill(template: str, **numbers: int) -> str:
    """Unlike `str.format`, it leaves all other braces alone."""
    for name, number in numbers.items():
        template = template.replace(f"{{{name}}}", str(number))
    return template
