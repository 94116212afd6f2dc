"""A vectorised sampler for llama.cpp, whose own samplers return no log-probability."""

import math

import numpy as np
from numpy.typing import NDArray

BLOCK = 256


def sample(logits: NDArray[np.float32], uniform: float) -> tuple[int, float]:
    """The token at quantile `uniform` of softmax(logits), and its log-probability.

    A running sum does not vectorise, so one finds the block and another the token inside it.
    """
    top = logits.max()
    weights = np.zeros((-(-len(logits) // BLOCK), BLOCK), dtype=np.float32)
    np.exp(logits - top, out=weights.reshape(-1)[: len(logits)])
    block_ends = np.cumsum(weights.sum(axis=1), dtype=np.float64)
    target = uniform * block_ends[-1]
    block = _first_above(block_ends, target)
    before = block_ends[block - 1] if block else 0.0
    offset = _first_above(np.cumsum(weights[block], dtype=np.float64), target - before)
    token = block * BLOCK + offset
    return token, float(logits[token] - top) - math.log(block_ends[-1])


def _first_above(sums: NDArray[np.float64], target: float) -> int:
    # Rounding can put the target past the end: then take the last entry that has any weight.
    return int(min(sums.searchsorted(target, side="right"), sums.searchsorted(sums[-1])))
