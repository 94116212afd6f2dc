"""The matrix product, the embedding and the norm: against `reference`, and in other batches."""

import torch
from torch import Tensor

from rollout_engine.kernels.formats import Matrix, MatrixSpec
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require

# One on each side of every change of tile.
_BATCHES = (1, 16, 17, 32, 33, 64, 65, 128, 129, 257)


def filled_matrix(kernels: Kernels, weight: Tensor, bias: Tensor | None, gated: bool) -> Matrix:
    rows, inputs = weight.shape
    matrix = kernels.new_matrix(MatrixSpec.of([rows], inputs, weight.dtype, gated))
    matrix.write_rows(0, weight[:5])
    matrix.write_rows(5, weight[5:])
    if bias is not None:
        matrix.write_bias(0, bias)
    return matrix


def linear(subject: Subject, dtype: torch.dtype, batch_invariant: bool = True) -> Figures:
    kernels = subject.kernels(dtype) if batch_invariant else subject.cuda_kernels(dtype, False)
    reference, arithmetic, errors = ReferenceKernels(), subject.arithmetic(dtype), []
    outputs, inputs = (64, 256) if subject.interpreted else (1024, 4096)
    for rows, columns, gated, biased in (
        (outputs, inputs, False, False),
        (2 * outputs, inputs, True, False),
        (outputs // 2 if subject.interpreted else 9 * outputs, inputs, False, True),
        (2 * 77, 150, True, True),
    ):
        weight = (randn(rows, columns) / columns**0.5).to(dtype)
        bias = randn(rows, seed=1) if biased else None
        x = randn(300, columns, seed=2).to(arithmetic)
        matrix = filled_matrix(kernels, weight, bias, gated)
        y = kernels.linear(subject.put(x), matrix)
        expected = reference.linear(x.float(), filled_matrix(reference, weight, bias, gated))
        # Our kernel rounds a result once. Around cuBLAS, the product and its bias are rounded too.
        rounding = torch.finfo(y.dtype).eps * (1 if batch_invariant else 8)
        errors.append(error_within(y, expected, 2e-4 + rounding))
        for count in _BATCHES if batch_invariant else ():
            part = kernels.linear(subject.put(x[7 : 7 + count]), matrix)
            require(part.equal(y[7 : 7 + count]), f"{count} rows have the bits they have among 300")
    return {"error": max(errors)}


def embedding_and_norm(subject: Subject, dtype: torch.dtype) -> Figures:
    kernels, errors = subject.kernels(dtype), []
    for size in (203, 4096):
        table, weight = randn(11, size).to(dtype), randn(size, seed=1)
        tokens = torch.tensor([10, 0, 3, 3, 7], dtype=torch.int32)
        residual = kernels.embed(subject.put(tokens), filled_matrix(kernels, table, None, False))
        expected = table[tokens].float()
        require(residual.cpu().equal(expected), "embeddings are looked up exactly")
        for x in (None, randn(5, size, seed=2)):
            on_device = None if x is None else subject.put(x)
            y = kernels.add_rms_norm(on_device, residual, subject.put(weight), 1e-5)
            normed = ReferenceKernels().add_rms_norm(x, expected, weight, 1e-5)
            errors.append(error_within(y, normed, 1e-5 + torch.finfo(y.dtype).eps))
            require(residual.cpu().equal(expected), "the residual is summed in fp32")
        alone = kernels.add_rms_norm(None, subject.put(residual[3:4]), subject.put(weight), 1e-5)
        require(alone.equal(y[3:4]), "a row alone has the bits it has in a batch")
    return {"error": max(errors)}
