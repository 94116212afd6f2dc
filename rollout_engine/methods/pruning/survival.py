"""Who goes on: probabilities that steer a group towards balance, and one draw for all of them."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_CEILING = 0.9


def survival_probabilities(
    chances: Floats, keep: float, balance: float, steering: float, floor: float
) -> Floats:
    """They average `keep`. Unclipped, the survivors' expected share of successes is `balance`."""
    if keep >= 1:
        return np.ones(len(chances))
    spread, variance = chances - chances.mean(), chances.var()
    slope = keep * (balance - chances.mean()) / variance if variance > 1e-18 else 0.0
    tilted = keep + np.clip(slope, -steering, steering) * spread
    bounds = floor, max(_CEILING, keep)
    low, high = -1 - steering, 1 + steering
    for _ in range(64):
        shift = (low + high) / 2
        low, high = (shift, high) if (tilted + shift).clip(*bounds).mean() < keep else (low, shift)
    probabilities: Floats = (tilted + high).clip(*bounds)
    return probabilities


def systematic_sample(probabilities: Floats, uniform: float) -> NDArray[np.bool_]:
    """Each is taken with just its probability, and their number is within 1 of its expectation."""
    ends = np.concatenate([[0], np.cumsum(probabilities)])
    taken: NDArray[np.bool_] = np.diff(np.floor(ends + uniform)) > 0
    return taken
