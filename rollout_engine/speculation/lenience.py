"""SPEC-RL's rule: an earlier token is kept with probability min(1, lenience * p / q).

`q` is its probability when it was recorded, and `p` its probability now. The first token that fails
is drawn from `p`, not from the residual, so the result is biased even at a lenience of 1.
"""

import math

import numpy as np

from rollout_engine.kernels.noise import LENIENCE_STREAM, position_uniforms
from rollout_engine.scheduling.offer import Offer
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.speculation.history import Trajectory

_LOWEST_BAR = -1e30  # finite, so that a token that is masked or truncated now never passes


def lenient_offer(sequence: Sequence, earlier: Trajectory, lenience: float) -> Offer | None:
    """None unless `earlier` was sampled alike, and has log-probabilities past the same prefix."""
    start, end = sequence.prefix_length, len(earlier.tokens)
    if (
        earlier.distribution != sequence.rules.distribution
        or earlier.renewals != sequence.renewals
        or not end - len(earlier.logprobs) <= start < end
        or earlier.tokens[:start].tolist() != sequence.completion[:start]
    ):
        return None
    bars = np.log(position_uniforms(sequence.key, LENIENCE_STREAM, end)) - math.log(lenience)
    bars[start:] += earlier.logprobs[start - end :]
    return Offer(earlier.tokens, np.maximum(bars, _LOWEST_BAR).astype(np.float32), end)
