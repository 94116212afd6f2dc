"""A model on one device: its weights, its cache, and what runs a step on them."""

from collections import deque
from dataclasses import replace

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.layout import Ints
from rollout_engine.kernels.peers import Peers
from rollout_engine.kernels.protocol import Memory
from rollout_engine.kernels.sampling import Samples
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.tensors import StoredTensor
from rollout_engine.runner.backends import HostBackend, open_backend
from rollout_engine.runner.growth import Growth
from rollout_engine.runner.host_runner import HostRunner
from rollout_engine.runner.protocol import Site
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.plan import StepPlan


class Worker:
    """`peers` is for a shard of a model; see `Decoder`."""

    def __init__(
        self, config: EngineConfig, blueprint: Blueprint, peers: Peers | None = None
    ) -> None:
        self._config, self._blueprint, self._model_peers = config, blueprint, peers
        self.holds_weights = False  # whether they take memory now
        backend = self._backend = open_backend(config, blueprint)
        kernels = backend.kernels
        self.site = Site(backend.name, kernels.device, kernels.kv_dtype, backend.room)
        self.model = Decoder(blueprint.spec, kernels, blueprint.dtype, blueprint.tied, peers)

    def write(self, name: str, stored: StoredTensor, round_vectors: bool) -> None:
        self.holds_weights = True
        self.model.parameters.write(name, stored, round_vectors)

    def flush(self) -> None:
        """Each tensor is in place as soon as it is written."""

    def growth(self, dtype: torch.dtype) -> list[Growth]:
        before = self._blueprint.nbytes if self.holds_weights else 0
        after = replace(self._blueprint, dtype=dtype).nbytes
        return [Growth.here(before, after, self._config, self.site.room)]

    def change_dtype(self, dtype: torch.dtype, keep_matrices: bool) -> None:
        self._rebuild(replace(self._blueprint, dtype=dtype), keep_matrices)

    def start(self, limits: Limits, context: int, banned: Ints) -> None:
        self.runner = self._backend.new_runner(self.model, limits, context, banned)

    def run(self, plan: StepPlan) -> Samples:
        return self.runner.run(plan)

    def release(self, memory: Memory) -> None:
        self.holds_weights &= memory != "weights"
        self._backend.kernels.release(memory)

    def reserve(self, memory: Memory) -> None:
        self._backend.kernels.reserve(memory)

    def expect_close(self) -> None:
        """It waits for no other process."""

    def close(self) -> None:
        """Lets go of the graphs, the cache and the weights."""
        for name in ("runner", "model", "_backend"):
            vars(self).pop(name, None)

    @torch.inference_mode(False)  # or its tensors could not be written outside that mode
    def _rebuild(self, blueprint: Blueprint, keep_matrices: bool) -> None:
        """New matrices take memory only once they are written, and old ones are freed in turn."""
        assert isinstance(self._backend, HostBackend)
        kernels = self._backend.kernels
        model = Decoder(blueprint.spec, kernels, blueprint.dtype, blueprint.tied, self._model_peers)
        if isinstance(runner := getattr(self, "runner", None), HostRunner):
            runner.capture(model)
        pairs = deque(zip(self.model.parameters.matrices, model.parameters.matrices, strict=True))
        self.model, self._blueprint = model, blueprint
        while keep_matrices and pairs:
            kernels.copy_matrix(*pairs.popleft())
