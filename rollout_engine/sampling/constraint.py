"""What `json_schema`, `regex` and `choice` allow at each position, and how such a rollout ends."""

from dataclasses import dataclass
from typing import NamedTuple

from rollout_engine.sampling.bitmask import Bitmask
from rollout_engine.sampling.grammar import Matcher, Vocabulary, compute_bitmasks


@dataclass(frozen=True, eq=False)
class Constraint:
    """Its bitmask depends only on the completion so far, so a sequence can restart anywhere."""

    keyword: str
    vocabulary: Vocabulary
    grammar: str
    continuing: Bitmask  # the tokens that may be part of the text
    end_ids: frozenset[int]  # they are allowed only where the text is complete
    ends: Bitmask  # of those
    may_end_from: int  # below this length, the text ends only if it cannot go on

    def new_matcher(self) -> Matcher:
        return Matcher(self.vocabulary, self.grammar)

    def restrict(self, bitmask: Bitmask, eos_id: int, position: int) -> None:
        """Turns the grammar's bitmask, in which `eos_id` stands for any end, into the draw's."""
        complete = bitmask.item(eos_id // 32) >> eos_id % 32 & 1
        bitmask &= self.continuing
        if complete and (position >= self.may_end_from or not bitmask.any()):
            bitmask |= self.ends

    def obstacle(self, completion: list[int]) -> str | None:
        """Why no token can follow the completion, if none can."""
        matcher = self.new_matcher()
        alone = [Continuation(self, matcher, completion, [])]
        if not matcher.error and constrained_bitmasks(alone).any():
            return None
        return matcher.error or "none of the tokens that may be sampled fits it"


class Continuation(NamedTuple):
    constraint: Constraint
    matcher: Matcher
    completion: list[int]
    draft: list[int]


def constrained_bitmasks(continuations: list[Continuation]) -> Bitmask:
    """For each in turn: a row for its next token, and one for the token after each of its draft."""
    bitmasks, end = _grammar_bitmasks(continuations), 0
    for each in continuations:
        constraint, matcher, completion, draft = each
        rows = bitmasks[end : (end := end + 1 + len(draft))]
        if matcher.error:  # it must fail only for what it would fail for alone
            matcher.start_over()
            rows[:] = _grammar_bitmasks([each])
        if matcher.error:  # no token is drawn then, where llguidance would end the text unfinished
            rows.fill(0)
        for position, row in enumerate(rows, len(completion)):
            constraint.restrict(row, matcher.eos_id, position)
    return bitmasks


def _grammar_bitmasks(continuations: list[Continuation]) -> Bitmask:
    for each in continuations:
        each.matcher.advance(each.completion)
    return compute_bitmasks([(each.matcher, each.draft) for each in continuations])
