"""Probes the gated delta rule on one sequence: whole, in chunks, and in decode."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollout_engine.arrays import Ints
from rollout_engine.cache.layout import PAGE_SIZE, StateMetadata, pages_for
from rollout_engine.kernels import delta_rule
from rollout_engine.kernels.delta_rule import DeltaWeights, RecurrentShape
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.worker.tuning.probe import Batch, Probe, Sizes
from rollout_engine.worker.tuning.sums import RandomSums, SumsShape, together
from rollout_engine.worker.tuning.tolerances import APPROXIMATION, Expected

_MOST_TOKENS = 250  # the definition takes them one at a time
_MOST_HEADS = 6144  # of all runs. It is more than a GPU starts at once
_NO_COPIES = np.zeros((0, 2), np.int32)


class RecurrenceProbe(Probe):
    """A row is a position. The prefill leaves each page in a slot, from which later runs fork."""

    def __init__(
        self,
        kernels: Kernels,
        sizes: Sizes,
        shape: RecurrentShape,
        eps: float,
        qkvz: SumsShape,
        ba: SumsShape,
    ) -> None:
        super().__init__(kernels, sizes)
        self._shape, self._length = replace(shape, layers=1), min(sizes.context, _MOST_TOKENS)
        self._run_counts = [n for n in sizes.batches if n * shape.value_heads <= _MOST_HEADS]
        self._pages = pages_for(self._length)
        self._states = kernels.new_states(self._shape, self._pages + max(self._run_counts))
        self._inputs = [RandomSums(self, sums, self._length) for sums in (qkvz, ba)]
        self._weights = DeltaWeights(
            conv=self.randn(shape.conv_size, shape.channels) / shape.conv_size**0.5,
            # Some heads remember for many pages, and some forget at once.
            a_log=torch.linspace(-5, 1, shape.value_heads, dtype=torch.float32, device=self.device),
            dt_bias=self.randn(shape.value_heads),
            norm=self.randn(shape.value_dim),
            eps=eps,
        )

    def batches(self) -> Iterator[Batch]:
        positions, random = np.arange(self._length, dtype=np.int32), np.random.default_rng(0)
        whole = StateMetadata(positions, positions // PAGE_SIZE, _ints([[0, self._length, 0]]))
        for rows, inputs in together(self._inputs, [self._rows(whole)]):
            yield Batch("a prefill", rows, partial(self._run, whole, _NO_COPIES, inputs))
        for count in self._run_counts:
            starts = _ints(random.integers(self._length - 1, size=count))
            slots = _ints(range(self._pages, self._pages + count))
            ends = np.minimum(starts + random.integers(1, 3 * PAGE_SIZE, count), self._length - 1)
            forks = np.stack([starts // PAGE_SIZE, slots], axis=1)
            chunks = _layout(starts, ends, slots, sources=starts // PAGE_SIZE - 1)
            yield self._batch(f"{count} forked chunks", chunks, _ints(forks))
            # It begins pages in place, so it cannot be repeated to time other configurations.
            decode = _layout(ends, ends + 1, slots, sources=slots)
            yield self._batch(f"a decode step of {count}", decode, _NO_COPIES)

    def expected(self, rows: Tensor) -> Sequence[Expected]:
        whole = self._whole
        assert whole.tolerance is not None
        return [Expected(whole.values[rows], whole.tolerance[rows])]

    @cached_property
    def _whole(self) -> Expected:
        shape, (qkvz, ba) = self._shape, (each.totals.double() for each in self._inputs)
        qkv, z = qkvz.split([shape.channels, shape.value_features], dim=1)
        earlier = functional.pad(qkv, (0, 0, shape.conv_size - 1, 0))
        convolved = delta_rule.convolve(earlier, self._weights.conv)
        outputs, _ = delta_rule.recur(
            delta_rule.delta_inputs(shape, self._weights, convolved, ba),
            z.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim),
        )
        values = delta_rule.gated_norm(outputs, z, self._weights)

        # An output whose terms cancel keeps the error of a typical one, which the norm magnifies.
        squares = outputs.square()
        own, typical = squares.mean(2, keepdim=True), squares.mean(0, keepdim=True)
        size = (squares + own + typical + typical.mean(2, keepdim=True)).sqrt()
        scale = (own + self._weights.eps).rsqrt()
        of_normed = size * scale * (1 + outputs.abs() * scale) * self._weights.norm.abs()
        error = 4 * torch.finfo(self.kernels.operand_dtype).eps + 4 * APPROXIMATION
        return Expected(values, error * of_normed.flatten(1) * functional.silu(z).abs())

    def _batch(self, description: str, layout: StateMetadata, copies: Ints) -> Batch:
        rows = self._rows(layout)
        inputs = [each.take(rows) for each in self._inputs]
        return Batch(description, rows, partial(self._run, layout, copies, inputs))

    def _rows(self, layout: StateMetadata) -> Tensor:
        return torch.from_numpy(layout.positions).to(self.device).long()

    def _run(
        self, layout: StateMetadata, copies: Ints, inputs: Sequence[Sums]
    ) -> Sequence[Operand]:
        self._states.copy_states(copies)
        self._states.plan(layout)
        return [self._states.gated_delta_rule(0, inputs[0], inputs[1], self._weights)]


def _layout(starts: Ints, ends: Ints, slots: Ints, sources: Ints) -> StateMetadata:
    """Each run stays in one slot."""
    lengths = ends - starts
    positions = np.concatenate(list(map(np.arange, starts, ends)))
    runs = np.stack([lengths.cumsum() - lengths, lengths, sources], axis=1)
    return StateMetadata(_ints(positions), _ints(slots.repeat(lengths)), _ints(runs))


def _ints(values: object) -> Ints:
    return np.array(values, np.int32)
