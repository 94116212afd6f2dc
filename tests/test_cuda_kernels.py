"""The self-test's checks, and more, on the Triton kernels in the interpreter."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from rollout_engine.kernels.cuda.language import narrow, widen
from rollout_engine.kernels.cuda.noise import gumbel, noise_bound, token_words
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.sampling import noise
from rollout_engine.selftest.catalogue import checks
from rollout_engine.selftest.subject import Subject, randn

SUBJECT = Subject("cuda", "cpu")
# Those of the tree are in test_cuda_products.py.
CHECKS = {name: check for name, check in checks(SUBJECT).items() if "/tree/" not in name}
EXHAUSTIVE = (
    *("kernels/recurrence/bfloat16", "engine/recurrence", "engine/latent"),
    *(f"kernels/attention/partial-rope/{dtype}" for dtype in ("bfloat16", "float32")),
    *(f"kernels/attention/latent/{case}" for case in ("bfloat16", "float32", "sharded")),
    *(f"kernels/backward/attention/{name}/float32" for name in ("partial-rope", "latent")),
    *(f"kernels/fp8/cache/{name}" for name in ("partial-rope", "latent")),
    *(f"kernels/lora/linear/{dtype}" for dtype in ("float32", "float16", "int8", "fp8")),
    *(f"kernels/lora/experts/{dtype}" for dtype in ("float32", "float16", "bfloat16", "int8")),
    *("kernels/lora/cublas", "engine/lora"),
)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in EXHAUSTIVE)) for n in CHECKS]
)
def test_check(name):
    assert isinstance(CHECKS[name](SUBJECT), dict)  # a check raises if it fails


@triton.jit
def _words(key, position, out):
    counters = tl.arange(0, 256)
    at = out + 4 * counters[:, None] + tl.arange(0, 4)[None, :]
    tl.store(at, token_words(tl.load(key), position, counters).to(tl.int64))


@pytest.mark.parametrize(
    ("key", "position"), [(0, 0), (2**64 - 1, 2**31 - 1), (0x0123456789ABCDEF, 7)]
)
def test_the_philox_words_are_the_documented_ones(key, position):
    out = torch.zeros(1024, dtype=torch.int64)
    _words[(1,)](torch.tensor([key], dtype=torch.uint64), position, out)
    counters = np.array([[noise.TOKEN_STREAM, position, i, 0] for i in range(256)], np.uint64)
    assert out.tolist() == noise.philox(key, counters).ravel().tolist()


@triton.jit
def _noise(words, exact, bounds):
    at = tl.arange(0, 4096)
    block = tl.load(words + at).to(tl.uint32)
    tl.store(exact + at, gumbel(block))
    tl.store(bounds + at, noise_bound(block))


def test_the_noise_and_its_bound_at_both_ends():
    middle = np.geomspace(1000, 2**32 - 1000, 2096).astype(np.int64)
    words = np.concatenate([np.arange(1000), middle, 2**32 - 1 - np.arange(1000)])
    exact, bounds = torch.zeros(4096, dtype=torch.float64), torch.zeros(4096)
    _noise[(1,)](torch.from_numpy(words), exact, bounds)
    np.testing.assert_allclose(exact, noise.gumbel(words.astype(np.uint64)), rtol=0, atol=1e-14)
    assert (bounds > exact).all()


@triton.jit
def _round_trip(x, narrowed, widened):
    at = tl.arange(0, 2**18)
    rounded = narrow(tl.load(x + at), tl.bfloat16)
    tl.store(narrowed + at, rounded)
    tl.store(widened + at, widen(rounded))


def test_the_interpreter_rounds_to_bfloat16_as_a_gpu_does():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = (high[:, None] | torch.tensor([0, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)).view(
        torch.float32
    )
    narrowed, widened = torch.zeros(x.shape, dtype=torch.bfloat16), torch.zeros(x.shape)
    _round_trip[(1,)](x, narrowed, widened)
    for got in (narrowed.float(), widened):
        torch.testing.assert_close(got, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_an_embedding_past_32_bits():
    kernels, row = SUBJECT.kernels(torch.bfloat16), randn(1, 4096).bfloat16()
    table = kernels.new_matrix(MatrixSpec.of([2**19 + 2], 4096, torch.bfloat16))
    table.write_rows(2**19 + 1, row)
    assert kernels.embed(torch.tensor([2**19 + 1], dtype=torch.int32), table).equal(row.float())
