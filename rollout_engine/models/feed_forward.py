"""The second half of a layer: one gated MLP, or a mixture of them."""

from torch import Tensor

from rollout_engine.kernels.fp8 import Operand
from rollout_engine.kernels.protocol import Operations
from rollout_engine.kernels.sum_tree import Sums, SumTree
from rollout_engine.models.parameters import Parameters
from rollout_engine.models.spec import Experts, ModelSpec
from rollout_engine.models.sum_trees import SumTrees


class Mlp:
    def __init__(self, spec: ModelSpec, trees: SumTrees, parameters: Parameters, name: str) -> None:
        hidden, inner, bias = spec.hidden_size, spec.intermediate_size, spec.mlp_bias
        halves = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = parameters.matrix(halves, SumTree(hidden), bias, gated=True)
        self._down = parameters.matrix({f"{name}.down_proj": hidden}, trees.down, bias)

    def forward(self, kernels: Operations, x: Operand) -> Sums:
        return kernels.linear_parts(kernels.linear_operand(x, self._gate_up), self._down)


class Mixture:
    def __init__(
        self, experts: Experts, hidden: int, trees: SumTrees, parameters: Parameters, name: str
    ) -> None:
        held, inner = trees.experts.terms, experts.intermediate_size
        self._normalise, self._tree = experts.normalise, trees.experts
        self._router = parameters.table(f"{name}.gate", experts.count, hidden, trees.router)
        self._gate_up = parameters.experts(
            f"{name}.experts", held, {"gate_proj": inner, "up_proj": inner}, hidden, gated=True
        )
        self._down = parameters.experts(f"{name}.experts", held, {"down_proj": hidden}, inner)

    def forward(self, kernels: Operations, x: Tensor, chosen: Tensor) -> Sums:
        """Writes each row's experts to `chosen`. The router's input is never quantised."""
        weights = kernels.route(kernels.linear_parts(x, self._router), self._normalise, chosen)
        return kernels.mix(x, chosen, weights, self._gate_up, self._down, self._tree)
