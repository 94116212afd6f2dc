"""One call of `generate_groups`: checked whole before any of it runs."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from os.path import commonprefix
from typing import Any

import numpy as np

from rollout_engine.config import MAX_ROLLOUTS_PER_CALL, SamplingParams
from rollout_engine.errors import ArgumentError, ArgumentTypeError, PromptError
from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.noise import rollout_keys
from rollout_engine.kernels.sampling import DRAW
from rollout_engine.outputs import Group, Rollout
from rollout_engine.requests.prompts import checked_ids, encode_prompt
from rollout_engine.requests.stop_strings import StopStrings
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.scheduling.sequence import Rules, Sequence
from rollout_engine.validation import is_list, items, wrong_type

_PER_PROMPT = ("n", "seed", "max_new_tokens")
_MAX_INVERSE_TEMPERATURE = 1e30  # greedy in effect, and tempered logits stay finite in fp32


@dataclass(frozen=True)
class Capacity:
    context: int
    pool_tokens: int


@dataclass(frozen=True)
class _Request:
    prompt: Ints
    seed: int
    indices: range
    sequences: list[Sequence]


class Call:
    def __init__(
        self,
        prompts: Iterable[Any],
        keywords: dict[str, Any],
        vocabulary: Vocabulary,
        capacity: Capacity,
        fresh_seed: Callable[[], int],
    ) -> None:
        self._vocabulary = vocabulary
        self._capacity = capacity
        listed = _list_prompts(prompts)
        self._params, per_prompt = _split_params(keywords, len(listed))
        self._stop_strings: StopStrings | None = None
        self._rules = self._make_rules()
        checked = [
            self._check(*numbered) for numbered in enumerate(zip(listed, per_prompt, strict=True))
        ]

        fresh = fresh_seed() if any(params.seed is None for params in per_prompt) else 0
        started: Counter[tuple[bytes, int]] = Counter()
        self._requests = []
        for (prompt, budget), params in zip(checked, per_prompt, strict=True):
            seed = fresh if params.seed is None else params.seed
            # A repeated prompt continues the indices, or its rollouts would repeat too.
            first = params.first_index + started[prompt.tobytes(), seed]
            started[prompt.tobytes(), seed] += params.n
            indices = range(first, first + params.n)
            sequences = [
                self._start(prompt, key, budget) for key in rollout_keys(seed, prompt, indices)
            ]
            self._requests.append(_Request(prompt, seed, indices, sequences))

    @property
    def total_rollouts(self) -> int:
        return sum(len(request.sequences) for request in self._requests)

    def unfinished_siblings(self) -> list[list[Sequence]]:
        """The sequences to run, gathered by prompt so that a repeated one is prefilled once."""
        siblings: dict[bytes, list[Sequence]] = {}
        for request in self._requests:
            # A prefix may already have ended them.
            if unfinished := [s for s in request.sequences if not s.check_finished()]:
                siblings.setdefault(request.prompt.tobytes(), []).extend(unfinished)
        return list(siblings.values())

    def groups(self, version: int) -> list[Group]:
        return [
            Group(
                prompt_ids=request.prompt.tolist(),
                seed=request.seed,
                rollouts=[
                    self._rollout(sequence, index, version)
                    for sequence, index in zip(request.sequences, request.indices, strict=True)
                ],
                prefix_ids=list(self._params.prefix),
                pad_token_id=self._vocabulary.pad_id,
            )
            for request in self._requests
        ]

    def _make_rules(self) -> Rules:
        params, vocabulary = self._params, self._vocabulary
        checked_ids("prefix", params.prefix, vocabulary)
        stop_ids = set(checked_ids("stop_token_ids", params.stop_token_ids, vocabulary).tolist())
        if not params.ignore_eos:
            stop_ids |= vocabulary.eos_ids
        if params.stop:
            if vocabulary.tokenizer is None:
                raise ArgumentError("stop needs a tokenizer, and this engine has none")
            self._stop_strings = StopStrings(params.stop, vocabulary)
            # A special token never shows in the text, so naming it means its id.
            special = vocabulary.special_ids
            stop_ids |= {special[stop] for stop in params.stop if stop in special}
        if (
            params.min_new_tokens
            and len(stop_ids.union(vocabulary.unknown_ids.tolist())) == vocabulary.size
        ):
            raise ArgumentError("min_new_tokens cannot be met: every token is in stop_token_ids")

        draw = np.zeros((), DRAW)
        for name in (
            "top_p",
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
        ):
            draw[name] = getattr(params, name)
        if params.temperature:
            draw["inverse_temperature"] = min(1 / params.temperature, _MAX_INVERSE_TEMPERATURE)
        draw["top_k"] = max(params.top_k or 0, 0)
        draw["top_logprobs"] = params.top_logprobs
        return Rules(draw, frozenset(stop_ids), params.min_new_tokens, self._stop_strings)

    def _check(self, index: int, request: tuple[Any, SamplingParams]) -> tuple[Ints, int]:
        """The prompt's ids, and the most tokens that its completions may have."""
        prompt, params = request
        context, pool_tokens = self._capacity.context, self._capacity.pool_tokens
        try:
            ids = encode_prompt(prompt, self._vocabulary, context)
        except (ArgumentError, ArgumentTypeError) as error:
            raise PromptError(index, str(error)) from error.__cause__
        budget = min(params.max_new_tokens or context, context - len(ids))
        if len(params.prefix) > budget:
            raise PromptError(
                index,
                f"its {len(ids)} tokens and the {len(params.prefix)} of prefix exceed "
                f"the context of {context}",
            )
        if len(ids) + budget > pool_tokens:
            raise PromptError(
                index,
                f"one sequence needs {len(ids) + budget} tokens ({len(ids)} of prompt and "
                f"{budget} new), but the KV cache pool holds {pool_tokens}; lower max_new_tokens, "
                "or raise kv_cache_tokens or memory_fraction",
            )
        return ids, budget

    def _start(self, prompt: Ints, key: int, budget: int) -> Sequence:
        params = self._params
        sequence = Sequence(prompt, self._rules, key, budget, list(params.prefix))
        if params.top_logprobs:
            sequence.top_logprobs = []
        return sequence

    def _rollout(self, sequence: Sequence, index: int, version: int) -> Rollout:
        assert sequence.finish_reason
        return Rollout(
            token_ids=sequence.completion[len(self._params.prefix) :],
            logprobs=sequence.logprobs,
            raw_logprobs=sequence.raw_logprobs,
            tempered_logprobs=sequence.tempered_logprobs,
            versions=[version] * len(sequence.logprobs),
            text=None if self._vocabulary.tokenizer is None else self._text(sequence),
            finish_reason=sequence.finish_reason,
            index=index,
            top_logprobs=sequence.top_logprobs,
        )

    def _text(self, sequence: Sequence) -> str:
        text = self._vocabulary.decode(sequence.completion)
        if self._stop_strings and sequence.finish_reason == "stop":
            text = text[: len(text) - self._stop_strings.overhang(sequence.completion)]
        if self._params.prefix:
            # Decoded with the prefix, which may end inside a character or before a space.
            before = self._vocabulary.decode(list(self._params.prefix))
            text = text[len(commonprefix([text, before])) :]
        return text


def _list_prompts(prompts: Any) -> list[Any]:
    if (
        isinstance(prompts, str | bytes)
        or hasattr(prompts, "keys")
        or not isinstance(prompts, Iterable)
    ):
        raise wrong_type("prompts", "a list of prompts (generate_group takes one)", prompts)
    listed = list(islice(prompts, MAX_ROLLOUTS_PER_CALL + 1))
    _check_total(len(listed))
    return listed


def _split_params(
    keywords: dict[str, Any], prompts: int
) -> tuple[SamplingParams, list[SamplingParams]]:
    """What all prompts have in common, and each prompt's own parameters."""
    lists = {
        name: items(name, keywords[name], MAX_ROLLOUTS_PER_CALL)
        for name in _PER_PROMPT
        if is_list(keywords.get(name))
    }
    for name, values in lists.items():
        if len(values) != prompts:
            raise ArgumentError(f"{name} has {len(values)} values for {prompts} prompts")
    common = SamplingParams(**{k: v for k, v in keywords.items() if k not in lists})
    per_prompt = [common] * prompts
    for index, row in enumerate(zip(*lists.values(), strict=True)):
        try:
            per_prompt[index] = replace(common, **dict(zip(lists, row, strict=True)))
        except (ArgumentError, ArgumentTypeError) as error:
            raise PromptError(index, str(error)) from None
    _check_total(sum(params.n for params in per_prompt))
    return common, per_prompt


def _check_total(rollouts: int) -> None:
    if rollouts > MAX_ROLLOUTS_PER_CALL:
        raise ArgumentError(
            f"prompts times n gives {rollouts:,} rollouts or more; "
            f"the limit for one call is {MAX_ROLLOUTS_PER_CALL:,}"
        )
