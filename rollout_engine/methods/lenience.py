"""SPEC-RL's rule: an earlier token is kept with probability min(1, lenience * p / q).

`q` is its probability when it was recorded, and `p` its probability now. The first token that fails
is drawn from `p`, not from the residual, so the result is biased even at a lenience of 1.
"""

import math

import numpy as np

from rollout_engine.requests.generation import GroupState
from rollout_engine.sampling.noise import LENIENCE_STREAM, position_uniforms
from rollout_engine.scheduler.sequence import ReuseCandidate, Sequence
from rollout_engine.speculation.history import History, Trajectory

_LOWEST_THRESHOLD = -1e30  # finite, so that a token that is masked or truncated now never passes


def attach_reuse_candidates(state: GroupState, history: History) -> None:
    """Gives each sequence its own earlier trajectory, if its `lenience` asks for that."""
    if (lenience := state.setup.params.lenience) is None:
        return
    earlier = history.of(state.history_key())
    for sequence in state.sequences:
        if trajectory := earlier.get((state.lane, sequence.index)):
            sequence.reuse = _reuse_candidate(sequence, trajectory, lenience)


def _reuse_candidate(
    sequence: Sequence, earlier: Trajectory, lenience: float
) -> ReuseCandidate | None:
    """None unless `earlier` was sampled alike, and has log-probabilities past the same prefix."""
    start, end = sequence.prefix_length, len(earlier.tokens)
    if (
        earlier.distribution != sequence.rules.distribution
        or earlier.renewals != sequence.renewals
        or not end - len(earlier.logprobs) <= start < end
        or earlier.tokens[:start].tolist() != sequence.completion[:start]
    ):
        return None
    thresholds = np.log(position_uniforms(sequence.key, LENIENCE_STREAM, end)) - math.log(lenience)
    thresholds[start:] += earlier.logprobs[start - end :]
    return ReuseCandidate(
        earlier.tokens, np.maximum(thresholds, _LOWEST_THRESHOLD).astype(np.float32), end
    )
