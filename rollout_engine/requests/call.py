"""One call of `generate_groups` or `submit`: checked whole before any of it runs."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from os.path import commonprefix
from typing import Any

from rollout_engine.config import SamplingParams
from rollout_engine.errors import ArgumentError, ArgumentTypeError, PromptError
from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.noise import refresh_share, renewals, rollout_keys
from rollout_engine.outputs import Group, Rollout
from rollout_engine.requests.arguments import as_list, split_params
from rollout_engine.requests.prompts import checked_ids, encode_prompt
from rollout_engine.requests.rules import make_rules
from rollout_engine.requests.stop_strings import StopStrings
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.speculation.history import History
from rollout_engine.speculation.lenience import lenient_offer


@dataclass(frozen=True)
class Capacity:
    context: int
    pool_tokens: int


@dataclass(frozen=True)
class _Request:
    prompt: Ints
    seed: int
    sequences: list[Sequence]


class Call:
    spans_updates = True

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
        listed = as_list(prompts, "prompts", "generate_group")
        self._params, per_prompt = split_params(keywords, len(listed))
        checked_ids("prefix", self._params.prefix, vocabulary)
        stops = self._params.stop
        self._stop_strings = StopStrings(stops, vocabulary) if stops else None
        self._rules = make_rules(self._params, vocabulary, self._stop_strings)
        checked = [
            self._check(*numbered) for numbered in enumerate(zip(listed, per_prompt, strict=True))
        ]

        self._fresh = any(params.seed is None for params in per_prompt)
        fresh = fresh_seed() if self._fresh else 0
        started: Counter[tuple[bytes, int]] = Counter()
        self._requests = []
        for (prompt, budget), params in zip(checked, per_prompt, strict=True):
            seed = fresh if params.seed is None else params.seed
            # A repeated prompt continues the indices, or its rollouts would repeat too.
            first = params.first_index + started[prompt.tobytes(), seed]
            started[prompt.tobytes(), seed] += params.n
            indices = range(first, first + params.n)
            keys = rollout_keys(seed, prompt, indices, params.epoch, params.refresh)
            sequences = [
                self._start(prompt, *pair, budget) for pair in zip(indices, keys, strict=True)
            ]
            self._requests.append(_Request(prompt, seed, sequences))
        self.groups = [request.sequences for request in self._requests]

    def offer_earlier_rollouts(self, history: History) -> None:
        """If `lenience` asks for it. A rollout whose noise this epoch renews starts afresh."""
        lenience, epoch = self._params.lenience, self._params.epoch
        if lenience is None:
            return
        if not history.capacity:
            raise ArgumentError("lenience reuses earlier rollouts, but history_tokens is 0")
        share = refresh_share(self._params.refresh)
        for request in self._requests:
            earlier = history.of(request.prompt)
            for sequence in request.sequences:
                index = sequence.index
                renewed = share and renewals(index, epoch, share) > renewals(
                    index, epoch - 1, share
                )
                if index in earlier and not renewed:
                    sequence.offer = lenient_offer(sequence, earlier[index], lenience)

    def unfinished_siblings(self) -> list[list[Sequence]]:
        """The sequences to run, gathered by prompt so that a repeated one is prefilled once."""
        siblings: dict[bytes, list[Sequence]] = {}
        for request in self._requests:
            # A prefix may already have ended them.
            if unfinished := [s for s in request.sequences if not s.check_finished()]:
                siblings.setdefault(request.prompt.tobytes(), []).extend(unfinished)
        return list(siblings.values())

    def unrefreshed_keys(self) -> list[int]:
        """Of each group's first rollout, if it starts afresh on a seed that the caller gave."""
        params = self._params
        if self._fresh or params.refresh is not None or params.prefix or not params.temperature:
            return []
        return [sequences[0].key for sequences in self.groups]

    def rewind(self) -> None:
        for sequence in chain.from_iterable(self.groups):
            sequence.drop_partial_token()

    def result(self, version: int) -> list[Group]:
        return [
            Group(
                prompt_ids=request.prompt.tolist(),
                seed=request.seed,
                rollouts=[self._rollout(sequence, version) for sequence in request.sequences],
                prefix_ids=list(self._params.prefix),
                pad_token_id=self._vocabulary.pad_id,
            )
            for request in self._requests
        ]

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

    def _start(self, prompt: Ints, index: int, key: int, budget: int) -> Sequence:
        params = self._params
        sequence = Sequence(
            prompt, self._rules, key, budget, list(params.prefix), len(params.prefix), index=index
        )
        if params.top_logprobs:
            sequence.top_logprobs = []
        return sequence

    def _rollout(self, sequence: Sequence, version: int) -> Rollout:
        assert sequence.finish_reason
        sampled, raw, tempered = sequence.logprobs().tolist()
        return Rollout(
            token_ids=sequence.completion[len(self._params.prefix) :],
            logprobs=sampled,
            raw_logprobs=raw,
            tempered_logprobs=tempered,
            versions=list(sequence.versions(version)),
            text=None if self._vocabulary.tokenizer is None else self._text(sequence),
            finish_reason=sequence.finish_reason,
            index=sequence.index,
            top_logprobs=sequence.top_logprobs,
            reused_tokens=sequence.reused,
        )

    def _text(self, sequence: Sequence) -> str:
        text = self._vocabulary.decode(sequence.completion)
        if self._stop_strings and sequence.finish_reason == "stop":
            text = text[: len(text) - self._stop_strings.overhang(sequence.completion)]
        if self._params.prefix:
            # Decoded with the prefix, which may end inside a character or before a space.
            text = text[len(commonprefix([text, self._prefix_text])) :]
        return text

    @cached_property
    def _prefix_text(self) -> str:
        return self._vocabulary.decode(list(self._params.prefix))
