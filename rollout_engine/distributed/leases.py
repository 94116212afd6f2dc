"""What a pool and its replicas tell each other.

The pool's sequences are the truth. A replica works on copies, which it holds on lease, and reports
their deltas. So ending a lease, or losing a replica, costs only what has not been reported.
"""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout_engine.outputs import Stats
from rollout_engine.scheduler.output import Delta
from rollout_engine.scheduler.sequence import Sequence
from rollout_engine.speculation.history import Place, Trajectory
from rollout_engine.tokenization.vocabulary import Vocabulary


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
    released: set[int] = field(default_factory=set)  # conversations whose pages it may hold
    chunks: list[bytes] = field(default_factory=list)  # packed, as they were when they were leased
    updates: int = 0  # of the weights so far


@dataclass
class Report:
    """A lease whose sequence has finished, halted or failed is over."""

    deltas: dict[int, list[Delta]]  # by lease, for the sequence and each of its writers
    failed: list[int]
    stats: Stats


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
