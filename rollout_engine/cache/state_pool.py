"""Hands out the slots of recurrent states, and finds the saved ones that a sequence can start from.

Pages cannot bring a recurrent state back, so a cached prefix is of use only where a snapshot of the
state was saved too. Snapshots are found by their tokens, and know nothing of pages. Any of them may
be evicted, which costs time and changes no bit.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollout_engine.arrays import CacheKeys


@dataclass(eq=False)
class Snapshot:
    """A slot that serves every position from `start` to the end of `tail`."""

    slot: int
    start: int  # of its page
    tail: CacheKeys  # the tokens of that page that it has entries for
    digest: bytes  # of the era, and of the tokens before `start`
    left_behind: bool  # by a sequence that stopped, rather than copied for others
    holders: set[Hashable] = field(default_factory=set)  # who is known to need it


class Match(NamedTuple):
    length: int  # of the tokens that need not be computed
    whole: bool  # the tokens agree with all of the snapshot's
    snapshot: Snapshot | None


class StatePool:
    """Each slot is untouched, free, taken by a running sequence, or a snapshot's.

    An untouched slot costs no memory on a CPU. So one is touched only while at most `idle_limit`
    snapshots have no holder.
    """

    def __init__(self, capacity: int, idle_limit: int) -> None:
        self._capacity, self._idle_limit = capacity, idle_limit
        self.touched = 0
        self._free: list[int] = []
        # Snapshots are evicted in the order of these three, and within each from the first on.
        self._finished: dict[Snapshot, None] = {}  # of sequences that have ended
        self._idle: dict[Snapshot, None] = {}
        self._held: dict[Snapshot, None] = {}
        self._held_by: dict[Hashable, Snapshot] = {}
        self._by_start: defaultdict[int, defaultdict[bytes, list[Snapshot]]] = defaultdict(
            lambda: defaultdict(list)
        )

    @property
    def spare(self) -> int:
        """The slots that `take` can give without evicting a snapshot that has a holder."""
        return self._capacity - self.touched + len(self._free) + self._unheld

    def take(self) -> int:
        if self._free:
            return self._free.pop()
        if self.touched < self._capacity and self._unheld <= self._idle_limit:
            self.touched += 1
            return self.touched - 1
        return self.adopt(next(iter(self._finished or self._idle or self._held)))

    def release(self, slots: Iterable[int]) -> None:
        self._free += slots

    def save(
        self, slot: int, tokens: CacheKeys, start: int, era: int, left_behind: bool
    ) -> Snapshot:
        """Turns a taken slot into a snapshot."""
        digest = _hash_of(era)
        digest.update(tokens[:start].tobytes())
        snapshot = Snapshot(slot, start, tokens[start:].copy(), digest.digest(), left_behind)
        self._by_start[start][snapshot.digest].append(snapshot)
        (self._finished if left_behind else self._idle)[snapshot] = None
        return snapshot

    def match(self, tokens: CacheKeys, most: int, era: int) -> Match:
        """The snapshot that serves the most of `tokens`, up to `most`."""
        best, digest, hashed = Match(0, False, None), _hash_of(era), 0
        for start in sorted(start for start in self._by_start if start <= most):
            digest.update(tokens[hashed:start].tobytes())
            hashed = start
            for snapshot in self._by_start[start].get(digest.digest(), ()):
                agreeing = _common_length(snapshot.tail, tokens[start:])
                found = Match(min(start + agreeing, most), agreeing == len(snapshot.tail), snapshot)
                if found.length and found[:2] > best[:2]:
                    best = found
        return best

    def record_use(self, snapshot: Snapshot) -> None:
        self._dequeue(snapshot)
        (self._held if snapshot.holders else self._idle)[snapshot] = None

    def adopt(self, snapshot: Snapshot) -> int:
        """Takes its slot, with the contents. It is no snapshot from then on."""
        self._dequeue(snapshot)
        for holder in snapshot.holders:
            del self._held_by[holder]
        by_digest = self._by_start[snapshot.start]
        by_digest[snapshot.digest].remove(snapshot)
        if not by_digest[snapshot.digest]:
            del by_digest[snapshot.digest]
        if not by_digest:
            del self._by_start[snapshot.start]
        return snapshot.slot

    def hold(self, snapshot: Snapshot, holders: Iterable[Hashable]) -> None:
        """It is evicted last, until each has let go. A holder lets go of what it held before."""
        for holder in holders:
            self.let_go(holder)
            self._held_by[holder] = snapshot
            snapshot.holders.add(holder)
            self.record_use(snapshot)

    def let_go(self, holder: Hashable) -> None:
        if snapshot := self._held_by.pop(holder, None):
            snapshot.holders.remove(holder)
            if not snapshot.holders:
                self.record_use(snapshot)

    def evict_idle(self) -> None:
        self.release([self.adopt(snapshot) for snapshot in [*self._finished, *self._idle]])

    def audit(self, taken: list[int]) -> set[Hashable]:
        """Asserts that `taken` is exactly what is taken. Returns all the holders."""
        snapshots = [*self._finished, *self._idle, *self._held]
        slots = [*taken, *self._free, *(snapshot.slot for snapshot in snapshots)]
        assert sorted(slots) == list(range(self.touched))
        assert self.touched <= self._capacity
        indexed = [s for by in self._by_start.values() for each in by.values() for s in each]
        assert sorted(map(id, indexed)) == sorted(map(id, snapshots))
        assert self._held_by == {holder: s for s in self._held for holder in s.holders}
        return set(self._held_by)

    @property
    def _unheld(self) -> int:
        return len(self._finished) + len(self._idle)

    def _dequeue(self, snapshot: Snapshot) -> None:
        for queue in (self._finished, self._idle, self._held):
            queue.pop(snapshot, None)


def _hash_of(era: int) -> hashlib.blake2b:
    return hashlib.blake2b(era.to_bytes(8, "little"), digest_size=16)


def _common_length(tail: CacheKeys, tokens: CacheKeys) -> int:
    length = min(len(tail), len(tokens))
    differences = np.flatnonzero(tail[:length] != tokens[:length])
    return int(differences[0]) if len(differences) else length
