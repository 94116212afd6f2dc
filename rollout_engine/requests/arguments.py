"""A call's prompts as a list, and its keywords as parameters for each of them."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from rollout_engine.config import MAX_ROLLOUTS_PER_CALL, SamplingParams
from rollout_engine.errors import ArgumentError, about_prompt
from rollout_engine.requests.encodings import is_batch, is_encoding, rows
from rollout_engine.requests.prompts import CHAT_KEYWORDS
from rollout_engine.validation import is_list, items, one_for_each, wrong_type

_PER_PROMPT = ("n", "seed", "max_new_tokens")


def as_list(values: Any, name: str, singular_call: str) -> list[Any]:
    if is_encoding(values) and is_batch(values):
        _check_total(len(values["input_ids"]))
        return rows(values)
    is_mapping = hasattr(values, "keys") and getattr(values, "ndim", None) != 1  # not a Series
    if isinstance(values, str | bytes) or is_mapping or not isinstance(values, Iterable):
        raise wrong_type(name, f"a list of {name} ({singular_call} takes one)", values)
    listed = list(islice(values, MAX_ROLLOUTS_PER_CALL + 1))
    _check_total(len(listed))
    return listed


def split_params(
    keywords: dict[str, Any], prompts: int
) -> tuple[SamplingParams, list[SamplingParams]]:
    """What all prompts have in common, and each prompt's own parameters."""
    lists = {
        name: items(name, keywords[name], MAX_ROLLOUTS_PER_CALL)
        for name in _PER_PROMPT
        if is_list(keywords.get(name))
    }
    for name, values in lists.items():
        one_for_each(name, values, prompts, "prompts")
    single = {name: value for name, value in keywords.items() if name not in lists}
    common = SamplingParams.from_keywords(single, [*CHAT_KEYWORDS, "pruner"])
    per_prompt = [common] * prompts
    for index, row in enumerate(zip(*lists.values(), strict=True)):
        with about_prompt(index):
            per_prompt[index] = replace(common, **dict(zip(lists, row, strict=True)))
    _check_total(sum(params.n for params in per_prompt))
    return common, per_prompt


def _check_total(rollouts: int) -> None:
    if rollouts > MAX_ROLLOUTS_PER_CALL:
        raise ArgumentError(
            f"prompts times n gives {rollouts:,} rollouts or more; "
            f"the limit for one call is {MAX_ROLLOUTS_PER_CALL:,}"
        )
