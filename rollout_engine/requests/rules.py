"""Sampling parameters, in the form that the scheduler and the sampler read."""

import numpy as np

from rollout_engine.config import SamplingParams
from rollout_engine.errors import ArgumentError
from rollout_engine.kernels.sampling import DRAW, is_penalised
from rollout_engine.requests.prompts import checked_ids
from rollout_engine.requests.stop_strings import StopStrings
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.scheduling.sequence import Rules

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


def make_rules(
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
    distribution = tuple(float(draw[name]) for name in _DISTRIBUTION)
    stop_ids = _stop_ids(params, vocabulary)
    penalised = bool(is_penalised(draw))
    return Rules(draw, stop_ids, params.min_new_tokens, stop_strings, distribution, penalised)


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
