"""Each prompt's latest rollouts, within a bound on memory. They outlast weight updates."""

import hashlib
from collections import Counter, OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import Ints
from rollout_engine.scheduling.sequence import Distribution, Sequence

_OVERHEAD_TOKENS = 64  # what a trajectory's objects take beside its 8 bytes a token
_MOST_CLAIMS = 1 << 18

Place = tuple[int, int]  # a lane and an index


class Trajectory(NamedTuple):
    tokens: Ints
    logprobs: NDArray[np.float32]  # as sampled, of the tokens after any prefix
    key: int  # of its noise
    renewals: int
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
        self._by_prompt: OrderedDict[bytes, dict[Place, Trajectory]] = OrderedDict()
        self.tokens = 0
        self.overflowed = False
        self.free_lanes()

    def free_lanes(self) -> None:
        self._claims: Counter[tuple[bytes, int]] = Counter()

    def hold_lane(self, prompt: Ints, first_index: int, lane: int) -> None:
        key = digest_of(prompt), first_index
        self._claims[key] = max(self._claims[key], lane + 1)

    def claim_lane(self, prompt: Ints, first_index: int) -> int:
        """Groups that differ only by seed must not share their past, or lenience merges them."""
        if len(self._claims) >= _MOST_CLAIMS:
            self.free_lanes()
        self._claims[key := (digest_of(prompt), first_index)] += 1
        return self._claims[key] - 1

    def of(self, prompt: Ints) -> dict[Place, Trajectory]:
        """The latest last."""
        return self._by_prompt.get(digest_of(prompt), {})

    def longest(self, prompt: Ints) -> int | None:
        return max((len(earlier.tokens) for earlier in self.of(prompt).values()), default=None)

    def record(self, siblings: list[Sequence]) -> None:
        """Those that ran to their end."""
        whole = [s for s in siblings if s.finish_reason in ("stop", "length") and s.recorded]
        if whole and self.capacity:
            self.add(
                digest_of(whole[0].prompt), {(s.lane, s.index): self._trajectory(s) for s in whole}
            )

    def items(self) -> list[tuple[bytes, dict[Place, Trajectory]]]:
        return list(self._by_prompt.items())

    def add(self, digest: bytes, trajectories: dict[Place, Trajectory]) -> None:
        if not self._by_prompt:
            self.tokens = 0  # even if Ctrl-C left it wrong
        known = self._by_prompt.setdefault(digest, {})
        self._by_prompt.move_to_end(digest)
        for place, trajectory in trajectories.items():
            if replaced := known.pop(place, None):
                self.tokens -= _size(replaced)
            known[place] = trajectory
            self.tokens += _size(trajectory)
        while self.tokens > self.capacity and self._by_prompt:
            self.overflowed = True
            self.tokens -= sum(map(_size, self._by_prompt.popitem(last=False)[1].values()))

    def _trajectory(self, sequence: Sequence) -> Trajectory:
        repeatable = not sequence.earlier_versions and not sequence.reused
        return Trajectory(
            np.array(sequence.completion, np.int32),
            sequence.logprobs()[0].copy(),
            sequence.key,
            sequence.renewals,
            sequence.rules.distribution,
            self.updates if repeatable else None,
        )


def _size(trajectory: Trajectory) -> int:
    return len(trajectory.tokens) + _OVERHEAD_TOKENS
