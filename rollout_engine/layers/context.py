"""What the layers of one forward pass share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from rollout_engine.kernels.formats import Matrix
from rollout_engine.kernels.lora import Lora
from rollout_engine.kernels.peers import Peers
from rollout_engine.kernels.protocol import Attention, Operations, Recurrence
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums, SumTree


@dataclass(frozen=True)
class ForwardContext:
    """Layers multiply through its methods, which add each row's LoRA adapter."""

    kernels: Operations
    cache: Attention
    routes: Iterator[Tensor]
    """Each layer that has experts takes the next tensor, and writes its rows' choices to it."""
    peers: Peers | None
    states: Recurrence | None = None
    lora: Lora | None = None

    def linear(self, x: Operand, matrix: Matrix) -> Sums:
        """For a matrix whose inputs are all on this rank."""
        y = self.kernels.linear_parts(x, matrix)
        if self.lora and self.lora.adapts(matrix):
            return self.lora.expand(y, self.lora.shrink(x, matrix), matrix)
        return y

    def gated_linear(self, x: Operand, matrix: Matrix) -> Operand:
        if self.lora and self.lora.adapts(matrix):
            return self.lora.gated(x, matrix)
        return self.kernels.linear_operand(x, matrix)

    def row_parallel(self, x: Operand, matrix: Matrix) -> Sums:
        """Summed over the ranks."""
        y = self.all_reduce(self.kernels.linear_parts(x, matrix))
        if self.lora and self.lora.adapts(matrix):
            # If each rank expanded its own share, the bits would depend on the number of ranks.
            return self.lora.expand(y, self.all_reduce(self.lora.shrink(x, matrix)), matrix)
        return y

    def mix(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        tree: SumTree,
    ) -> Sums:
        if self.lora and (self.lora.adapts(gate_up[0]) or self.lora.adapts(down[0])):
            return self.lora.mix(x, chosen, weights, gate_up, down, tree)
        return self.kernels.mix(x, chosen, weights, gate_up, down, tree)

    def all_reduce(self, partial_sums: Sums) -> Sums:
        return self.kernels.all_reduce(partial_sums, self.peers) if self.peers else partial_sums
