"""The gradient of the gated delta rule over a prefix tree, in torch on every back end.

The tree is cut into chunks, which end where it forks, and the chunks are batched level by level.
A first pass finds the states that cross from one batch into another. The second goes through the
batches in reverse, and runs each under autograd, so only one batch's graph exists at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from rollout_engine.kernels.delta_rule import (
    DeltaInputs,
    DeltaWeights,
    RecurrentShape,
    delta_inputs,
    gated_norm,
)
from rollout_engine.training.delta_chunks import Chunks, Transitions
from rollout_engine.training.prefix_tree import PrefixTree, Run

CHUNK_SIZE = 64
# Of one batch's outputs. Its graph takes some forty times as much.
VALUES_AT_ONCE = {"cpu": 2**19, "cuda": 2**23}

States = dict[int, Tensor]  # each is [heads, key_dim, value_dim], by the row that it follows


@dataclass(frozen=True)
class _Batch:
    levels: list[list[Run]]
    rows: Tensor  # [chunks, the rows that the convolution reads before a chunk + its own]
    present: Tensor  # [chunks, the same, 1]: false before a root, and in a short chunk's padding
    takes: list[int]  # the states that it needs of earlier batches

    @classmethod
    def of(cls, levels: list[list[Run]], earlier: int, device: torch.device) -> "_Batch":
        chunks = list(chain(*levels))
        rows = np.full((len(chunks), earlier + max(len(chunk.rows) for chunk in chunks)), -1)
        for own, (path, start, stop) in zip(rows, chunks, strict=True):
            before = min(earlier, start)
            own[earlier - before : earlier + stop - start] = path[start - before : stop]
        parents = {chunk.parent for chunk in chunks if chunk.parent is not None}
        indices = torch.from_numpy(rows).to(device)
        takes = sorted(parents - {chunk.last for chunk in chunks})
        return cls(levels, indices.clamp(min=0), indices[..., None] >= 0, takes)

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(0, self.rows.flatten()).view(*self.rows.shape, -1)


class DeltaRuleBackward:
    """Planned once for all layers."""

    def __init__(self, shape: RecurrentShape, tree: PrefixTree, device: torch.device) -> None:
        self._shape, self._earlier = shape, shape.conv_size - 1
        levels = tree.in_runs(longest=CHUNK_SIZE)
        chunks = [(depth, chunk) for depth, level in enumerate(levels) for chunk in level]
        size = max(1, VALUES_AT_ONCE[device.type] // (CHUNK_SIZE * shape.value_features))
        self._batches = []
        for first in range(0, len(chunks), size):
            by_depth = groupby(chunks[first : first + size], key=lambda pair: pair[0])
            own = [[chunk for _, chunk in level] for _, level in by_depth]
            self._batches.append(_Batch.of(own, self._earlier, device))
        self._crossing = {row for batch in self._batches for row in batch.takes}

    def run(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, dy: Tensor) -> list[Tensor]:
        """The gradients of `qkvz`, of `ba`, and of each tensor of `weights`."""
        states = self._crossing_states(qkvz, ba, weights)
        learned = [tensor.detach().requires_grad_() for tensor in weights[:-1]]
        weights = DeltaWeights._make([*learned, weights.eps])
        totals = [torch.zeros_like(tensor) for tensor in (qkvz, ba, *learned)]
        of_states: States = {}
        for batch in reversed(self._batches):
            own = [batch.gather(tensor.detach()).requires_grad_() for tensor in (qkvz, ba)]
            taken = {row: states[row].detach().requires_grad_() for row in batch.takes}
            with torch.enable_grad():
                y, ends = self._forward(batch, own[0], own[1], weights, taken)
            given = sorted(ends.keys() & self._crossing)
            own_dy = batch.gather(dy).where(batch.present, 0)[:, self._earlier :]
            gradients = torch.autograd.grad(
                [y, *(ends[row] for row in given)],
                [*own, *learned, *taken.values()],
                [own_dy.flatten(0, 1), *map(of_states.pop, given)],
            )
            for total, gradient in zip(totals[:2], gradients, strict=False):
                total.index_add_(0, batch.rows.flatten(), gradient.flatten(0, 1))
            for total, gradient in zip(totals[2:], gradients[2:], strict=False):
                total += gradient
            for row, gradient in zip(taken, gradients[len(totals) :], strict=True):
                of_states[row] = of_states.get(row, 0) + gradient
            for row in given:
                del states[row]
        return totals

    @torch.no_grad()
    def _crossing_states(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights) -> States:
        states: States = {}
        for batch in self._batches[:-1]:
            qkv = batch.gather(qkvz[:, : self._shape.channels])
            chunks = self._chunks(batch, qkv, batch.gather(ba), weights)
            ends = _scan(batch.levels, chunks.transitions(), states)[2]
            states |= {row: ends[row].clone() for row in ends.keys() & self._crossing}
        return states

    def _forward(
        self, batch: _Batch, qkvz: Tensor, ba: Tensor, weights: DeltaWeights, taken: States
    ) -> tuple[Tensor, States]:
        qkv, z = qkvz.split([self._shape.channels, self._shape.value_features], dim=2)
        chunks = self._chunks(batch, qkv, ba, weights)
        starts, deltas, ends = _scan(batch.levels, chunks.transitions(), taken)
        outputs = chunks.outputs(torch.cat(starts), torch.cat(deltas)).transpose(1, 2)
        return gated_norm(outputs.flatten(0, 1), z[:, self._earlier :].flatten(0, 1), weights), ends

    def _chunks(self, batch: _Batch, qkv: Tensor, ba: Tensor, weights: DeltaWeights) -> Chunks:
        qkv, real = qkv * batch.present, batch.present[:, self._earlier :]
        count, tokens, _ = real.shape
        terms = (qkv[:, i : i + tokens] * tap for i, tap in enumerate(weights.conv))
        convolved, ba = reduce(Tensor.add_, terms), ba[:, self._earlier :]
        by_row = delta_inputs(self._shape, weights, convolved.flatten(0, 1), ba.flatten(0, 1))
        q, k, v, betas, log_decays = (x.unflatten(0, (count, tokens)) for x in by_row)
        inputs = q, k, v, betas * real, log_decays * real
        return Chunks(DeltaInputs(*(x.transpose(1, 2).contiguous() for x in inputs)))


def _scan(
    levels: Sequence[list[Run]], transitions: Transitions, earlier: States
) -> tuple[list[Tensor], list[Tensor], States]:
    """For each level, the states that its chunks start from and their deltas. Then all ends."""
    _, heads, _, key_dim = transitions.keys.shape
    zeros = transitions.keys.new_zeros(heads, key_dim, transitions.deltas.shape[-1])
    by_level = zip(*(tensor.split(list(map(len, levels))) for tensor in transitions), strict=True)
    starts, deltas, ends = [], [], States()
    for chunks, own in zip(levels, by_level, strict=True):
        parents = (chunk.parent for chunk in chunks)
        states = [zeros if p is None else ends[p] if p in ends else earlier[p] for p in parents]
        starts.append(torch.stack(states))
        own_deltas, after = Transitions(*own).apply(starts[-1])
        deltas.append(own_deltas)
        ends.update(zip((chunk.last for chunk in chunks), after.unbind(), strict=True))
    return starts, deltas, ends
