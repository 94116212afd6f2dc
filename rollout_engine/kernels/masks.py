"""A token's sampling mask in its compact form: the runs of consecutive ids that were kept.

`[3, 4, 10, 13]` stands for the ids 3, 10, 11 and 12: each run has its first id, and then the id
after its last. So a whole vocabulary takes two numbers, and `k` kept ids take at most `2 * k`.
"""

import numpy as np
from numpy.typing import NDArray

from rollout_engine import _native
from rollout_engine.arrays import Ints
from rollout_engine.sampling.metadata import Masks


def fill_masks(masks: Masks, asks: Ints, bits: NDArray[np.uint32]) -> None:
    """`bits` has a row for each draw. Token `t` is bit `t % 32` of word `t // 32`."""
    for row in np.flatnonzero(asks).tolist():
        masks[row] = _native.mask_runs(bits[row])
