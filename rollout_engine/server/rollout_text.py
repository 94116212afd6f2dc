"""A rollout's text as vLLM and SGLang have it, whose clients choose what is left out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rollout_engine.outputs import Rollout


def rollout_text(
    rollout: Rollout,
    tokenizer: Any,
    stops: Sequence[str],
    skip_special_tokens: bool,
    keep_stop: bool,
) -> str:
    """Without the string or the token that ended the rollout, unless `keep_stop` is true."""
    decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
    text: str = decode(rollout.token_ids)
    if rollout.finish_reason != "stop":
        return text
    if stop := first_stop(text, stops):
        return text[: text.find(stop) + keep_stop * len(stop)]
    return text if keep_stop else str(decode(rollout.token_ids[:-1]))


def first_stop(text: str, stops: Sequence[str]) -> str | None:
    return min((stop for stop in sorted(stops) if stop in text), key=text.find, default=None)
