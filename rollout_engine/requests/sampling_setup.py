"""Sampling parameters, checked against the model and turned into the scheduler's rules."""

from itertools import chain
from operator import attrgetter

import numpy as np

from rollout_engine.config import SamplingParams
from rollout_engine.errors import ArgumentError
from rollout_engine.sampling.metadata import DRAW, TOKEN_DETAILS, is_penalised
from rollout_engine.sampling.rules import NoEarlyStop, Rules
from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.tokenization.detokenizer import context_of, continuation
from rollout_engine.tokenization.prompts import checked_ids
from rollout_engine.tokenization.stop_strings import StopStrings
from rollout_engine.tokenization.vocabulary import Vocabulary

_MAX_INVERSE_TEMPERATURE = 1e30  # greedy in effect, and tempered logits stay finite in fp32
_DISTRIBUTION = (
    "inverse_temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class SamplingSetup:
    """What the groups of a call share if they sample alike.

    They may still differ from its `params` in those that `GROUP_KEYWORDS` names.
    """

    def __init__(
        self,
        params: SamplingParams,
        vocabulary: Vocabulary,
        route_shape: tuple[int, int] | None = None,
    ) -> None:
        checked_ids("prefix", params.prefix, vocabulary)
        self.params, self.vocabulary, self.route_shape = params, vocabulary, route_shape
        self._stop_strings = StopStrings(params.stop, vocabulary) if params.stop else None
        self.rules = _make_rules(params, vocabulary, self._stop_strings)

    def text(self, sequence: Sequence) -> str | None:
        """Of a sequence that has ended."""
        if self.vocabulary.tokenizer is None:
            return None
        completion, start = sequence.completion, sequence.prefix_length
        backwards = chain(reversed(completion[:start]), sequence.prompt[::-1])
        text = continuation(
            self.vocabulary, context_of(self.vocabulary, backwards), completion[start:]
        )
        if self._stop_strings and sequence.finish_reason == "stop":
            overhang = self._stop_strings.overhang(sequence.prompt, completion)
            text = text[: max(0, len(text) - overhang)]  # it may start in the prefix
        return text


GROUP_KEYWORDS = ("n", "seed", "max_new_tokens", "first_index")
setup_key = attrgetter(
    *(name for name in SamplingParams.field_names() if name not in GROUP_KEYWORDS)
)


def _make_rules(
    params: SamplingParams, vocabulary: Vocabulary, stop_strings: StopStrings | None
) -> Rules:
    draw = np.zeros((), DRAW)
    draw["inverse_temperature"] = inverse_temperature(params.temperature)
    draw["top_k"] = max(params.top_k or 0, 0)
    draw["top_p"] = params.top_p
    draw["min_p"] = params.min_p
    draw["repetition_penalty"] = params.repetition_penalty
    draw["presence_penalty"] = params.presence_penalty
    draw["frequency_penalty"] = params.frequency_penalty
    draw["top_logprobs"] = params.top_logprobs
    draw["sampling_mask"] = params.sampling_mask
    stop_ids = _stop_ids(params, vocabulary)
    return Rules(
        draw,
        stop_ids,
        params.min_new_tokens,
        stop_strings,
        distribution=tuple(float(draw[name]) for name in _DISTRIBUTION),
        penalised=bool(is_penalised(draw)),
        mask=NoEarlyStop(params.min_new_tokens, stop_ids)
        if params.min_new_tokens and stop_ids
        else None,
        details=tuple(name for name in TOKEN_DETAILS if getattr(params, name)),
    )


def inverse_temperature(temperature: float) -> float:
    return min(1 / temperature, _MAX_INVERSE_TEMPERATURE) if temperature else 0


def _stop_ids(params: SamplingParams, vocabulary: Vocabulary) -> frozenset[int]:
    ids = set(checked_ids("stop_token_ids", params.stop_token_ids, vocabulary).tolist())
    if not params.ignore_eos:
        ids |= vocabulary.eos_ids
    # A special token never shows in the text, so naming it means its id.
    ids |= {vocabulary.special_ids[stop] for stop in params.stop if stop in vocabulary.special_ids}
    if params.min_new_tokens and len(ids.union(vocabulary.unknown_ids.tolist())) == vocabulary.size:
        raise ArgumentError("min_new_tokens cannot be met: every token is in stop_token_ids")
    return frozenset(ids)
