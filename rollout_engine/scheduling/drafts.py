"""Guesses at a sequence's next tokens, which a step checks beside its last one.

Noise is addressed, so a guess is right exactly if the sampler picks it anyway. No guess, however
bad, changes a result.
"""

from dataclasses import dataclass
from typing import Protocol

from rollout_engine.scheduling.sequence import Sequence


@dataclass(eq=False, slots=True)
class Draft:
    sequence: Sequence
    tokens: list[int]
    accepted: int = 0  # set by the commit. Each gives the sequence one more token


class Drafter(Protocol):
    def admit(self, siblings: list[Sequence]) -> None:
        """Sets `drafting` on new sequences of one prompt. Others are never offered to it."""

    def propose(self, sequences: list[Sequence], rows: int, room: int) -> list[Draft]:
        """For some of `sequences`: at most `room` tokens in all, beside the step's `rows`."""

    def committed(self) -> None:
        """After every step."""

    def begin_collection(self) -> None:
        """Before each `collect`, whose order must not depend on what `save_state` leaves out."""

    def forget(self) -> None:
        """What it knows of sequences so far."""
