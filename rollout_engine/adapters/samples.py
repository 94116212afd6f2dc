"""Names each sample where its trainer asks for it, so that its noise travels with its requests.

The noise then depends neither on the replica that a request reaches nor on when it arrives.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from rollout_engine.adapters.noise import NoiseLedger, digest
from rollout_engine.adapters.pictures import with_digests
from rollout_engine.adapters.settings import Settings

# The history keeps one rollout for each prompt and index. These offsets keep validation, and a
# request that an agent repeats, out of the places of the training rollouts.
_VALIDATION_INDEX = 1 << 61
_REPEAT_INDEX = 1 << 32
_LARGEST_GROUP = 32  # a larger one is split, so that a few prompts still fill every replica


@dataclass(frozen=True)
class Sample:
    """All that decides the noise of a request, beside its tokens."""

    seed: int
    epoch: int
    index: int
    refresh: float
    lenience: float | None
    prompt_key: int = 0
    """Stands for the prompt with its pictures. Many prompts may have the same tokens."""
    siblings: range | None = None
    """The indices, this one among them, that are sure to send the same request to one replica."""
    prompt_length: int | None = None
    """A request that has more tokens than this was aborted, and comes back with what it drew."""

    @property
    def indices(self) -> range:
        return self.siblings or range(self.index, self.index + 1)

    @property
    def group(self) -> "Sample":
        """The first of its siblings, which stands for them all."""
        return replace(self, index=self.indices.start)

    def keywords(self) -> dict[str, Any]:
        """For a call that draws it and its siblings."""
        return {
            "n": len(self.indices),
            "first_index": self.indices.start,
            "seed": self.seed,
            "epoch": self.epoch,
            "refresh": self.refresh,
            "lenience": self.lenience,
        }


class SampleNumbering:
    """Validation has noise of its own, and never reuses earlier rollouts, which would bias it."""

    def __init__(self, settings: Settings, rank: int = 0) -> None:
        self._training = NoiseLedger(settings, rank)
        self._validation = NoiseLedger(settings.without_reuse(), rank)

    def take(
        self, prompt: str, n: int, step: int, validation: bool = False, alike: bool = False
    ) -> list[Sample]:
        """`prompt` is any text that stands for it. With `alike`, the samples are siblings."""
        key = digest(list(prompt.encode(errors="surrogatepass")))
        ledger = self._validation if validation else self._training
        noise = ledger.keywords(ledger.take(key, n, step, group_size=1))
        first = noise.pop("first_index") + validation * _VALIDATION_INDEX
        noise["seed"] = digest([noise["seed"], key])  # two prompts may give the same tokens
        indices = range(first, first + n)
        groups = [indices[i : i + _LARGEST_GROUP] for i in range(0, n, _LARGEST_GROUP)]
        return [
            Sample(index=index, prompt_key=key, siblings=group if alike else None, **noise)
            for group in groups
            for index in group
        ]

    def by_arrival(
        self, tokens: Sequence[int], media: object, version: int, group_size: int
    ) -> Sample:
        """For a request that says nothing of itself."""
        key = digest([*tokens, *(repr(with_digests(media)).encode() if media else ())])
        noise = self._training.keywords(self._training.take(key, 1, version, group_size))
        return Sample(index=noise.pop("first_index"), prompt_key=key, **noise)


_trajectory: ContextVar[tuple[Sample, Counter[int]]] = ContextVar("trajectory")


@contextmanager
def drawing(sample: Sample) -> Iterator[None]:
    """The requests of this task, and of the tasks that it starts, are turns of this sample."""
    token = _trajectory.set((sample, Counter()))
    try:
        yield
    finally:
        _trajectory.reset(token)


def next_turn(tokens: Sequence[int]) -> Sample | None:
    """None outside `drawing`. An agent that sends the same tokens again gets new noise."""
    if (trajectory := _trajectory.get(None)) is None:
        return None
    sample, sent = trajectory
    key = digest(tokens)
    turn = replace(
        sample,
        index=sample.index + sent[key] * _REPEAT_INDEX,
        siblings=None if sent else sample.siblings,
        prompt_length=len(tokens),
    )
    sent[key] += 1
    return turn
