"""The head's scores as voting weights at test time."""

from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import TypeVar

from rollout_engine.outputs import Group
from rollout_engine.validation import one_for_each

_Answer = TypeVar("_Answer", bound=Hashable)


def weighted_vote(group: Group, answers: Sequence[_Answer | None]) -> _Answer | None:
    """The answer with the most `quality` behind it; of equals, the first. None does not vote.

    A rollout without a quality, as one that ended before `detect_at`, counts as the group's mean.
    """
    known = [rollout.quality for rollout in group if rollout.quality is not None]
    usual = fmean(known) if known else 1.0
    votes: dict[_Answer, float] = {}
    listed = one_for_each("answers", answers, len(group), "rollouts")
    for rollout, answer in zip(group, listed, strict=True):
        if answer is not None and rollout.finish_reason != "pruned":
            quality = usual if rollout.quality is None else rollout.quality
            votes[answer] = votes.get(answer, 0) + quality / rollout.survival_probability
    return max(votes, key=votes.__getitem__, default=None)
