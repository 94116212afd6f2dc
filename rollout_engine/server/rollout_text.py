"""A rollout's text as vLLM and SGLang have it, whose clients choose what is left out."""

from collections.abc import Sequence
from functools import partial
from os.path import commonprefix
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
    before: str = decode(rollout.token_ids[:-1])
    if found := final_stop(text, before, stops):
        start, stop = found
        return text[: start + keep_stop * len(stop)]
    return text if keep_stop else before


def final_stop(text: str, before: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """The stop string that the last token completed, after its start. `before` lacks that token.

    Earlier ones did not end the rollout, as they came below `min_new_tokens`.
    """
    old = len(commonprefix([text, before]))
    found = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in stops)
    return min((each for each in found if each[0] >= 0), default=None)
