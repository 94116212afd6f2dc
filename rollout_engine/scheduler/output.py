"""What a step reports, and how a reader finds what is new in a sequence."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_engine.outputs import FinishReason
from rollout_engine.sampling.metadata import LOGPROB_BYTES
from rollout_engine.scheduler.sequence import Sequence


class StepOutput(NamedTuple):
    advanced: list[Sequence]
    """Those that got tokens. A host stands for its writers."""
    finished: list[Sequence]
    halted: list[Sequence]
    failed: set[Sequence] | None = None
    """If not None, the logits of these held NaN, and the scheduler must be reset."""


class Cursor(NamedTuple):
    """How much of a sequence a reader has seen."""

    tokens: int
    recorded: int
    routes: int
    hidden_state: NDArray[np.float32] | None

    @classmethod
    def at_end(cls, sequence: Sequence) -> "Cursor":
        routes = len(sequence.routes or ())
        return cls(len(sequence.completion), sequence.recorded, routes, sequence.hidden_state)


class Delta(NamedTuple):
    """What a sequence has gained since a cursor. Streams and replicas both pass these on."""

    tokens: list[int]
    packed_logprobs: bytearray
    details: dict[str, list[Any]]
    routes: list[bytes]
    hidden_state: NDArray[np.float32] | None
    reuse_end: int
    finish_reason: FinishReason | None

    @classmethod
    def since(cls, cursor: Cursor, sequence: Sequence) -> "Delta":
        return cls(
            sequence.completion[cursor.tokens :],
            sequence.packed_logprobs[cursor.recorded * LOGPROB_BYTES :],
            {name: values[cursor.recorded :] for name, values in sequence.details.items()},
            (sequence.routes or [])[cursor.routes :],
            None if sequence.hidden_state is cursor.hidden_state else sequence.hidden_state,
            sequence.reuse.end if sequence.reuse else 0,
            sequence.finish_reason,
        )

    def apply_to(self, sequence: Sequence) -> None:
        sequence.completion += self.tokens
        sequence.packed_logprobs += self.packed_logprobs
        sequence.finish_reason = self.finish_reason
        for name, values in self.details.items():
            sequence.details[name] += values
        if sequence.routes is not None:
            sequence.routes += self.routes
        if self.hidden_state is not None:
            sequence.hidden_state = self.hidden_state
        if sequence.reuse:
            sequence.reuse.end = self.reuse_end
