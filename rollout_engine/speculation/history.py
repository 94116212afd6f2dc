"""Each prompt's latest rollouts, within a bound on memory. They outlast weight updates."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_engine.arrays import Ints
from rollout_engine.sampling.rules import Distribution
from rollout_engine.scheduler.sequence import Sequence

_OVERHEAD_TOKENS = 64  # what a trajectory's objects take beside its 8 bytes a token
_MOST_CLAIMS = 1 << 18
_NEWEST = 256  # trajectories of a prompt, from which drafts are searched

Place = tuple[int, int]  # a lane and an index


class Trajectory(NamedTuple):
    tokens: Ints
    logprobs: NDArray[np.float32]  # as sampled, of the tokens after any prefix
    key: int  # of its noise
    renewals: int
    distribution: Distribution
    updates: int | None  # the weights under which its noise gives just these tokens, if any


class HeldLanes:
    """The lanes of groups that are unfinished but not running, which no new group may claim."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[bytes, int], list[int]] = {}  # each list is sorted

    def clear(self) -> None:
        self._lanes.clear()

    def hold(self, prompt: bytes, first_index: int, lane: int) -> None:
        insort(self._lanes.setdefault((prompt, first_index), []), lane)

    def release(self, prompt: bytes, first_index: int, lane: int) -> None:
        lanes = self._lanes[key := (prompt, first_index)]
        del lanes[bisect_left(lanes, lane)]
        if not lanes:
            del self._lanes[key]

    def first_free(self, key: tuple[bytes, int]) -> int:
        return self._lanes[key][-1] + 1 if key in self._lanes else 0


class History:
    """Knows a prompt by its `history_key`, and forgets the one that was sampled longest ago."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.updates = 0  # of the weights so far
        self.held_lanes = HeldLanes()
        self.clear()

    def clear(self) -> None:
        self._by_prompt: OrderedDict[bytes, dict[Place, Trajectory]] = OrderedDict()
        self._lengths: dict[bytes, Counter[int]] = {}  # of each prompt's trajectories
        self.tokens = 0
        self.overflowed = False
        self.free_lanes()

    def free_lanes(self) -> None:
        self._claims: Counter[tuple[bytes, int]] = Counter()

    def claim_lane(self, prompt: bytes, first_index: int, lenient: bool) -> int:
        """Groups that differ only by seed must not share their past, or lenience merges them."""
        if len(self._claims) >= _MOST_CLAIMS:
            self.free_lanes()
        key = prompt, first_index
        lane = max(self._claims[key], self.held_lanes.first_free(key) if lenient else 0)
        self._claims[key] = lane + 1
        return lane

    def of(self, prompt: bytes) -> dict[Place, Trajectory]:
        """The latest last."""
        return self._by_prompt.get(prompt, {})

    def newest(self, prompt: bytes) -> list[Ints]:
        """The tokens of its latest trajectories, the latest first."""
        return [earlier.tokens for earlier in islice(reversed(self.of(prompt).values()), _NEWEST)]

    def excerpt(self, siblings: list[Sequence]) -> dict[Place, Trajectory]:
        """All that their drafts can use: their own trajectories, and their prompt's newest."""
        known = self.of(siblings[0].history_key())
        own = [place for s in siblings if (place := (s.lane, s.index)) in known]
        newest = list(islice(reversed(known), _NEWEST))
        return {place: known[place] for place in own + newest[::-1]}

    def longest(self, sequence: Sequence) -> int | None:
        """Of the earlier rollouts of its prompt."""
        return max(self._lengths.get(sequence.history_key(), ()), default=None)

    def record(self, siblings: list[Sequence]) -> None:
        """Those that ran to their end."""
        whole = [s for s in siblings if s.finish_reason in ("stop", "length") and s.recorded]
        if whole and self.capacity:
            self.add(
                whole[0].history_key(), {(s.lane, s.index): self._trajectory(s) for s in whole}
            )

    def items(self) -> list[tuple[bytes, dict[Place, Trajectory]]]:
        return list(self._by_prompt.items())

    def add(self, digest: bytes, trajectories: dict[Place, Trajectory]) -> None:
        known = self._by_prompt.setdefault(digest, {})
        lengths = self._lengths.setdefault(digest, Counter())
        self._by_prompt.move_to_end(digest)
        for place, trajectory in trajectories.items():
            if replaced := known.pop(place, None):
                self.tokens -= _size(replaced)
                lengths[len(replaced.tokens)] -= 1
                if not lengths[len(replaced.tokens)]:
                    del lengths[len(replaced.tokens)]
            known[place] = trajectory
            self.tokens += _size(trajectory)
            lengths[len(trajectory.tokens)] += 1
        while self.tokens > self.capacity:
            self.overflowed = True
            oldest, forgotten = self._by_prompt.popitem(last=False)
            del self._lengths[oldest]
            self.tokens -= sum(map(_size, forgotten.values()))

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
