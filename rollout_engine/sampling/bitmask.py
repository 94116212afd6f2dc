"""The ids that a draw may take, with a bit for each. Id `t` is bit `t % 32` of word `t // 32`."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_engine.arrays import ceil_div

Bitmask = NDArray[np.uint32]

NO_BITMASKS: Bitmask = np.zeros((0, 0), np.uint32)


def bitmask_words(vocabulary_size: int) -> int:
    return ceil_div(vocabulary_size, 32)


def bitmask_of(ids: Collection[int] | NDArray[Any], vocabulary_size: int) -> Bitmask:
    flags = np.zeros(32 * bitmask_words(vocabulary_size), bool)
    flags[ids if isinstance(ids, np.ndarray) else list(ids)] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def allowed_flags(bitmask: Bitmask, vocabulary_size: int) -> NDArray[np.bool_]:
    return np.unpackbits(bitmask.view(np.uint8), count=vocabulary_size, bitorder="little").view(
        bool
    )
