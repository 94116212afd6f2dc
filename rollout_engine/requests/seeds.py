"""Seeds for calls that bring none, and warnings for calls whose seed makes them repeat noise."""

import random
from weakref import WeakValueDictionary

from rollout_engine.config import FRESH_SEED_BITS
from rollout_engine.errors import SeedReuseWarning, warn
from rollout_engine.forks import lineage
from rollout_engine.requests.generation import GroupState

_MOST_KEYS = 1 << 16  # the first of an epoch are enough to see it come round

_AFTER_AN_UPDATE = (
    "a prompt came again with the same seed after a weight update, so its rollouts have the same "
    "noise and its epochs are correlated. Pass a new seed, or epoch and refresh to renew a share "
    "of the noise; refresh=0 accepts this"
)
_AT_ONCE = (
    "calls in flight have the same prompt and seed, so with equal keywords they all give the same "
    "sample. For independent samples, make one call with n, or give each call its own first_index "
    "or seed; refresh=0 accepts this"
)


class SeedSource:
    """Its seeds follow from the engine's `seed`. Without one, they come from the system."""

    def __init__(self, seed: int | None) -> None:
        self.generator = None if seed is None else random.Random(seed)
        self._lineage = lineage()

    def draw(self) -> int:
        generator = self.generator
        if generator and self._lineage != lineage():  # this is a forked child's first seed
            self._lineage = lineage()
            generator.seed(repr([generator.getrandbits(FRESH_SEED_BITS), self._lineage]))
        return (generator or random.SystemRandom()).getrandbits(FRESH_SEED_BITS)


class SeedWatch:
    """Each of its two warnings is given once."""

    def __init__(self) -> None:
        self._first_seen: dict[int, int] = {}  # the count of weight updates, by key
        self._in_flight: WeakValueDictionary[int, GroupState] = WeakValueDictionary()
        self._warned: set[str] = set()

    def note(self, states: list[GroupState], updates: int) -> None:
        for state in states:
            key = state.sequences[0].key ^ state.setup.rules.adapter.serial
            if self._first_seen.get(key, updates) != updates:
                self._first_seen.clear()
                self._warn(_AFTER_AN_UPDATE)
            elif (twin := self._in_flight.get(key)) and not twin.sequences[0].finish_reason:
                self._warn(_AT_ONCE)
            if len(self._first_seen) < _MOST_KEYS and _AFTER_AN_UPDATE not in self._warned:
                self._first_seen[key] = updates
            if len(self._in_flight) < _MOST_KEYS:
                self._in_flight[key] = state

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message, SeedReuseWarning)
