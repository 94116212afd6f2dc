"""What a pool and its replicas tell each other.

The pool's sequences are the truth. A replica works on copies, which it holds on lease, and reports
what they gain. So ending a lease, or losing a replica, costs only what has not been reported.
"""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_engine.kernels.layout import Ints
from rollout_engine.outputs import FinishReason, Stats
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.scheduling.sequence import Sequence
from rollout_engine.speculation.history import Place, Trajectory


class Chunk(NamedTuple):
    """Siblings by the numbers of their leases, and their prompt's earlier rollouts."""

    siblings: dict[int, Sequence]
    earlier: dict[Place, Trajectory]


@dataclass
class Orders:
    """Carried out in this order."""

    reset: bool = False
    forget_prefixes: bool = False
    revoked: set[int] = field(default_factory=set)
    chunks: list[bytes] = field(default_factory=list)  # packed, as they were when they were leased
    updates: int = 0  # of the weights so far


class Mark(NamedTuple):
    """How much of a sequence is known."""

    tokens: int
    logprob_bytes: int
    top_logprobs: int
    sampling_mask: int
    routes: int
    hidden_state: NDArray[np.float32] | None

    @classmethod
    def of(cls, s: Sequence) -> "Mark":
        top, masks, routes = (
            len(each or ()) for each in (s.top_logprobs, s.sampling_mask, s.routes)
        )
        return cls(len(s.completion), len(s.packed_logprobs), top, masks, routes, s.hidden_state)


class Gain(NamedTuple):
    tokens: list[int]
    logprobs: bytearray
    top_logprobs: list[dict[int, float]]
    sampling_mask: list[Ints]
    routes: list[bytes]
    hidden_state: NDArray[np.float32] | None
    offer_end: int
    finish_reason: FinishReason | None

    @classmethod
    def since(cls, mark: Mark, s: Sequence) -> "Gain":
        return cls(
            s.completion[mark.tokens :],
            s.packed_logprobs[mark.logprob_bytes :],
            (s.top_logprobs or [])[mark.top_logprobs :],
            (s.sampling_mask or [])[mark.sampling_mask :],
            (s.routes or [])[mark.routes :],
            None if s.hidden_state is mark.hidden_state else s.hidden_state,
            s.offer.end if s.offer else 0,
            s.finish_reason,
        )

    def add_to(self, s: Sequence) -> None:
        s.completion += self.tokens
        s.packed_logprobs += self.logprobs
        s.finish_reason = self.finish_reason
        if s.top_logprobs is not None:
            s.top_logprobs += self.top_logprobs
        if s.sampling_mask is not None:
            s.sampling_mask += self.sampling_mask
        if s.routes is not None:
            s.routes += self.routes
        if self.hidden_state is not None:
            s.hidden_state = self.hidden_state
        if s.offer:
            s.offer.end = self.offer_end


@dataclass
class Report:
    """A lease whose sequence has finished, halted or failed is over."""

    gains: dict[int, list[Gain]]  # for each of `parts`
    failed: list[int]
    stats: Stats


def parts(sequence: Sequence) -> list[Sequence]:
    return [sequence, *(sequence.script.writers if sequence.script else ())]


def pack_chunk(chunk: Chunk) -> bytes:
    """Without the vocabulary, whose tokenizer is large, and which a replica has already."""

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return "vocabulary" if type(value) is Vocabulary else None

    packed = io.BytesIO()
    Packer(packed, pickle.HIGHEST_PROTOCOL).dump(chunk)
    return packed.getvalue()


def unpack_chunk(packed: bytes, vocabulary: Vocabulary) -> Chunk:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Vocabulary:
            return vocabulary

    chunk: Chunk = Unpacker(io.BytesIO(packed)).load()
    return chunk
