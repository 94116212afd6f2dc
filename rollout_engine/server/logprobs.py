"""Which of a token's log-probabilities a client gets, in a form that JSON can hold."""

import math

from rollout_engine.config import SamplingParams
from rollout_engine.outputs import Rollout

IMPOSSIBLE = -9999.0  # OpenAI's and vLLM's stand-in for minus infinity


def chosen_logprobs(tokens: Rollout, params: SamplingParams, mode: str) -> list[float]:
    """A greedy token was certain, which tells nobody anything, so it gets its raw one."""
    if mode == "raw_logprobs" or params.temperature == 0:
        return finite(tokens.raw_logprobs)
    return finite(tokens.tempered_logprobs if mode == "tempered_logprobs" else tokens.logprobs)


def finite(logprobs: list[float]) -> list[float]:
    if math.isfinite(sum(logprobs)):
        return logprobs
    return [value if math.isfinite(value) else IMPOSSIBLE for value in logprobs]
