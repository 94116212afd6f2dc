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
class _PromptEpoch:
    version: int  # of the weights at its start
    epoch: int
    samples: int = 0


class NoiseLedger:
    """A prompt's samples count from 0 in each epoch, so they meet the last epoch's in the history.

    Engines have different `rank`s, and so different noise, even for the same prompt.
    """

    def __init__(self, settings: Settings, rank: int) -> None:
        self._settings, self._stream = settings, [settings.config.seed or 0, rank]
        self._epochs: OrderedDict[int, _PromptEpoch] = OrderedDict()

    def take(self, key: int, n: int, version: int, group_size: int) -> Noise:
        """For `n` samples of the prompt whose `digest` is `key`."""
        # The first epoch is the version, so that a resumed run does not start its noise over.
        current = self._epochs.pop(key, None) or _PromptEpoch(version, epoch=version)
        may_have_siblings = current.samples % group_size and version == current.version + 1
        if current.version != version and not may_have_siblings:
            current = _PromptEpoch(version, current.epoch + 1)
        self._epochs[key] = current
        if len(self._epochs) > _MOST_PROMPTS:
            self._epochs.popitem(last=False)
        current.samples += n
        keeps_its_seed = self._settings.refresh is not None
        seed = digest(self._stream if keeps_its_seed else [*self._stream, current.version])
        return Noise(seed, current.epoch, current.samples - n)

    def keywords(self, noise: Noise) -> dict[str, Any]:
        settings = self._settings
        return noise._asdict() | {"refresh": settings.refresh or 0, "lenience": settings.lenience}
