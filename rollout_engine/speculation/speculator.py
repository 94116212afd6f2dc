"""Drafts from a rollout's own earlier trajectory while that holds, and then from its family."""

import time
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter, mul
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

from rollout_engine.scheduling.drafts import Draft
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.speculation.budget import Acceptance, StepCost
from rollout_engine.speculation.family import Family
from rollout_engine.speculation.history import History, digest_of
from rollout_engine.speculation.replay import Replay, Replayer

_DEPTH = 16  # of a draft from the index
_ALWAYS_FLOOR = 0.1  # in place of the chance at which a row breaks even
_MOST_USEFUL_CHANCE = 0.85  # where a guess must be likelier, the index has too few to search it
_FAMILY_SIZE = 256


@dataclass(eq=False, slots=True)
class _Source:
    family: Family
    replay: Replay | None


class _Guess(NamedTuple):
    sequence: Sequence
    start: int  # in the completion
    tokens: list[int]
    chances: list[float]  # that each token and all before it are right
    confidences: list[float]  # the index's own


class _Step(NamedTuple):
    start: float
    overhead: float
    rows: int
    only_decode: bool
    guesses: list[_Guess]
    drafts: list[Draft]


class Speculator:
    """In mode "off" it drafts only offers, which a caller asks for to save steps."""

    def __init__(self, mode: str, history: History, fixed_rows: float) -> None:
        self._off, self._always = mode == "off", mode == "always"
        self._history, self._replayer = history, Replayer(history)
        self._cost, self._acceptance = StepCost(fixed_rows), Acceptance()
        self._families: WeakValueDictionary[bytes, Family] = WeakValueDictionary()
        self._indexed: WeakSet[Family] = WeakSet()
        self._step: _Step | None = None

    def admit(self, siblings: list[Sequence]) -> None:
        if self._off and not (siblings := [s for s in siblings if s.offer]):
            return
        prompt = siblings[0].prompt
        digest, earlier = digest_of(prompt), self._history.of(prompt)
        family, shared = self._families.get(digest), None
        for sequence in siblings:
            if family is None or len(family) >= _FAMILY_SIZE:
                family = self._families[digest] = Family(prompt, self._history.newest(prompt))
            if shared is None or shared.family is not family:
                shared = _Source(family, None)
            replay = Replay.of(sequence, earlier.get((sequence.lane, sequence.index)))
            sequence.drafting = _Source(family, replay) if replay else shared
            family.adopt(sequence.completion)

    def propose(self, sequences: list[Sequence], rows: int, room: int) -> list[Draft]:
        if not sequences:
            self._step = None
            return []
        begun = time.perf_counter()
        floor = _ALWAYS_FLOOR if self._always else self._cost.break_even(rows, rows)
        guesses, left = [], room
        for sequence in sequences:
            if left and sequence.drafting.replay and (guess := self._replay(sequence, floor, left)):
                guesses.append(guess)
                left -= len(guess.tokens)
        pays = not self._off and floor < _MOST_USEFUL_CHANCE and self._cost.affordable
        if left and (pays or self._always):
            guesses += self._search([s for s in sequences if not s.drafting.replay], floor)
        drafts = self._choose(guesses, rows, room)
        now = time.perf_counter()
        self._step = _Step(now, now - begun, rows, rows == len(sequences), guesses, drafts)
        return drafts

    def committed(self) -> None:
        step, self._step = self._step, None
        if step and not self._off:  # which keeps its steps off the clock
            self._learn(step)

    def begin_collection(self) -> None:
        if self._off:  # the lengths of drafts decide which groups finish first
            self._replayer = Replayer(self._history)

    def forget(self) -> None:
        self._families.clear()

    def _replay(self, sequence: Sequence, floor: float, room: int) -> _Guess | None:
        source, start = sequence.drafting, len(sequence.completion)
        chances = self._replayer.chances(sequence, source.replay, floor, room)
        if chances is None:
            source.replay = None
            return None
        tokens = source.replay.earlier.tokens[start : start + len(chances)]
        return _Guess(sequence, start, tokens.tolist(), chances, [])

    def _search(self, sequences: list[Sequence], floor: float) -> list[_Guess]:
        families = {sequence.drafting.family for sequence in sequences}
        for family in self._indexed - families:  # or waiting sequences would keep theirs alive
            family.drop_index()
        self._indexed = WeakSet(families)
        for family in families:
            family.catch_up()
        guesses = []
        for sequence in sequences:
            start = len(sequence.completion)
            limit = min(_DEPTH, sequence.max_new_tokens - start - 1)
            # Below the floor too, as a confidence may turn out to be worth more than it says.
            tokens, confidences = sequence.drafting.family.draft(
                sequence.completion, limit, floor / 3
            )
            if tokens:
                chances = list(accumulate(map(self._acceptance.chance, confidences), mul))
                guesses.append(_Guess(sequence, start, tokens, chances, confidences))
        return guesses

    def _choose(self, guesses: list[_Guess], rows: int, room: int) -> list[Draft]:
        """The likeliest tokens first, for as long as each raises the step's rate."""
        bids = [(chance, i) for i, guess in enumerate(guesses) for chance in guess.chances]
        bids.sort(key=itemgetter(0), reverse=True)
        lengths, expected = [0] * len(guesses), float(rows)
        for taken, (chance, index) in enumerate(bids[:room]):
            if not self._always and chance <= self._cost.break_even(expected, rows + taken):
                break
            lengths[index] += 1
            expected += chance
        chosen = zip(guesses, lengths, strict=True)
        return [Draft(guess.sequence, guess.tokens[:length]) for guess, length in chosen if length]

    def _learn(self, step: _Step) -> None:
        seconds = time.perf_counter() - step.start
        drafted = sum(len(draft.tokens) for draft in step.drafts)
        accepted = sum(draft.accepted for draft in step.drafts)
        if step.only_decode:
            self._cost.observe(step.rows + drafted, seconds)
        self._cost.settle(seconds, step.rows, drafted, accepted, step.overhead)
        # A guess that got no row still meets the token that was sampled.
        for guess in step.guesses:
            sampled = guess.sequence.completion[guess.start :]
            for token, confidence, truth in zip(
                guess.tokens, guess.confidences, sampled, strict=False
            ):
                self._acceptance.observe(confidence, token == truth)
