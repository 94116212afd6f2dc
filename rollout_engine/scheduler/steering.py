"""Gathers the bitmasks, the biases, the tokens to reuse and the watches of a step's draws.

This runs after the forward pass has been submitted, so a grammar's time overlaps the device's.
"""

from typing import Generic, TypeVar

import numpy as np

from rollout_engine.arrays import Records
from rollout_engine.sampling.bitmask import NO_BITMASKS, Bitmask
from rollout_engine.sampling.constraint import Continuation, constrained_bitmasks
from rollout_engine.sampling.metadata import LogitBias
from rollout_engine.scheduler.plan import StepPlan
from rollout_engine.scheduler.sequence import Sequence

_Value = TypeVar("_Value")


class _Shared(Generic[_Value]):
    """Values that many draws refer to, so that each goes to the sampler once."""

    def __init__(self) -> None:
        self.values: list[_Value] = []
        self.rows: list[int] = []
        self.numbers: list[int] = []  # of each row's value, counted from 1
        self._numbers_by_id: dict[int, int] = {}

    def add(self, row: int, value: _Value) -> None:
        number = self._numbers_by_id.setdefault(id(value), len(self.values) + 1)
        if number > len(self.values):
            self.values.append(value)
        self.rows.append(row)
        self.numbers.append(number)


class _Constrained:
    """The draws under a constraint. Children share their parent's first bitmask."""

    def __init__(self, plan: StepPlan) -> None:
        self._parents = {child: parent for parent, children in plan.forks for child in children}
        self._drafts = {draft.sequence: draft.tokens for draft in plan.drafts}
        self._dropped = plan.dropped
        self.continuations: list[Continuation] = []
        self.rows: list[int] = []
        self.numbers: list[int] = []  # of each row's bitmask, counted from 1
        self._first_numbers: dict[Sequence, int] = {}
        self._bitmasks = 0

    def add(self, row: int, sequence: Sequence, position: int) -> None:
        sequence = self._parents.get(sequence, sequence)
        if sequence in self._dropped:  # nobody reads this draw
            return
        if sequence not in self._first_numbers:
            constraint, matcher = sequence.rules.constraint, sequence.matcher
            assert constraint and matcher
            draft = self._drafts.get(sequence, [])
            self.continuations.append(Continuation(constraint, matcher, sequence.completion, draft))
            self._first_numbers[sequence] = self._bitmasks + 1
            self._bitmasks += 1 + len(draft)
        self.rows.append(row)
        self.numbers.append(self._first_numbers[sequence] + position - len(sequence.completion))


class Steering:
    def __init__(self, plan: StepPlan) -> None:
        self.watchers: dict[int, Sequence] = {}
        self._bitmasks, self._biases = _Shared[Bitmask](), _Shared[LogitBias]()
        self._constrained = _Constrained(plan)
        self._reused: list[tuple[int, np.int32, np.float32]] = []

    def add(self, row: int, sequence: Sequence, position: int) -> None:
        rules, reuse = sequence.rules, sequence.reuse
        if rules.constraint:
            self._constrained.add(row, sequence, position)
        elif (bitmask := rules.bitmask_at(position)) is not None:
            self._bitmasks.add(row, bitmask)
        if rules.bias:
            self._biases.add(row, rules.bias)
        if reuse and position < reuse.end:
            self._reused.append((row, reuse.tokens[position], reuse.accept_thresholds[position]))
        if position + 1 == sequence.watch_at:
            self.watchers[row] = sequence

    def write_to(self, draws: Records) -> tuple[Bitmask, list[LogitBias]]:
        """Returns the bitmasks and the biases that the draws refer to."""
        if self._reused:
            rows, tokens, thresholds = map(list, zip(*self._reused, strict=True))
            draws["try_reuse"][rows] = 1
            draws["reuse_token"][rows], draws["accept_threshold"][rows] = tokens, thresholds
        if self._biases.rows:
            draws["bias"][self._biases.rows] = self._biases.numbers
        fixed, constrained = self._bitmasks, self._constrained
        bitmasks = [bitmask[None] for bitmask in fixed.values]
        if fixed.rows:
            draws["bitmask"][fixed.rows] = fixed.numbers
        if constrained.rows:
            draws["bitmask"][constrained.rows] = np.add(constrained.numbers, len(bitmasks))
            bitmasks.append(constrained_bitmasks(constrained.continuations))
        if len(bitmasks) > 1:  # one alone is not copied, as a grammar's may take megabytes
            bitmasks = [np.concatenate(bitmasks)]
        return bitmasks[0] if bitmasks else NO_BITMASKS, self._biases.values
