"""Drafts a rollout's own earlier trajectory, for as long as the rollout follows it."""

from dataclasses import dataclass

import numpy as np

from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.speculation.history import History, Trajectory

_FIRST_CHUNK = 16  # of a trajectory that may differ by now. Later chunks double
_MEMORY = 0.999


@dataclass(eq=False, slots=True)
class Replay:
    earlier: Trajectory
    matched: int = 0  # tokens that have followed it

    @classmethod
    def of(cls, sequence: Sequence, earlier: Trajectory | None) -> "Replay | None":
        """Only the same noise or a reuse candidate makes a rollout follow its trajectory."""
        follows = earlier and (earlier.key == sequence.key or sequence.reuse)
        return cls(earlier) if earlier and follows else None


@dataclass
class _Survival:
    tokens: float = 100
    departures: float = 1

    def observe(self, tokens: int, departed: bool) -> None:
        self.tokens = self.tokens * _MEMORY + tokens
        self.departures = self.departures * _MEMORY + departed

    def chances(self, count: int, floor: float) -> list[float]:
        chances = max(1 - self.departures / self.tokens, 0) ** np.arange(1, count + 1)
        likely: list[float] = chances[chances > floor].tolist()
        return likely


class Replayer:
    def __init__(self, history: History) -> None:
        self._history = history
        self._exact, self._lenient = _Survival(), _Survival()

    def chances(
        self, sequence: Sequence, replay: Replay, floor: float, room: int
    ) -> list[float] | None:
        """That each next token is right, with all before it. None once the replay is over."""
        earlier, completion, reuse = replay.earlier, sequence.completion, sequence.reuse
        start, matched, length = len(completion), replay.matched, len(earlier.tokens)
        replay.matched = start
        lenient = reuse is not None and reuse.end >= matched
        departed = completion[matched:] != earlier.tokens[matched:start].tolist()
        if reuse and reuse.end < start and earlier.key != sequence.key:
            departed = True
        certain = not reuse and (earlier.updates, earlier.distribution) == (
            self._history.updates,
            sequence.rules.distribution,
        )
        survival = self._lenient if lenient else self._exact
        if not certain:
            survival.observe(start - matched, departed and start <= length)
        # The last token needs no draft: the row before it draws it.
        count = min(min(length, sequence.max_new_tokens) - 1 - start, room)
        if departed or count <= 0:
            return None
        if certain:
            return [1.0] * count
        return survival.chances(min(count, max(_FIRST_CHUNK, start)), floor)
