"""A GPU's LoRA adapters: the memory that they may take, and the graphs of the steps that use them.

Steps in which no row has an adapter keep the base model's graphs, and so pay nothing.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import cast

import torch

from rollout_engine.arrays import Ints
from rollout_engine.errors import EngineStateError
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.lora import CudaLoraPool
from rollout_engine.kernels.cuda.lora_adapter import DeviceAdapter, factor_dtype
from rollout_engine.kernels.lora import AdapterFactors
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.decoder import Decoder
from rollout_engine.worker.cuda_graphs import GRAPH_ROWS, GraphCache, bucket
from rollout_engine.worker.memory import AdapterRefusedError, in_mib

WarmUp = Callable[[CudaLoraPool], None]  # runs a step of every size

_RESERVED_RANKS, _RESERVED_SHARE = 256, 1 / 64
_ADVICE = "unload an adapter, or make the engine with a smaller memory_fraction or device_fraction"


def reserved_bytes(model_config: ModelConfig, total_bytes: int) -> int:
    """What the cache always leaves for adapters: some on every module, within a small share."""
    widths = sum(sum(each.shape) for each in model_config.parameters.values() if each.adaptable)
    wanted = _RESERVED_RANKS * widths * factor_dtype(model_config.unquantised_dtype).itemsize
    return min(wanted, int(total_bytes * _RESERVED_SHARE))


class CudaAdapters:
    """They may take `room` bytes, so that they never take what a later step needs.

    `check_kernels` is called before any of LoRA's kernels is used.
    """

    def __init__(
        self,
        model: Decoder,
        most_rows: int,
        in_graphs: bool,
        room: int,
        check_kernels: Callable[[], None],
    ) -> None:
        kernels = cast(CudaKernels, model.kernels)
        self._target, self._peers = kernels.target, model.peers
        self._pool = kernels.new_lora_pool(model.parameters.lora_sites, most_rows)
        # Graphs keep their activations apart from those of other steps.
        self._rows = most_rows + in_graphs * min(bucket(most_rows), GRAPH_ROWS)
        self._pairs_of_row = model.spec.route_shape[1]
        self._room, self._check_kernels = room, check_kernels
        self._sizes: dict[int, int] = {}  # this rank's bytes, for each slot that any rank fills
        self.graphs = GraphCache(self._target)
        self.is_cold = False  # whether the graphs were dropped, and have not been captured again

    def pool_for(self, slots: Ints) -> CudaLoraPool | None:
        """For a step whose rows have these slots."""
        takes_any = self._sizes and not self._sizes.keys().isdisjoint(slots.tolist())
        return self._pool if takes_any else None

    def write(self, slot: int, factors: AdapterFactors, warm_up: WarmUp | None) -> None:
        """Whole or not at all. Tensor-parallel ranks call this together, between steps."""
        pool, adapter, refusal = self._pool, None, None
        capacities, nbytes = pool.capacities_with(factors), pool.bytes_of(factors)
        if factors and not (refusal := self._over_budget(slot, nbytes, capacities)):
            adapter = self._copy(factors, capacities)
            refusal = None if adapter else self._shortage(f"an adapter of {in_mib(nbytes)}")
        # An adapter may change only another rank's experts, but ranks must take the same graphs.
        refused, grows, fills = self._on_any_rank(
            bool(refusal), capacities != pool.capacities, bool(factors)
        )
        if refused:
            del adapter  # or the traceback would hold it
            refusal = refusal or "another tensor-parallel rank has no room for the adapter"
            raise AdapterRefusedError(f"{refusal}; {_ADVICE}")
        if grows:
            self._grow(capacities, warm_up)
        pool.put(slot, adapter)
        self._sizes.pop(slot, None)
        if fills:
            self._sizes[slot] = nbytes

    def warm_up(self, run_steps: WarmUp) -> None:
        with suppress(torch.OutOfMemoryError):  # its traceback would hold the activations
            run_steps(self._pool)
            self.is_cold = False
            return
        # This is no refusal: the other ranks may be waiting inside a step.
        raise EngineStateError(f"{self._shortage('steps with adapters')}; {_ADVICE}")

    def _over_budget(self, slot: int, nbytes: int, capacities: Mapping[int, int]) -> str | None:
        """The adapter that it replaces does not count, since no step runs while both are held."""
        needed = nbytes + self._pool.scratch_bytes(capacities, self._rows, self._pairs_of_row)
        left = self._room - sum(size for other, size in self._sizes.items() if other != slot)
        if needed <= left:
            return None
        return (
            f"the adapter needs {in_mib(needed)} with its activations, but the weights, the cache "
            f"and the other adapters leave {in_mib(left)} of {self._target.device}"
        )

    def _copy(self, factors: AdapterFactors, capacities: Mapping[int, int]) -> DeviceAdapter | None:
        """None if the device is full, as a trainer beside the engine can make it."""
        with suppress(torch.OutOfMemoryError):
            if capacities != self._pool.capacities:
                self._check_kernels()
            adapter = self._pool.copy_to_device(factors)
            self._target.wait()  # their owner may change them next, on another stream
            return adapter
        return None

    def _shortage(self, what: str) -> str:
        free, _ = self._target.free_and_total_bytes()
        return f"{self._target.device} has {in_mib(free)} free, too little for {what}"

    def _on_any_rank(self, *conditions: bool) -> list[bool]:
        if not self._peers:
            return list(conditions)
        own = torch.tensor(conditions, dtype=torch.int32, device=self._target.device)
        gathered = own.new_empty((self._peers.ranks, len(own)))
        self._target.submit(partial(self._peers.all_gather, gathered, own))
        return gathered.any(0).tolist()

    def _grow(self, capacities: Mapping[int, int], warm_up: WarmUp | None) -> None:
        pool = self._pool
        before = pool.capacities, self.graphs, self.is_cold
        pool.capacities, self.graphs, self.is_cold = capacities, GraphCache(self._target), True
        try:
            if warm_up:
                self.warm_up(warm_up)
        except BaseException:
            self._target.wait()  # one of the new graphs may still be running
            pool.capacities, self.graphs, self.is_cold = before
            raise
