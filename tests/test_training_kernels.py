"""The native kernels of a trainer's pass, against their definitions and the engine's bits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.cpu.training import CpuTrainingKernels
from rollout_engine.kernels.formats import Epilogue, MatrixSpec, named_dtype
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.training import TrainingKernels, TreeMask
from rollout_engine.training.prefix_tree import PrefixTree

pytestmark = pytest.mark.usefixtures("instruction_set")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_forest(seed, sequences=9, longest=130):
    """Each sequence goes on from the start, the middle or the end of an earlier one."""
    rng, made = np.random.default_rng(seed), [np.zeros(0, np.int32)]
    for _ in range(sequences):
        parent = made[rng.integers(len(made))]
        start = parent[: rng.integers(len(parent) + 1)]
        made.append(np.append(start, rng.integers(99, size=rng.integers(1, 60)))[:longest])
    keys = np.concatenate(made).astype(np.int32)[:, None]
    return PrefixTree.of(keys, [len(sequence) for sequence in made[1:]]).mask


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("window", [None, 1, 37])
@pytest.mark.parametrize(
    ("shape", "kv_dtype"),
    [
        (CacheShape(1, 6, 2, 10), "float32"),
        (CacheShape(1, 2, 2, 64), "bfloat16"),
        (CacheShape(1, 7, 1, 18), "float16"),
        (CacheShape(1, 4, 2, 40), "fp8"),
        (CacheShape(1, 4, 2, 21, unrotated=15, scale=0.3), "bfloat16"),
        (CacheShape(1, 5, 1, 43, unrotated=37, scale=0.11, latent=True), "float32"),
        (CacheShape(1, 4, 2, 32, unrotated=14, latent=True), "fp8"),
    ],
)
def test_attention_backward(shape, kv_dtype, window, threads):
    forward = CpuKernels(threads, named_dtype(kv_dtype))
    mask, angles = random_forest(shape.head_dim), noise(130, shape.rotary_dim // 2)
    rotary, rows = 1.1 * torch.cat([angles.cos(), angles.sin()], dim=1), len(mask.positions)
    qkv, dy = noise(rows, shape.qkv_features), noise(rows, shape.heads * shape.value_dim, seed=1)
    ours, defined = (
        kind(forward).plan_attention_backward(shape, rotary, mask)
        for kind in (CpuTrainingKernels, TrainingKernels)
    )
    gradient = ours(qkv, dy, window)
    torch.testing.assert_close(gradient, defined(qkv, dy, window), atol=5e-5, rtol=1e-4)
    assert ours(qkv, dy, window).equal(gradient)


@pytest.mark.parametrize("positions", [[1], [0, 2], [0, -1], [0, 1, 2, 3]])
def test_rows_that_are_no_tree_are_refused(positions):
    mask = TreeMask(np.array(positions, np.int32), np.zeros(0, np.int32))
    with pytest.raises(ValueError, match=r"depth-first|outside the context"):
        CpuTrainingKernels(CpuKernels(1)).plan_attention_backward(
            CacheShape(1, 2, 1, 4), noise(3, 4), mask
        )


@pytest.mark.parametrize(("rows", "size"), [(1, 3), (11, 77), (5, 256)])
def test_row_wise_gradients(rows, size):
    kernels = CpuTrainingKernels(CpuKernels(2))
    halves, weight = 8 * noise(rows, 2 * size).requires_grad_(), noise(size).requires_grad_()
    (x, up), dy = halves.chunk(2, dim=1), noise(rows, size, seed=1)
    gated = torch.autograd.grad(torch.nn.functional.silu(x) * up, halves, dy)[0]
    normed = torch.autograd.grad(
        torch.nn.functional.rms_norm(x, [size], weight, 0.1), (x, weight), dy
    )
    for each in (kernels, TrainingKernels(kernels.forward)):
        torch.testing.assert_close(each.swiglu_backward(halves, dy), gated)
        torch.testing.assert_close(each.rms_norm_backward(x, weight, 0.1, dy), normed)


@pytest.mark.parametrize(("rows", "size"), [(1, 3), (11, 77)])
def test_geglu_s_gradient(rows, size):
    halves, dy = 3 * noise(rows, 2 * size), noise(rows, size, seed=1)
    exact = halves.double().requires_grad_()
    gate, up = exact.chunk(2, dim=1)
    (torch.nn.functional.gelu(gate, approximate="tanh") * up).backward(dy.double())
    gradient = CpuTrainingKernels(CpuKernels(2)).swiglu_backward(halves, dy, Epilogue.GEGLU)
    torch.testing.assert_close(gradient, exact.grad.float())


@pytest.mark.parametrize(
    ("threads", "epilogue"), [(1, Epilogue.SWIGLU), (5, Epilogue.SWIGLU), (2, Epilogue.GEGLU)]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "rounded", "float16", "fp8", "int8"])
def test_a_borrowed_matrix_and_its_gate_have_the_engine_s_bits(dtype, threads, epilogue):
    forward = CpuKernels(threads, rounds_inputs=dtype == "rounded")
    kernels, stored = CpuTrainingKernels(forward), named_dtype(dtype.replace("rounded", "bfloat16"))
    for outputs, inputs in ((5, 32), (141, 288)):
        spec = MatrixSpec.of([outputs] * 2, inputs, stored)
        packed = forward.new_matrix(replace(spec, epilogue=epilogue))
        borrowed = kernels.new_matrix(spec)
        for matrix in (packed, borrowed):
            matrix.write_rows(0, noise(outputs, inputs))
            matrix.write_rows(outputs, noise(outputs, inputs, seed=1).bfloat16())
            matrix.write_bias(0, noise(2 * outputs))
        for rows in (1, 3, 260):
            x = noise(rows, inputs, seed=2)
            halves = kernels.linear(x, borrowed)
            assert kernels.swiglu(halves, epilogue).equal(forward.linear(x, packed))


def test_buffers_of_the_wrong_shape_are_refused():
    kernels = CpuTrainingKernels(CpuKernels(1))
    matrix = kernels.new_matrix(MatrixSpec.of([4, 4], 8, torch.float32))
    matrix.write_rows(0, noise(4, 8))
    with pytest.raises(ValueError, match="the matrix's rows"):
        kernels.linear(noise(2, 8), matrix)
    with pytest.raises(ValueError, match="does not fit the matrix"):
        kernels.linear(noise(2, 7), matrix)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.swiglu(noise(2, 7))
    with pytest.raises(ValueError, match="no gate"):
        kernels.swiglu(noise(2, 8), Epilogue.NONE)
    with pytest.raises(ValueError, match="does not fit the norm"):
        kernels.rms_norm_backward(noise(2, 8), noise(8), 0.1, noise(3, 8))
