"""The engine's gated delta rule over a prefix tree, with its backward pass."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import PAGE_SIZE, StateMetadata
from rollout_engine.kernels.delta_rule import DeltaWeights, RecurrentShape
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums, summed
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.training.delta_backward import DeltaRuleBackward
from rollout_engine.training.operations import record, select_rows, with_value
from rollout_engine.training.prefix_tree import PrefixTree, Run


class TreeRecurrence:
    """For one pass. All layers take turns in one layer's states, where each run has a slot.

    A run starts at the start of a page, from the slot that the run before it has left full.
    """

    def __init__(self, shape: RecurrentShape, tree: PrefixTree, kernels: TrainingKernels) -> None:
        levels, device = tree.in_runs(alignment=PAGE_SIZE), kernels.forward.device
        slots = {run.last: slot for slot, run in enumerate(r for runs in levels for r in runs)}
        sources = [np.concatenate([run.rows for run in runs]) for runs in levels]
        originals = np.unique(np.concatenate(sources), return_index=True)[1]
        self._states = kernels.forward.new_states(replace(shape, layers=1), len(slots))
        self._steps = [
            (torch.from_numpy(rows).to(device), _layout(runs, slots, tree.mask.positions[rows]))
            for runs, rows in zip(levels, sources, strict=True)
        ]
        self._originals = torch.from_numpy(originals).to(device)
        self._backward = DeltaRuleBackward(shape, tree, device)
        self._columns = shape.value_features

    def gated_delta_rule(self, layer: int, qkvz: Sums, ba: Sums, weights: DeltaWeights) -> Operand:
        inputs = summed(qkvz), summed(ba), *weights[:-1]
        stand_in = record(partial(_gradients, self._backward, weights.eps), self._columns, *inputs)
        with torch.no_grad():
            value = self._run(inputs[0], inputs[1], weights)
        return with_value(stand_in, value)

    def _run(self, qkvz: Tensor, ba: Tensor, weights: DeltaWeights) -> Operand:
        results = []
        for rows, layout in self._steps:
            self._states.plan(layout)
            own = qkvz.index_select(0, rows), ba.index_select(0, rows)
            results.append(self._states.gated_delta_rule(0, *own, weights))
        return select_rows(results, self._originals)


def _layout(runs: list[Run], slots: dict[int, int], positions: Ints) -> StateMetadata:
    """`slots` is by each run's last row. A root reads no source, and names its own slot."""
    lengths = np.array([len(run.rows) for run in runs])
    own = np.array([slots[run.last] for run in runs], np.int32)
    sources = [slots[run.last if run.parent is None else run.parent] for run in runs]
    table = np.stack([lengths.cumsum() - lengths, lengths, sources], axis=1, dtype=np.int32)
    return StateMetadata(positions, own.repeat(lengths), table)


def _gradients(
    backward: DeltaRuleBackward, eps: float, qkvz: Tensor, ba: Tensor, *weights_and_dy: Tensor
) -> list[Tensor]:
    conv, a_log, dt_bias, norm, dy = weights_and_dy
    return backward.run(qkvz, ba, DeltaWeights(conv, a_log, dt_bias, norm, eps), dy)
