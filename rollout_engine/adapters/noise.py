"""Trainers ask for samples, not for seeds and indices. This gives each sample noise of its own."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_engine.adapters.settings import Settings

_MOST_PROMPTS = 1 << 20


def digest(token_ids: Sequence[int]) -> int:
    """63 bits, the same in every process."""
    hashed = hashlib.blake2b(array("Q", token_ids).tobytes(), digest_size=8)
    return int.from_bytes(hashed.digest(), "little") >> 1


class Noise(NamedTuple):
    seed: int
    epoch: int
    first_index: int


@dataclass(slots=True)
class _Visit:
    version: int  # of the weights at its start
    epoch: int
    samples: int = 0


class NoiseLedger:
    """A prompt's samples count from 0 at each visit, so they meet the last visit's in the history.

    Engines have different `rank`s, and so different noise, even for the same prompt.
    """

    def __init__(self, settings: Settings, rank: int) -> None:
        self._settings, self._stream = settings, [settings.config.seed or 0, rank]
        self._visits: OrderedDict[int, _Visit] = OrderedDict()

    def take(self, key: int, n: int, version: int, group_size: int) -> Noise:
        """For `n` samples of the prompt whose `digest` is `key`."""
        # The first epoch is the version, so that a resumed run does not start its noise over.
        visit = self._visits.pop(key, None) or _Visit(version, epoch=version)
        may_have_siblings = visit.samples % group_size and version == visit.version + 1
        if visit.version != version and not may_have_siblings:
            visit = _Visit(version, visit.epoch + 1)
        self._visits[key] = visit
        if len(self._visits) > _MOST_PROMPTS:
            self._visits.popitem(last=False)
        visit.samples += n
        keeps_its_seed = self._settings.refresh is not None
        seed = digest(self._stream if keeps_its_seed else [*self._stream, visit.version])
        return Noise(seed, visit.epoch, visit.samples - n)

    def keywords(self, noise: Noise) -> dict[str, Any]:
        settings = self._settings
        return noise._asdict() | {"refresh": settings.refresh or 0, "lenience": settings.lenience}
