"""Tokens that a sequence takes in place of its own draws. Unlike a draft, they change results."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import Ints


@dataclass(eq=False, slots=True)
class Offer:
    """By position in the completion. It stands until a token's log-probability misses its bar."""

    tokens: Ints
    bars: NDArray[np.float32]
    end: int  # the first position that is drawn as usual

    def judge(self, position: int, token: int, logprobs: bytes) -> None:
        # A draw may hit upon the very token that was refused.
        if position < self.end and not (
            token == self.tokens[position]
            and np.frombuffer(logprobs, np.float32)[0] >= self.bars[position]
        ):
            self.end = position
