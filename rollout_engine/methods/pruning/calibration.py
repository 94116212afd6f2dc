"""From the head's score to the share of such rollouts that succeeded."""

import numpy as np

from rollout_engine.methods.pruning.survival import Floats

_BINS = 16
_CENTRES = (np.arange(_BINS) + 0.5) / _BINS
_HALF_LIFE = 256  # in rollouts, as older scores are those of older heads
_PRIOR_WEIGHT = 2  # rollouts in each bin, which succeed at the overall rate


def fit(scores: Floats, labels: Floats, weights: Floats) -> Floats:
    """A chance for each bin of scores. The latest rollouts come last."""
    weights = weights * 0.5 ** (np.arange(len(weights))[::-1] / _HALF_LIFE)
    bins = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    successes, totals = (np.bincount(bins, w, _BINS) for w in (labels * weights, weights))
    rate = (successes.sum() + 1) / (totals.sum() + 2)
    chances: Floats = (successes + _PRIOR_WEIGHT * rate) / (totals + _PRIOR_WEIGHT)
    return chances


def chance(calibration: Floats, score: float) -> float:
    return float(np.interp(score, _CENTRES, calibration))
