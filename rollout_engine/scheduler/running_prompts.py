"""Lets separate requests with one prompt share its last page, which the prefix cache lacks."""

from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.scheduler.sequence import Sequence


class RunningPrompts:
    """For each prompt, one running sequence that has prefilled it, or is doing so."""

    def __init__(self) -> None:
        self._by_tokens: dict[bytes, Sequence] = {}
        self._tokens_of: dict[Sequence, bytes] = {}

    def add(self, sequence: Sequence) -> None:
        if (tokens := _key(sequence)) and tokens not in self._by_tokens:
            self._by_tokens[tokens], self._tokens_of[sequence] = sequence, tokens

    def discard(self, sequence: Sequence) -> None:
        if tokens := self._tokens_of.pop(sequence, None):
            del self._by_tokens[tokens]

    def source_for(self, waiting: Sequence) -> Sequence | None:
        return self._by_tokens.get(_key(waiting))


def _key(sequence: Sequence) -> bytes:
    """Empty unless it is a new rollout, and has tokens between its full pages and its last one."""
    new = sequence.length == sequence.shared_length and not (sequence.script or sequence.later_turn)
    return sequence.cache_keys().tobytes() if new and (sequence.length - 1) % PAGE_SIZE else b""
