"""What the token routes of vLLM and SGLang both return beside ids and log-probabilities."""

from collections.abc import Iterable

from rollout_engine.config import SamplingParams
from rollout_engine.outputs import Rollout
from rollout_engine.server.errors import ApiError

MAX_MASK_IDS = 2**25  # in one answer


def truncates(params: SamplingParams) -> bool:
    cuts = (params.top_k or 0) > 0 or params.top_p < 1 or params.min_p > 0
    return cuts and params.temperature > 0


def has_alternatives(params: SamplingParams, mode: str) -> bool:
    """Whether other tokens' log-probabilities can be given in the kind that the sampled one has."""
    if mode != "processed_logprobs" or params.temperature == 0:
        return True
    return not (
        truncates(params)
        or params.repetition_penalty != 1
        or any((params.presence_penalty, params.frequency_penalty, params.min_new_tokens))
        or any((params.logit_bias, params.allowed_token_ids))
        or any(each is not None for each in (params.json_schema, params.regex, params.choice))
    )


def check_mask_size(rollouts: Iterable[Rollout]) -> None:
    """Without top-k, each token's mask can be as long as the vocabulary."""
    size = 0
    for rollout in rollouts:
        for kept in rollout.sampling_mask or ():
            if (size := size + len(kept)) > MAX_MASK_IDS:
                message = f"the sampling masks have more than {MAX_MASK_IDS:,} ids; set top_k"
                raise ApiError(400, message, param="top_k")
