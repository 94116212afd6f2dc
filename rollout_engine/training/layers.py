"""The decoder's layers in a trainer's pass. Each is built and given its weights as it runs."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout_engine.cache.kinds import CacheKind, FullAttention
from rollout_engine.host import trim_heap
from rollout_engine.kernels.protocol import Attention, Recurrence
from rollout_engine.kernels.sum_tree import Sums, summed
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters
from rollout_engine.models.registry import family_of
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees
from rollout_engine.training.differentiable import Differentiable
from rollout_engine.training.live_matrices import LiveParameters
from rollout_engine.training.live_weights import LiveWeights
from rollout_engine.training.routing import LayerRouting, Routing

# glibc cannot fit an aligned block into the hole that one of the same size has left. So the heap
# would grow by a layer's freed activations in every layer, and undo checkpointing. Under this size
# of a layer's input, the waste is too small to pay for the page faults that follow a trim.
_TRIM_FROM_BYTES = 4 << 20


@dataclass(frozen=True)
class LayerSetup:
    """What the layers of one pass share."""

    kernels: TrainingKernels
    weights: LiveWeights
    routing: Routing
    checkpointed: set[int]  # these layers keep only their inputs, and run again on the way back


class LiveLayer:
    cache_kind: CacheKind | None = FullAttention()
    may_drop_rows = False

    def __init__(
        self,
        setup: LayerSetup,
        loads: list[Tensor],
        spec: ModelSpec,
        trees: SumTrees,
        _: Parameters,
        index: int,
    ) -> None:
        """A layer with experts appends its load to `loads`, if the router's loss is wanted."""
        self._setup, self._index, self._loads = setup, index, loads
        # The graph keeps this function, so it must not refer to `loads`, which is in the graph.
        self._run = partial(_run_layer, setup, spec, trees, index)

    def forward(self, step: ForwardContext, residual: Tensor, change: Sums | None) -> Sums:
        run = partial(self._run, step.cache, step.states)
        self._setup.weights.read(self._index)
        if self._index in self._setup.checkpointed and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        own_change, total, load = run(
            residual.clone() if change is None else residual + summed(change)
        )
        residual.copy_(total)
        for result in (own_change, load):
            if result is not None and result.requires_grad:
                result.register_hook(self._setup.weights.backward_hook(self._index))
        if load is not None:
            self._loads.append(load)
        return own_change


def _run_layer(
    setup: LayerSetup,
    spec: ModelSpec,
    trees: SumTrees,
    index: int,
    cache: Attention,
    states: Recurrence | None,
    x: Tensor,
) -> tuple[Tensor, Tensor, Tensor | None]:
    if index in setup.checkpointed and x.is_cpu and x.nbytes >= _TRIM_FROM_BYTES:
        trim_heap()
    routing = LayerRouting()
    if spec.experts and index in spec.experts.layers:
        routing = setup.routing.of_layer(spec.experts.layers.index(index))
    recorder = Differentiable(setup.kernels, routing)
    parameters = LiveParameters(recorder, setup.weights.dtype, spec.norm_offset)
    layer = family_of(spec.model_type).make_layer(spec, trees, parameters, index)
    setup.weights.load(parameters)
    chosen = x.new_empty((len(x), spec.route_shape[1]), dtype=torch.int32)
    residual = x.clone()  # the layer changes it in place
    step = ForwardContext(recorder, cache, iter([chosen]), None, states)
    change = layer.forward(step, residual, None)
    return summed(change), residual, routing.load
