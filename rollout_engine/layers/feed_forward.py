"""The second half of a layer: one gated MLP, or a mixture of them."""

from dataclasses import dataclass
from typing import NamedTuple

from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.quantised import Operand, plain
from rollout_engine.kernels.routing import SigmoidRouting
from rollout_engine.kernels.sum_tree import Sums, SumTree
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters


class SigmoidRouter(NamedTuple):
    """The settings of a `SigmoidRouting`."""

    groups: int
    best_groups: int
    scale: float


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...]  # those that have a mixture in place of one MLP
    count: int
    per_token: int
    intermediate_size: int
    normalise: bool  # a token's weights add up to 1, before any scale
    sigmoid: SigmoidRouter | None = None  # None for a softmax
    shared_size: int = 0  # the inner features of an expert that every token takes
    gates_shared: bool = False  # a sigmoid of the input weighs that expert


class Mlp:
    """This rank has the inner features `down_tree.terms`."""

    takes_quantised = True

    def __init__(
        self,
        parameters: Parameters,
        name: str,
        hidden: int,
        down_tree: SumTree,
        bias: bool = False,
        epilogue: Epilogue = Epilogue.SWIGLU,
    ) -> None:
        halves = {f"{name}.gate_proj": down_tree.terms, f"{name}.up_proj": down_tree.terms}
        self._gate_up = parameters.column_parallel(halves, SumTree(hidden), bias, epilogue)
        self._down = parameters.row_parallel(f"{name}.down_proj", hidden, down_tree, bias)

    def forward(self, step: ForwardContext, x: Operand) -> Sums:
        return step.row_parallel(step.gated_linear(x, self._gate_up), self._down)

    def unsplit(self, step: ForwardContext, x: Operand) -> Sums:
        """For an MLP that each rank holds whole."""
        return step.linear(step.gated_linear(x, self._gate_up), self._down)


class MixtureOfExperts:
    """This rank has the experts `experts_tree.terms`, and the whole router.

    It also has the whole shared expert. Cutting that one would take a second exchange between the
    ranks in every layer, and is often too fine for the blocks of FP8.
    """

    takes_quantised = False

    def __init__(
        self,
        parameters: Parameters,
        name: str,
        experts: Experts,
        router_tree: SumTree,
        experts_tree: SumTree,
    ) -> None:
        hidden, held, inner = router_tree.size, experts_tree.terms, experts.intermediate_size
        self._normalise, self._tree = experts.normalise, experts_tree
        self._router = parameters.router(f"{name}.gate", experts.count, router_tree)
        routed, halves = f"{name}.experts", {"gate_proj": inner, "up_proj": inner}
        self._gate_up = parameters.experts(routed, held, halves, hidden, Epilogue.SWIGLU)
        self._down = parameters.experts(routed, held, {"down_proj": hidden}, inner)
        self._sigmoid = self._shared = self._shared_gate = None
        if experts.sigmoid:
            bias = f"{name}.gate.e_score_correction_bias"
            self._sigmoid = SigmoidRouting(
                parameters.precise_vector(bias, range(experts.count)), *experts.sigmoid
            )
        if experts.shared_size:
            # Qwen, which gates it, names it in the singular.
            shared = f"{name}.shared_expert" if experts.gates_shared else f"{name}.shared_experts"
            self._shared = Mlp(parameters, shared, hidden, SumTree(experts.shared_size))
            if experts.gates_shared:
                self._shared_gate = parameters.router(f"{shared}_gate", 1, router_tree)

    def forward(self, step: ForwardContext, x: Operand) -> Sums:
        kernels, chosen, x = step.kernels, next(step.routes), plain(x)
        scores = step.linear(x, self._router)
        weights = kernels.route(scores, self._normalise, chosen, self._sigmoid)
        mixed = step.mix(x, chosen, weights, self._gate_up, self._down, self._tree)
        if not self._shared:
            return step.all_reduce(mixed)
        shared = self._shared.unsplit(step, x)
        gate = step.linear(x, self._shared_gate) if self._shared_gate else None
        return kernels.add_shared_expert(step.all_reduce(mixed), shared, gate)
