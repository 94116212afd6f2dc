"""The second half of a layer: one gated MLP, or a mixture of them."""

from torch import Tensor

from rollout_engine.kernels.fp8 import Operand
from rollout_engine.kernels.protocol import Operations
from rollout_engine.models.parameters import Parameters
from rollout_engine.models.spec import Experts, ModelSpec


class Mlp:
    def __init__(self, spec: ModelSpec, parameters: Parameters, name: str) -> None:
        hidden, inner, bias = spec.hidden_size, spec.intermediate_size, spec.mlp_bias
        self._gate_up = parameters.matrix(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias, gated=True
        )
        self._down = parameters.matrix({f"{name}.down_proj": hidden}, inner, bias)

    def forward(self, kernels: Operations, x: Operand) -> Tensor:
        return kernels.linear(kernels.linear_operand(x, self._gate_up), self._down)


class Mixture:
    def __init__(self, experts: Experts, hidden: int, parameters: Parameters, name: str) -> None:
        count, inner = experts.count, experts.intermediate_size
        self._normalise = experts.normalise
        self._router = parameters.table(f"{name}.gate", count, hidden)
        self._gate_up = parameters.experts(
            f"{name}.experts", count, {"gate_proj": inner, "up_proj": inner}, hidden, gated=True
        )
        self._down = parameters.experts(f"{name}.experts", count, {"down_proj": hidden}, inner)

    def forward(self, kernels: Operations, x: Tensor, chosen: Tensor) -> Tensor:
        """Writes each row's experts to `chosen`. The router's input is never quantised."""
        weights = kernels.route(kernels.linear(x, self._router), self._normalise, chosen)
        return kernels.mix(x, chosen, weights, self._gate_up, self._down)
