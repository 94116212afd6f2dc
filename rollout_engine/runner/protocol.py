"""What an engine needs of a back end, and of whatever holds its model."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch

from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.protocol import Kernels, Memory
from rollout_engine.kernels.sampling import Samples
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.tensors import StoredTensor
from rollout_engine.runner.growth import Growth
from rollout_engine.runner.sizing import Room
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan


class Runner(Protocol):
    def run(self, plan: StepPlan) -> Samples:
        """A draw from logits with NaN or infinity gives INVALID_TOKEN."""


class Backend(Protocol):
    """Made before the weights are loaded, so that what cannot fit is refused at once."""

    name: str
    room: Room

    @property
    def kernels(self) -> Kernels: ...

    def new_runner(self, model: Decoder, limits: Limits, context: int, banned: Ints) -> Runner: ...


@dataclass(frozen=True)
class Site:
    """Where a model has landed."""

    backend: str
    device: torch.device
    kv_dtype: torch.dtype
    room: Room

    @staticmethod
    def tightest(sites: "list[Site]") -> "Site":
        """The first, with only the room that all of them have."""
        return replace(sites[0], room=Room.tightest([site.room for site in sites]))


class Holder(Protocol):
    """Of a model's weights and cache: one device, tensor-parallel ranks, or replicas."""

    site: Site

    def write(self, name: str, stored: StoredTensor, round_vectors: bool) -> None:
        """A whole tensor, which is its owner's again when this returns."""

    def flush(self) -> None:
        """Delivers whatever `write` has gathered in buckets."""

    def growth(self, dtype: torch.dtype) -> list[Growth]:
        """What `change_dtype` would take, for each copy of the model. It changes nothing."""

    def change_dtype(self, dtype: torch.dtype, keep_matrices: bool) -> None:
        """On a CPU, stores the weights in another type from now on. The cache stays as it is.

        Every tensor must be written again, except that matrices can be kept if neither type is FP8.
        """

    def start(self, limits: Limits, context: int, banned: Ints) -> None:
        """Makes the cache, once the weights are written. The `banned` ids are never drawn."""

    def release(self, memory: Memory) -> None: ...

    def reserve(self, memory: Memory) -> None: ...

    def expect_close(self) -> None:
        """From any thread: a call that waits for a stuck rank should give up soon."""

    def close(self) -> None: ...
