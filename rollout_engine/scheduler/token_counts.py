"""Running counts of a sequence's tokens, so that a penalty does not read them all at each step."""

import numpy as np

from rollout_engine.arrays import Ints
from rollout_engine.sampling.metadata import SeenTokens
from rollout_engine.scheduler.sequence import Sequence

# Adding tokens to the counts takes a sort, so this many of them are gathered first.
_TOKENS_PER_UPDATE = 64


class TokenCounts:
    """Of a sequence that only grows. One that starts over needs new counts."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence, self._counted = sequence, 0
        self._tokens: Ints = np.zeros(0, np.int32)
        self._counts: Ints = np.zeros(0, np.int32)

    def seen(self, row: Ints | None = None) -> SeenTokens:
        """With the sequence's `row` of the batch, it also sees what is written there later."""
        sequence = self._sequence
        if sequence.length - self._counted >= _TOKENS_PER_UPDATE:
            self._update()
        rest = sequence.tokens(self._counted) if row is None else row[self._counted :]
        return SeenTokens(self._counted, self._tokens, self._counts, rest)

    def _update(self) -> None:
        sequence = self._sequence
        new = sequence.tokens(self._counted)
        after_prompt = np.arange(self._counted, sequence.length) >= len(sequence.prompt)
        tokens, places = np.unique(np.concatenate([self._tokens, new]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self._counts, after_prompt]))
        self._counted, self._tokens, self._counts = sequence.length, tokens, counts.astype(np.int32)
