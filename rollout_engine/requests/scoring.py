"""One call of `score_batch` or `score_top`."""

from collections.abc import Iterable
from typing import Any

from rollout_engine.config import SamplingParams
from rollout_engine.errors import ArgumentError, about_prompt
from rollout_engine.media import overhang
from rollout_engine.requests.arguments import Capacity, as_list
from rollout_engine.requests.request import Policy, Request, Result
from rollout_engine.requests.sampling_setup import SamplingSetup
from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.tokenization.encodings import unpadded
from rollout_engine.tokenization.prompts import PromptEncoder, checked_ids
from rollout_engine.tokenization.vocabulary import Vocabulary
from rollout_engine.validation import is_list, wrong_type


class _Scoring(Request[Result]):
    spans_updates = False

    def __init__(
        self,
        prompts: Iterable[Any],
        completions: Any,
        params: SamplingParams,
        chat: dict[str, Any],
        vocabulary: Vocabulary,
        capacity: Capacity,
    ) -> None:
        self._vocabulary, self._capacity = vocabulary, capacity
        self._encoder = PromptEncoder(vocabulary, capacity.context, chat)
        self._rules = SamplingSetup(params, vocabulary, adapters=capacity.adapters).rules
        listed = as_list(prompts, "prompts", "score")
        completions = as_list(completions, "completions", "score")
        if len(completions) != len(listed):
            raise ArgumentError(f"got {len(completions)} completions for {len(listed)} prompts")
        super().__init__([])
        for index, pair in enumerate(zip(listed, completions, strict=True)):
            with about_prompt(index):
                self.groups.append([self._new_sequence(*pair)])

    def unfinished_siblings(self) -> list[list[Sequence]]:
        """Gathered by prompt, so that each finds its pages in the cache."""
        siblings: dict[bytes, list[Sequence]] = {}
        for sequence in self.sequences():
            sequence.finish_reason = None if sequence.unscored else "length"
            if sequence.unscored:
                siblings.setdefault(sequence.history_key(), []).append(sequence)
        return list(siblings.values())

    def drop_partial_tokens(self) -> None:
        """A score counts once its log-probabilities are recorded, which is one assignment."""

    def _new_sequence(self, prompt: Any, completion: Any) -> Sequence:
        context, limits = self._capacity.context, self._capacity.limits
        completion = unpadded(completion)
        if not is_list(completion):
            raise wrong_type("the completion", "a list of token ids", completion)
        given = checked_ids("the completion", completion, self._vocabulary).tolist()
        ids, media = self._encoder.encode_with_media(prompt, scored=given)
        length = len(ids) + overhang(media) + len(completion)
        if length > limits.longest_sequence(context):
            limit = (
                f"the context of {context}"
                if length > context
                else f"the KV cache pool of {limits.pool_tokens}"
            )
            raise ArgumentError(
                f"its {len(ids)} tokens and the {len(completion)} of the completion exceed {limit}"
            )
        return Sequence(ids, self._rules, 0, len(given), given, media=media)


class ScoreRequest(_Scoring[list[list[float]]]):
    def build_result(self, policy: Policy) -> list[list[float]]:
        return [sequence.logprobs()[-1].tolist() for sequence in self.sequences()]


class TopScoreRequest(_Scoring[list[dict[int, float]]]):
    """Of one completion."""

    include_scored = False

    def build_result(self, policy: Policy) -> list[dict[int, float]]:
        [sequence] = self.sequences()
        tops: list[dict[int, float]] = sequence.details["top_logprobs"]
        if self.include_scored:
            raw = sequence.logprobs()[1].tolist()
            for top, token, logprob in zip(tops, sequence.completion, raw, strict=True):
                top.setdefault(token, logprob)
        return tops
