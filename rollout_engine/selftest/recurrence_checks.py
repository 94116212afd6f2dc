"""The gated delta rule: against `reference`, and in sequences that are cut, forked or rewound."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout_engine.cache.layout import BEGUN, PAGE_SIZE, StateMetadata
from rollout_engine.kernels.delta_rule import DeltaWeights, RecurrentShape
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import Quantised
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.selftest.subject import Figures, Subject, randn, require

_LENGTH, _SLOTS = 52, 4


class Run(NamedTuple):
    start: int
    end: int
    slots: Sequence[int]  # of the pages that it touches
    source: int = BEGUN
    wrong: bool = False  # its tokens are not the sequence's, as those of a rejected draft


class _Layer:
    """The last of the shape's layers, in the last slots of a pool. Those start full of NaN."""

    def __init__(self, kernels: Kernels, shape: RecurrentShape, unused_slots: int = 0) -> None:
        self._layer, self._first_slot, device = shape.layers - 1, unused_slots, kernels.device
        self._states = kernels.new_states(shape, unused_slots + _SLOTS)
        widths = shape.channels + shape.value_features, 2 * shape.value_heads
        self._inputs = [randn(_LENGTH, width, seed=width).to(device) for width in widths]
        self._weights = DeltaWeights(
            conv=randn(shape.conv_size, shape.channels, seed=1).to(device) / 2,
            # Some heads remember for many pages, and some forget at once.
            a_log=torch.linspace(-5, 1, shape.value_heads).to(device),
            dt_bias=randn(shape.value_heads, seed=2).to(device),
            norm=randn(shape.value_dim, seed=3).to(device),
            eps=1e-5,
        )
        self.step(Run(0, PAGE_SIZE + 1, [1, 0], wrong=True), factor=torch.nan)
        self.copy((1, 2), (2, 3))

    def copy(self, *pairs: tuple[int, int]) -> None:
        self._states.copy_states(np.array(pairs, np.int32) + self._first_slot)

    def step(self, *runs: Run, factor: float = -2) -> tuple[Tensor, Tensor]:
        """The positions and the results of the rows that are not wrong."""
        positions = np.concatenate([np.arange(run.start, run.end) for run in runs], dtype=np.int32)
        slots: list[int] = []
        table, wrong = [], []
        for run in runs:
            source = BEGUN if run.source == BEGUN else self._first_slot + run.source
            table.append((len(slots), run.end - run.start, source))
            pages = (p // PAGE_SIZE - run.start // PAGE_SIZE for p in range(run.start, run.end))
            slots += [self._first_slot + run.slots[page] for page in pages]
            wrong += [run.wrong] * (run.end - run.start)
        layout = StateMetadata(positions, np.array(slots, np.int32), np.array(table, np.int32))
        self._states.plan(layout)
        rows, right = torch.from_numpy(positions).long(), ~torch.tensor(wrong)
        qkvz, ba = (x[rows] * torch.where(right, 1, factor)[:, None].to(x) for x in self._inputs)
        y = self._states.gated_delta_rule(self._layer, qkvz, ba, self._weights)
        y = y.dequantise() if isinstance(y, Quantised) else y
        return rows[right], y.cpu().float()[right]


def gated_delta_rule(subject: Subject, dtype: torch.dtype, shape: RecurrentShape) -> Figures:
    kernels, prefill = subject.kernels(dtype), Run(0, _LENGTH, [0] * 4)
    layer = _Layer(kernels, shape)
    _, whole = layer.step(prefill)
    _, expected = _Layer(ReferenceKernels(), shape).step(prefill)
    # The norm magnifies the rounding of a rare head, so the bound is for a row's mean.
    error = float(((whole - expected).abs().mean(1) / expected.abs().mean(1)).max())
    bound = 2e-5 + 4 * torch.finfo(subject.arithmetic(dtype)).eps
    require(error <= bound, f"the error {error:.3g} is at most {bound:.3g}")

    def check(claim: str, *runs: Run) -> None:
        rows, y = layer.step(*runs)
        require(y.equal(whole[rows]), f"{claim} has the bits of one prefill")

    check("a batch of short prompts", Run(0, 1, [0]), Run(0, 14, [3]))
    check("a chunk that ends a page", Run(14, 16, [3]), Run(1, 15, [0]))
    check("a fork", Run(16, 17, [1], source=3), Run(16, 19, [2], source=3), Run(15, 18, [0, 0]))
    check("a draft", Run(17, 34, [1, 3], wrong=True), Run(18, 32, [0]))
    check("a step after a rejected draft", Run(17, 19, [1]), Run(32, 33, [0], source=0))
    check("a page that has begun", Run(32, 35, [0]), Run(19, 49, [1, 3, 1]))
    layer.copy((0, 2))
    check("a step in a copy", Run(34, 36, [2]), Run(48, 52, [1]))
    check("a step in a page that a run has passed", Run(33, 50, [3, 2]))
    check("a step back to the start of a page", Run(48, 49, [2]), Run(32, 33, [3]))
    return {"error": error, "bound": bound}


def past_32_bits(subject: Subject) -> Figures:
    """Slots that start beyond 2^31 elements behave as the first do."""
    kernels, shape = subject.kernels(torch.bfloat16), RecurrentShape(1, 1, 2, 16, 16, 4)
    unused_slots, results = 2**31 // shape.floats_per_layer + 1, []
    for layer in (_Layer(kernels, shape), _Layer(kernels, shape, unused_slots)):
        layer.step(Run(0, PAGE_SIZE, [0]))
        layer.step(Run(16, 18, [1], source=0))
        layer.copy((1, 2))
        results.append(layer.step(Run(18, 19, [2]))[1])
    require(results[0].equal(results[1]), "high slots give the bits of low ones")
    return {"elements": unused_slots * shape.floats_per_layer}
