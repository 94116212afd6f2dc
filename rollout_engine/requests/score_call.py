"""One call of `score_batch`: checked whole before any of it runs."""

from collections.abc import Iterable
from typing import Any

from rollout_engine.config import SamplingParams
from rollout_engine.errors import ArgumentError, about_prompt
from rollout_engine.requests.arguments import as_list
from rollout_engine.requests.encodings import unpadded
from rollout_engine.requests.policy import Policy
from rollout_engine.requests.prompts import PromptEncoder, checked_ids
from rollout_engine.requests.reception import Capacity
from rollout_engine.requests.rules import make_rules
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.validation import is_list, wrong_type


class ScoreCall:
    spans_updates = False

    def __init__(
        self,
        prompts: Iterable[Any],
        completions: Any,
        temperature: float,
        vocabulary: Vocabulary,
        capacity: Capacity,
        **chat: Any,
    ) -> None:
        self._vocabulary = vocabulary
        self._capacity = capacity
        self._encoder = PromptEncoder(vocabulary, capacity.context, chat)
        params = SamplingParams.from_keywords({"temperature": temperature})
        self._rules = make_rules(params, vocabulary, None)
        listed = as_list(prompts, "prompts", "score")
        completions = as_list(completions, "completions", "score")
        if len(completions) != len(listed):
            raise ArgumentError(f"got {len(completions)} completions for {len(listed)} prompts")
        self.groups: list[list[Sequence]] = []
        for index, pair in enumerate(zip(listed, completions, strict=True)):
            with about_prompt(index):
                self.groups.append([self._sequence(*pair)])

    def unfinished_siblings(self) -> list[list[Sequence]]:
        """Gathered by prompt, so that each finds its pages in the cache."""
        siblings: dict[bytes, list[Sequence]] = {}
        for [sequence] in self.groups:
            sequence.finish_reason = None if sequence.unscored else "length"
            if sequence.unscored:
                siblings.setdefault(sequence.prompt.tobytes(), []).append(sequence)
        return list(siblings.values())

    def review(self, arrived: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        return [], []

    def rewind(self) -> None:
        """Scores are recorded in one assignment, so none is ever partial."""

    def start_over(self) -> None:
        """Scores end before the weights change, so none is ever outdated."""

    def result(self, policy: Policy) -> list[list[float]]:
        return [sequence.logprobs()[-1].tolist() for [sequence] in self.groups]

    def _sequence(self, prompt: Any, completion: Any) -> Sequence:
        context, pool_tokens = self._capacity.context, self._capacity.pool_tokens
        ids = self._encoder.encode(prompt)
        completion = unpadded(completion)
        if not is_list(completion):
            raise wrong_type("the completion", "a list of token ids", completion)
        for limit, tokens in (("the context", context), ("the KV cache pool", pool_tokens)):
            if len(ids) + len(completion) > tokens:
                raise ArgumentError(
                    f"its {len(ids)} tokens and the {len(completion)} of the completion exceed "
                    f"{limit} of {tokens}"
                )
        given = checked_ids("the completion", completion, self._vocabulary).tolist()
        return Sequence(ids, self._rules, 0, len(given), given)
