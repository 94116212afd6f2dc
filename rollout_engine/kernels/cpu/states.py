"""The states of recurrent layers, on the native extension."""

from dataclasses import astuple

import numpy as np
from torch import Tensor

from rollout_engine import _native
from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import StateMetadata
from rollout_engine.kernels.arena import Arena
from rollout_engine.kernels.cpu.launcher import Launcher
from rollout_engine.kernels.delta_rule import DeltaWeights, RecurrentShape
from rollout_engine.kernels.sum_tree import Sums, summed


class CpuStates:
    def __init__(
        self,
        device: _native.Device,
        launcher: Launcher,
        arena: Arena,
        shape: RecurrentShape,
        slots: int,
    ) -> None:
        storage = arena.zeros((slots, shape.layers * shape.floats_per_layer), np.float32)
        self._native = _native.StateCache(device, storage, *astuple(shape))
        self._launcher, self._columns = launcher, shape.value_features

    def plan(self, layout: StateMetadata) -> None:
        self._native.plan(layout.positions, layout.slots, layout.runs)

    def copy_states(self, copies: Ints) -> None:
        if len(copies):
            self._native.copy_states(copies)

    def gated_delta_rule(self, layer: int, qkvz: Sums, ba: Sums, weights: DeltaWeights) -> Tensor:
        shape, arguments = (len(summed(qkvz)), self._columns), (qkvz, ba, self._native, layer)
        return self._launcher.launch(_native.Program.gated_delta_rule, shape, *arguments, *weights)
