"""The types of the arrays that every layer passes around, and division that rounds up."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Records = NDArray[Any]
CacheKeys = NDArray[np.int64]  # tokens as the prefix cache sees them; see `Sequence.keys_of`
NO_INTS: Ints = np.zeros(0, np.int32)


Count = TypeVar("Count", int, Ints)


def ceil_div(size: Count, unit: int) -> Count:
    return -(-size // unit)
