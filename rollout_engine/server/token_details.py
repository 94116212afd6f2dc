"""What answers have beside their tokens, and the limits on its size."""

import logging
from collections.abc import Iterable, Sized
from itertools import accumulate

from rollout_engine.config import SamplingParams
from rollout_engine.outputs import Rollout
from rollout_engine.server.errors import bad_field

logger = logging.getLogger(__name__)

MAX_ALTERNATIVES = 2**27  # in one answer, of all its tokens together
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


def most_new_tokens(params: SamplingParams, prompts: Iterable[Sized], context: int) -> int:
    rooms = (min(params.max_new_tokens or context, context - len(each)) for each in prompts)
    return params.n * sum(rooms)


def check_answer_size(name: str, top: int, tokens: int) -> None:
    """A small request could otherwise ask for an answer that fills the memory."""
    if (entries := max(top, 1) * tokens) > MAX_ALTERNATIVES:
        reason = f"asks for up to {entries:,} entries, for {tokens:,} tokens in all choices"
        raise bad_field(name, f"{reason}; an answer may have {MAX_ALTERNATIVES:,}")


def masks_fit(rollouts: Iterable[Rollout]) -> bool:
    """Without top-k their size is known only after the work, which a refusal would throw away."""
    sizes = (len(kept) for rollout in rollouts for kept in rollout.sampling_mask or ())
    if all(total <= MAX_MASK_IDS for total in accumulate(sizes)):
        return True
    logger.warning(
        "an answer goes without its sampling masks, which have more than %s ids; set top_k",
        f"{MAX_MASK_IDS:,}",
    )
    return False
