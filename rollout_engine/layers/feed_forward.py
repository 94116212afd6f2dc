"""The second half of a layer: one gated MLP, or a mixture of them."""

from torch import Tensor

from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.protocol import Operations
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums, SumTree
from rollout_engine.layers.parameters import Parameters


class Mlp:
    """This rank has the inner features `down_tree.terms`."""

    def __init__(
        self, parameters: Parameters, name: str, hidden: int, down_tree: SumTree, bias: bool
    ) -> None:
        halves = {f"{name}.gate_proj": down_tree.terms, f"{name}.up_proj": down_tree.terms}
        self._gate_up = parameters.column_parallel(halves, SumTree(hidden), bias, Epilogue.SWIGLU)
        self._down = parameters.row_parallel(f"{name}.down_proj", hidden, down_tree, bias)

    def forward(self, kernels: Operations, x: Operand) -> Sums:
        return kernels.linear_parts(kernels.linear_operand(x, self._gate_up), self._down)


class MixtureOfExperts:
    """This rank has the experts `experts_tree.terms`, and the whole router."""

    def __init__(
        self,
        parameters: Parameters,
        name: str,
        inner: int,
        router_tree: SumTree,
        experts_tree: SumTree,
        normalise: bool,
    ) -> None:
        hidden, held, experts = router_tree.size, experts_tree.terms, f"{name}.experts"
        self._normalise, self._tree = normalise, experts_tree
        self._router = parameters.table(f"{name}.gate", range(experts_tree.size), router_tree)
        halves = {"gate_proj": inner, "up_proj": inner}
        self._gate_up = parameters.experts(experts, held, halves, hidden, Epilogue.SWIGLU)
        self._down = parameters.experts(experts, held, {"down_proj": hidden}, inner)

    def forward(self, kernels: Operations, x: Tensor, chosen: Tensor) -> Sums:
        """Writes each row's experts to `chosen`. The router's input is never quantised."""
        weights = kernels.route(kernels.linear_parts(x, self._router), self._normalise, chosen)
        return kernels.mix(x, chosen, weights, self._gate_up, self._down, self._tree)
