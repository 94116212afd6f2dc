"""Each prompt's latest rollouts, within a bound on memory. They outlast weight updates."""

import hashlib
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import Ints
from rollout_engine.scheduling.sequence import Distribution, Sequence

_OVERHEAD_TOKENS = 64  # what a trajectory's objects take beside its 8 bytes a token


class Trajectory(NamedTuple):
    tokens: Ints
    logprobs: NDArray[np.float32]  # as sampled, of the tokens after any prefix
    key: int  # of its noise
    distribution: Distribution
    updates: int | None  # the weights under which its noise gives just these tokens, if any


def digest_of(prompt: Ints) -> bytes:
    return hashlib.blake2b(prompt.tobytes(), digest_size=16).digest()


class History:
    """Forgets the prompt that was sampled longest ago."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.updates = 0  # of the weights so far
        self.clear()

    def clear(self) -> None:
        self._by_prompt: OrderedDict[bytes, dict[int, Trajectory]] = OrderedDict()
        self.tokens = 0

    def of(self, prompt: Ints) -> dict[int, Trajectory]:
        """By the rollouts' indices, the latest last."""
        return self._by_prompt.get(digest_of(prompt), {})

    def longest(self, prompt: Ints) -> int | None:
        return max((len(earlier.tokens) for earlier in self.of(prompt).values()), default=None)

    def record(self, siblings: list[Sequence]) -> None:
        """Those that ran to their end."""
        whole = [s for s in siblings if s.finish_reason in ("stop", "length") and s.recorded]
        if not whole or not self.capacity:
            return
        if not self._by_prompt:
            self.tokens = 0  # even if Ctrl-C left it wrong
        digest = digest_of(whole[0].prompt)
        known = self._by_prompt.setdefault(digest, {})
        self._by_prompt.move_to_end(digest)
        for sequence in whole:
            if replaced := known.pop(sequence.index, None):
                self.tokens -= _size(replaced)
            known[sequence.index] = trajectory = self._trajectory(sequence)
            self.tokens += _size(trajectory)
        while self.tokens > self.capacity and self._by_prompt:
            self.tokens -= sum(map(_size, self._by_prompt.popitem(last=False)[1].values()))

    def _trajectory(self, sequence: Sequence) -> Trajectory:
        repeatable = not sequence.earlier_versions and not sequence.reused
        return Trajectory(
            np.array(sequence.completion, np.int32),
            sequence.logprobs()[0].copy(),
            sequence.key,
            sequence.rules.distribution,
            self.updates if repeatable else None,
        )


def _size(trajectory: Trajectory) -> int:
    return len(trajectory.tokens) + _OVERHEAD_TOKENS
