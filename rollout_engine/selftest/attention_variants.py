"""The checks of attention again, on heads that are not Llama's."""

from dataclasses import replace
from functools import partial

import torch

from rollout_engine.kernels.formats import dtype_name
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import FP8
from rollout_engine.selftest import attention_checks as attention
from rollout_engine.selftest import training_checks as training
from rollout_engine.selftest.page_checks import page_moves
from rollout_engine.selftest.subject import Check, Subject

_BF16 = torch.bfloat16


def latent_shape(heads: int, rotary_dim: int, rank: int) -> CacheShape:
    head_dim = rotary_dim + rank
    scale = 1.2 * head_dim**-0.5
    return CacheShape(1, heads, 1, head_dim, rank, scale, latent=True, quantises_result=False)


def checks(subject: Subject) -> dict[str, Check]:
    """The partial ropes have Qwen3.5's head and GLM's, with Gemma's scale and second table."""
    if subject.on_gpu:
        shapes = {
            "partial-rope": CacheShape(2, 8, 2, 256, 192, scale=0.07, ropes=(0, 1)),
            "half-rope": CacheShape(1, 12, 1, 128, 64),
            "latent": latent_shape(6, 64, 512),
        }
    else:
        shapes = {
            "partial-rope": CacheShape(2, 2, 1, 20, 14, scale=0.3, ropes=(0, 1)),
            "latent": latent_shape(2, 6, 27),
        }
    length = 600 if not subject.interpreted else 270  # past the first split
    mask = training.forest(9 if subject.interpreted else 140)
    found: dict[str, Check] = {}
    for name, shape in shapes.items():
        cut = partial(attention.however_cut, shape=shape, length=length)
        backward = partial(training.attention_backward, shape=shape, mask=mask, window=None)
        for dtype, window in ((_BF16, None), (torch.float32, 23)):
            case = f"{name}/{dtype_name(dtype)}"
            found[f"kernels/attention/{case}"] = partial(cut, dtype=dtype, window=window)
            found[f"kernels/backward/attention/{case}"] = partial(backward, dtype=dtype)
        found[f"kernels/shifts/{name}"] = partial(
            attention.shifted_segments, dtype=_BF16, shape=shape
        )
        found[f"kernels/moves/{name}"] = partial(attention.moved_keys, dtype=_BF16, shape=shape)
        if subject.has_fp8:
            found[f"kernels/fp8/cache/{name}"] = partial(
                cut, dtype=_BF16, length=90, window=81, kv_dtype=FP8
            )
    # On a GPU, the heads of one row then take several programs, and half of them take fewer.
    many = replace(shapes["latent"], heads=70 if subject.on_gpu else 3)
    found["kernels/attention/latent/sharded"] = partial(
        attention.however_sharded, dtype=_BF16, shape=many
    )
    # One is Qwen2.5-VL's rope, in sections, and the other Qwen3.5's, interleaved and partial.
    size = 128 if subject.on_gpu else 12
    sections = tuple(min(4 * i // size + (i >= size // 8), 2) for i in range(size // 2))
    for name, shape in (
        ("mrope", CacheShape(1, 2, 1, size, mrope_axes=sections)),
        ("partial-mrope", CacheShape(1, 2, 1, 2 * size, size, mrope_axes=(0, 1, 2) * size)),
    ):
        shape = replace(shape, mrope_axes=shape.mrope_axes[: size // 2])
        found[f"kernels/attention/{name}"] = partial(attention.mrope, dtype=_BF16, shape=shape)
        found[f"kernels/backward/attention/{name}"] = partial(
            training.attention_backward,
            dtype=_BF16,
            shape=shape,
            mask=mask._replace(rope_positions=attention.on_three_axes(mask.positions)),
            window=None,
        )
    if subject.backend == "cuda":
        found["kernels/pages/latent"] = partial(page_moves, shape=shapes["latent"])
    return found
