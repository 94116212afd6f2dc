"""Exact mode's own kernels: against their definitions, and against the bits of the engine's."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import QUANTISED, Operand, Quantised
from rollout_engine.kernels.reference import split_heads
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.kernels.training import TrainingKernels, TreeMask
from rollout_engine.layers.rotary import Rope
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require
from rollout_engine.training.prefix_tree import PrefixTree


def forest(length: int) -> TreeMask:
    """A tree of three levels, a sequence of one token, and another tree. Branches fit no block."""
    paths = [(0, 1, 2), (0, 1, 3), (0, 4), (0, 5), (6,), (7, 8), (7, 9)]
    sizes = np.maximum(np.array([2.1, 1.2, 0.4, 1.7, 0, 0.9, 0, 0.3, 0.6, 0.2]) * length, 1)
    sequences = [np.repeat(path, sizes[list(path)].astype(int)) for path in paths]
    keys = np.concatenate(sequences).astype(np.int32)[:, None]
    return PrefixTree.of(keys, list(map(len, sequences))).mask


def attention_backward(
    subject: Subject,
    dtype: torch.dtype,
    shape: CacheShape,
    mask: TreeMask,
    window: int | None,
    kv_dtype: torch.dtype | None = None,
) -> Figures:
    kernels, rows = subject.training_kernels(dtype, kv_dtype), len(mask.positions)
    rope = Rope(1 / 1000 ** torch.linspace(0, 1, shape.rotary_dim // 2), 1.1, 0)
    # Products of fp16 values are exact in fp32, so a key rounds alike with and without an FMA.
    rotary = rope.table(int(mask.positions.max()) + 1).half().float()
    qkv = randn(rows, shape.qkv_features).half().float()
    dy = randn(rows, shape.heads * shape.value_dim, seed=1)
    backward = kernels.plan_attention_backward(shape, rotary, mask)
    got = backward(subject.put(qkv), subject.put(dy), window)
    if not subject.interpreted:  # which has no races
        again = backward(subject.put(qkv), subject.put(dy), window)
        require(again.equal(got), "a repeat has the same bits")

    definition = TrainingKernels(kernels.forward).plan_attention_backward(shape, rotary, mask)
    errors = {}
    parts = (split_heads(x.cpu(), shape, None) for x in (got, definition(qkv, dy, window)))
    tolerance = 1e-5 + 2 * torch.finfo(kernels.backward_dtype).eps
    for name, ours, theirs in zip(("queries", "keys", "values"), *parts, strict=True):
        if not theirs.numel():  # a latent cache has no values
            continue
        # A whole row's error is steady, and a mask that is wrong for one row still shows in it.
        sizes, misses = (x.flatten(1).norm(dim=1) for x in (theirs, ours - theirs))
        error = errors[name] = float((misses / (sizes + sizes.mean())).max())
        require(error <= tolerance, f"the {name}' error {error:.3g} is at most {tolerance:.3g}")
    return {"errors": errors}


def products(subject: Subject, dtype: torch.dtype) -> Figures:
    """Exact mode reads modules where they lie and gates in a kernel of its own."""
    kernels = subject.training_kernels(dtype)
    forward, (outputs, inputs) = (
        kernels.forward,
        (133, 256) if subject.interpreted else (1413, 1024),
    )
    for parts, gated in (((outputs, 5, 64), False), ((outputs, outputs), True)):
        tree = SumTree.with_leaves(1 if gated else 2, inputs, 128)
        engines = forward.new_matrix(MatrixSpec.of(parts, inputs, dtype, gated, tree))
        ours = kernels.new_matrix(MatrixSpec.of(parts, inputs, dtype, False, tree))
        for first_row, size in zip(accumulate(parts, initial=0), parts, strict=False):
            weight = subject.put(randn(size, inputs, seed=first_row) / inputs**0.5)
            for matrix in (engines, ours):
                matrix.write_rows(first_row, weight if dtype in QUANTISED else weight.to(dtype))
                matrix.write_bias(first_row, subject.put(randn(size, seed=1)))
        for rows in (3,) if subject.interpreted else (3, 300):
            x = subject.put(randn(rows, inputs, seed=2).to(forward.operand_dtype))
            sums = kernels.linear(x, ours)
            if gated:
                same = _values(kernels.swiglu(sums)).equal(
                    _values(forward.linear_operand(x, engines))
                )
            else:
                same = sums.equal(forward.linear(x, engines))
            require(same, f"{rows} rows on modules of {parts} have the engine's bits")
    return {}


def small_gradients(subject: Subject, dtype: torch.dtype) -> Figures:
    """Of SwiGLU and of the norm, on rows as short as a head's and as long as the residual's."""
    kernels, errors = subject.training_kernels(dtype), []
    definitions = TrainingKernels(kernels.forward)
    for rows, size in ((1, 77), (3, 1100)):
        halves = (randn(rows, 2 * size) * 4).to(kernels.backward_dtype)
        halves[0, :2], dy = torch.tensor([-200, 200]), randn(rows, size, seed=1)
        got = kernels.swiglu_backward(subject.put(halves), subject.put(dy))
        errors.append(error_within(got, definitions.swiglu_backward(halves, dy), 1e-5))
    for rows, size in ((1, 203), (1100, 18), (11 if subject.interpreted else 700, 2100)):
        x = randn(rows, size) * torch.logspace(-3, 1, rows)[:, None]  # `eps` matters to the first
        weight, dy = randn(size, seed=1), randn(rows, size, seed=2)
        ours = kernels.rms_norm_backward(subject.put(x), subject.put(weight), 1e-5, subject.put(dy))
        theirs = definitions.rms_norm_backward(x.double(), weight.double(), 1e-5, dy.double())
        for got, expected in zip(ours, theirs, strict=True):
            scale = expected.square().mean(-1, keepdim=True).sqrt()
            errors.append(error_within(got.cpu() / scale, expected / scale, 1e-5))
    return {"error": max(errors)}


def _values(operand: Operand) -> Tensor:
    return operand.dequantise() if isinstance(operand, Quantised) else operand
