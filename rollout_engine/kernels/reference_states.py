"""The reference back end's recurrent states. Every run computes its page again from the start."""

import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import BEGUN, PAGE_SIZE, StateMetadata
from rollout_engine.kernels.delta_rule import (
    DeltaWeights,
    RecurrentShape,
    convolve,
    delta_inputs,
    gated_norm,
    recur,
)
from rollout_engine.kernels.sum_tree import Sums, summed


class ReferenceStates:
    def __init__(self, shape: RecurrentShape, slots: int) -> None:
        self._shape, self._earlier = shape, shape.conv_size - 1
        sizes = (
            (shape.value_heads, shape.key_dim, shape.value_dim),
            (self._earlier + PAGE_SIZE, shape.channels),
            (PAGE_SIZE, 2 * shape.value_heads),
        )
        self.tensors = [torch.empty(slots, shape.layers, *s, dtype=torch.float32) for s in sizes]

    def plan(self, layout: StateMetadata) -> None:
        self._layout = layout

    def copy_states(self, copies: Ints) -> None:
        for source, target in copies.tolist():
            for tensor in self.tensors:
                tensor[target] = tensor[source]

    def gated_delta_rule(self, layer: int, qkvz: Sums, ba: Sums, weights: DeltaWeights) -> Tensor:
        qkv, z = summed(qkvz).split([self._shape.channels, self._shape.value_features], dim=1)
        matrices, inputs, gates = (tensor[:, layer] for tensor in self.tensors)
        positions, slots = self._layout.positions.tolist(), self._layout.slots.tolist()
        outputs = []
        for row, rows, source in self._layout.runs.tolist():
            end = row + rows
            while row < end:
                slot, first = slots[row], positions[row] % PAGE_SIZE
                if positions[row] == 0:
                    matrices[slot], inputs[slot] = 0, 0
                elif first == 0 and source != BEGUN:
                    matrices[slot] = self._run_page(layer, source, PAGE_SIZE, weights)[1]
                    inputs[slot, : self._earlier] = inputs[source, PAGE_SIZE:].clone()
                last = min(first + end - row, PAGE_SIZE)
                own = slice(row, row := row + last - first)
                inputs[slot, self._earlier :][first:last] = qkv[own]
                gates[slot, first:last] = summed(ba)[own]
                outputs.append(self._run_page(layer, slot, last, weights)[0][first:])
                source = slot
        return gated_norm(torch.cat(outputs), z, weights)

    def _run_page(
        self, layer: int, slot: int, tokens: int, weights: DeltaWeights
    ) -> tuple[Tensor, Tensor]:
        matrix, inputs, gates = (tensor[slot, layer] for tensor in self.tensors)
        convolved = convolve(inputs[: self._earlier + tokens], weights.conv)
        return recur(delta_inputs(self._shape, weights, convolved, gates[:tokens]), matrix)
