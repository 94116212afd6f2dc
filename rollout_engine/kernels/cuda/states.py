"""The recurrent states on the device, and the gated delta rule of one step over them.

A layer takes three launches: the convolution, the recurrence, and the gated norm. Programs share a
slot's inputs, keys and decays, so only the last launch overwrites those.
"""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import PAGE_SIZE, StateMetadata
from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.cuda.delta_rows import convolve, norm_and_keep
from rollout_engine.kernels.cuda.delta_rule import LayerSlots, recur
from rollout_engine.kernels.cuda.partial_sums import as_partial_sums
from rollout_engine.kernels.cuda.state_plan import StatePlan, plan_states
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.delta_rule import DeltaWeights, RecurrentShape
from rollout_engine.kernels.quantised import SIDE, Operand, unquantised_dtype
from rollout_engine.kernels.sum_tree import Sums

_MAX_HEAD_DIM = 256


def check_recurrent_shape(shape: RecurrentShape) -> None:
    if max(shape.key_dim, shape.value_dim) > _MAX_HEAD_DIM:
        raise CheckpointError(
            f"the CUDA back end takes a linear_key_head_dim and a linear_value_head_dim of up to "
            f"{_MAX_HEAD_DIM}; the model has {shape.key_dim} and {shape.value_dim}"
        )


class CudaStates:
    """The slots in pinned host memory are numbered on from the device's, and are only copied."""

    @torch.inference_mode(False)  # or its slots could not be written outside that mode
    def __init__(
        self,
        target: Target,
        shape: RecurrentShape,
        slots: int,
        host_slots: int,
        output_dtype: torch.dtype,
    ) -> None:
        check_recurrent_shape(shape)
        self._target, self._shape = target, shape
        operand_dtype, size = (
            unquantised_dtype(output_dtype),
            (shape.layers, shape.floats_per_layer),
        )
        # Unless each head is one group of FP8, the product will quantise the result.
        self._output_dtype = output_dtype if shape.value_dim == SIDE else operand_dtype
        self.pool = target.allocate("cache", (slots, *size), torch.float32)
        self._host = target.host_buffer((host_slots, *size), torch.float32) if host_slots else None
        self._layers = [_parts(layer, shape, operand_dtype) for layer in self.pool.unbind(1)]

    def bind(self, plan: StatePlan[Tensor]) -> None:
        self._plan = plan

    def plan(self, layout: StateMetadata) -> None:
        """Exact mode plans in every layer, so this does not wait for the device's earlier work."""
        tables = map(torch.from_numpy, plan_states(layout, len(layout.positions)))
        self.bind(StatePlan(*(t.to(self._target.device, non_blocking=True) for t in tables)))

    def copy_states(self, copies: Ints) -> None:
        """A slot has megabytes, so one call for each pair keeps the device busy."""
        for source, target in copies.tolist():
            if min(source, target) >= len(self.pool):
                self._target.wait()  # the host makes this copy itself, and at once
            copy = partial(self._slot(target).copy_, self._slot(source), non_blocking=True)
            self._target.submit(copy)

    def gated_delta_rule(self, layer: int, qkvz: Sums, ba: Sums, weights: DeltaWeights) -> Operand:
        on = (self._target, self._shape, self._plan, self._layers[layer])
        qkvz = as_partial_sums(qkvz)
        tokens = convolve(*on, qkvz, as_partial_sums(ba), weights)
        return norm_and_keep(*on, qkvz, tokens, recur(*on, tokens), weights, self._output_dtype)

    def _slot(self, index: int) -> Tensor:
        if self._host is None or index < len(self.pool):
            return self.pool[index]
        return self._host[index - len(self.pool)]


def _parts(layer: Tensor, shape: RecurrentShape, operand_dtype: torch.dtype) -> LayerSlots:
    """Views of [slots, floats_per_layer]."""
    of_page = [shape.value_heads, shape.key_features, shape.value_features]
    sizes = [*(PAGE_SIZE * size for size in of_page), shape.value_features * shape.key_dim]
    log_decays, keys, deltas, matrices, inputs = layer.tensor_split(list(accumulate(sizes)), dim=1)
    keys, deltas = keys.view(operand_dtype), deltas.view(operand_dtype)
    return LayerSlots(matrices, inputs, keys, deltas, log_decays)
