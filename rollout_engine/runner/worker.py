"""A model on one device: its weights, its cache, and what runs a step on them."""

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.peers import Peers
from rollout_engine.kernels.protocol import Memory
from rollout_engine.kernels.sampling import Samples
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.tensors import StoredTensor
from rollout_engine.runner.backends import open_backend
from rollout_engine.runner.protocol import Site
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan


class Worker:
    """`peers` is for a shard of a model; see `Decoder`."""

    def __init__(
        self, config: EngineConfig, blueprint: Blueprint, peers: Peers | None = None
    ) -> None:
        backend = self._backend = open_backend(config, blueprint)
        kernels = backend.kernels
        self.site = Site(backend.name, kernels.device, kernels.kv_dtype, backend.room)
        self.model = Decoder(blueprint.spec, kernels, blueprint.dtype, blueprint.tied, peers)

    def write(self, name: str, stored: StoredTensor, round_vectors: bool) -> None:
        self.model.parameters.write(name, stored, round_vectors)

    def flush(self) -> None:
        """Each tensor is in place as soon as it is written."""

    def start(self, limits: Limits, context: int, banned: Ints) -> None:
        self.runner = self._backend.new_runner(self.model, limits, context, banned)

    def run(self, plan: StepPlan) -> Samples:
        return self.runner.run(plan)

    def release(self, memory: Memory) -> None:
        self._backend.kernels.release(memory)

    def reserve(self, memory: Memory) -> None:
        self._backend.kernels.reserve(memory)

    def expect_close(self) -> None:
        """It waits for no other process."""

    def close(self) -> None:
        """Lets go of the graphs, the cache and the weights."""
        for name in ("runner", "model", "_backend"):
            vars(self).pop(name, None)
