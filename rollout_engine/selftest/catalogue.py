"""The checks of each kernel and of the engine, by name. A new kernel adds its own here."""

from functools import partial
from typing import Any

import torch

from rollout_engine.kernels.delta_rule import RecurrentShape
from rollout_engine.kernels.formats import dtype_name
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import FP8, INT8
from rollout_engine.selftest import attention_checks as attention
from rollout_engine.selftest import attention_variants
from rollout_engine.selftest import dense_checks as dense
from rollout_engine.selftest import engine_checks as engine
from rollout_engine.selftest import fp8_checks as fp8
from rollout_engine.selftest import int8_checks as int8
from rollout_engine.selftest import lora_checks as lora
from rollout_engine.selftest import recurrence_checks as recurrence
from rollout_engine.selftest import row_checks as rows
from rollout_engine.selftest import sampler_checks as sampling
from rollout_engine.selftest import training_checks as training
from rollout_engine.selftest import tree_checks as tree
from rollout_engine.selftest.exact_checks import exact_mode
from rollout_engine.selftest.expert_checks import experts
from rollout_engine.selftest.family_checks import family_under_every_schedule
from rollout_engine.selftest.page_checks import page_moves
from rollout_engine.selftest.subject import Check, Subject

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# For each type: query heads, key heads and head size, and a window.
_ATTENTION = {
    torch.bfloat16: (CacheShape(1, 8, 2, 128), None),
    torch.float16: (CacheShape(1, 7, 1, 64), 270),
    torch.float32: (CacheShape(1, 6, 2, 10), 23),
}


def checks(subject: Subject) -> dict[str, Check]:
    found: dict[str, Check] = {}
    for dtype in _DTYPES:
        name, (shape, window) = dtype_name(dtype), _ATTENTION[dtype]
        length = 1100 if not subject.interpreted else 550 if window is None else window + 70
        found[f"kernels/linear/{name}"] = partial(dense.linear, dtype=dtype)
        found[f"kernels/experts/{name}"] = partial(experts, dtype=dtype)
        found[f"kernels/products/{name}"] = partial(rows.products, dtype=dtype)
        found[f"kernels/norm/{name}"] = partial(dense.embedding_and_norm, dtype=dtype)
        found[f"kernels/attention/{name}"] = partial(
            attention.however_cut, dtype=dtype, shape=shape, length=length, window=window
        )
        found[f"kernels/shifts/{name}"] = partial(
            attention.shifted_segments, dtype=dtype, shape=shape
        )
    found["kernels/elementwise"] = partial(rows.elementwise, dtype=torch.bfloat16)
    found["kernels/routing"] = rows.sigmoid_routing
    found |= _recurrence_checks(subject)
    found["kernels/attention/shapes"] = attention.other_shapes
    in_bfloat16: dict[str, Any] = {"dtype": torch.bfloat16, "shape": _ATTENTION[torch.bfloat16][0]}
    found["kernels/attention/sharded"] = partial(attention.however_sharded, **in_bfloat16)
    # With a window the heads have no norm, so a key is rounded from the very bits of `reference`.
    length = 1100 if not subject.interpreted else 90
    in_cache = partial(
        attention.however_cut, dtype=torch.bfloat16, length=length, window=length - 9
    )
    if subject.backend == "cpu":
        for dtype in _DTYPES[:2]:
            check = partial(in_cache, shape=_ATTENTION[dtype][0], kv_dtype=dtype)
            found[f"kernels/cache/{dtype_name(dtype)}"] = check
    if subject.has_fp8:
        shape = CacheShape(1, 4, 2, 18 if subject.interpreted else 128)
        found["kernels/fp8/cache"] = partial(in_cache, shape=shape, kv_dtype=FP8)
        found |= {"kernels/fp8/quantiser": fp8.quantiser, "kernels/fp8/linear": fp8.linear}
        found["kernels/fp8/experts"] = partial(experts, dtype=FP8)
        found["kernels/fp8/training"] = fp8.training_products
        if subject.backend == "cuda":
            found["kernels/fp8/fused"] = fp8.fused_quantisers
            found["kernels/fp8/attention"] = attention.however_quantised
    found |= {"kernels/int8/linear": int8.linear, "kernels/int8/extremes": int8.extremes}
    found["kernels/int8/experts"] = partial(experts, dtype=INT8)
    for dtype in (*_DTYPES, FP8) if subject.has_fp8 else _DTYPES:
        found[f"kernels/moves/{dtype_name(dtype)}"] = partial(attention.moved_keys, dtype=dtype)
    found["kernels/sampler/distinct"] = partial(sampling.sampler, tied=False)
    found["kernels/sampler/tied"] = partial(sampling.sampler, tied=True)
    found["kernels/sampler/invalid"] = sampling.invalid_logits
    if subject.backend == "cuda":
        found["kernels/attention/sums"] = partial(attention.summed_as_loaded, **in_bfloat16)
        for dtype in (torch.bfloat16, INT8, *[FP8] * subject.has_fp8):
            found[f"kernels/tree/{dtype_name(dtype)}"] = partial(tree.products, dtype=dtype)
        found["kernels/tree/experts"] = tree.experts
        found["kernels/pages"] = page_moves
        found["kernels/offsets"] = attention.past_32_bits
        found["kernels/recurrence/offsets"] = recurrence.past_32_bits
        found["kernels/cublas"] = partial(dense.linear, dtype=torch.bfloat16, batch_invariant=False)
        found["kernels/lora/cublas"] = lora.beside_cublas
    for dtype in (*_DTYPES, INT8, *[FP8] * subject.has_fp8):
        found[f"kernels/lora/linear/{dtype_name(dtype)}"] = partial(lora.linear, dtype=dtype)
        found[f"kernels/lora/experts/{dtype_name(dtype)}"] = partial(lora.experts, dtype=dtype)
    found |= attention_variants.checks(subject)
    found |= _training_checks(subject)

    for dtype in _DTYPES:
        check = partial(engine.against_transformers, dtype=dtype)
        found[f"engine/transformers/{dtype_name(dtype)}"] = check
    found |= {"engine/one-rule": engine.one_rule, "engine/update": engine.update}
    found |= {"engine/sleep": engine.sleep, "engine/speculation": engine.speculation}
    found["engine/recurrence"] = partial(family_under_every_schedule, family="hybrid")
    found["engine/latent"] = partial(family_under_every_schedule, family="latent")
    found["engine/lora"] = engine.adapters
    found["engine/pruning"] = engine.pruning_and_reuse
    found["engine/hogwild"] = engine.hogwild
    found["engine/exact/bfloat16"] = partial(exact_mode, dtype="bfloat16")
    found["engine/exact/int8"] = partial(exact_mode, dtype="int8")
    if subject.has_fp8:
        found["engine/exact/fp8"] = partial(exact_mode, dtype="fp8", kv_dtype="fp8")
    if subject.backend == "cuda":
        found["engine/graphs"] = engine.graphs_against_eager
        found["engine/overlap"] = engine.overlap_against_serial
        found["engine/libraries"] = engine.libraries  # last: FlashInfer may compile for minutes
    return found


def _recurrence_checks(subject: Subject) -> dict[str, Check]:
    real, odd = RecurrentShape(2, 16, 32, 128, 128, 4), RecurrentShape(2, 2, 6, 11, 19, 4)
    shapes = {torch.bfloat16: real, torch.float16: odd, torch.float32: real}
    if subject.interpreted:  # in fp32, a head of 19 takes two programs
        shapes = {torch.bfloat16: RecurrentShape(1, 2, 4, 16, 8, 3)}
        shapes[torch.float32] = RecurrentShape(2, 1, 2, 11, 19, 4)
    return {
        f"kernels/recurrence/{dtype_name(dtype)}": partial(
            recurrence.gated_delta_rule, dtype=dtype, shape=shape
        )
        for dtype, shape in shapes.items()
    }


def _training_checks(subject: Subject) -> dict[str, Check]:
    found: dict[str, Check] = {}
    for dtype in (torch.bfloat16, torch.float32):
        found[f"kernels/backward/small/{dtype_name(dtype)}"] = partial(
            training.small_gradients, dtype=dtype
        )
    for dtype in (*_DTYPES, INT8, *[FP8] * subject.has_fp8):
        found[f"kernels/modules/{dtype_name(dtype)}"] = partial(training.products, dtype=dtype)
    # For each type of cache: the model's type, the heads, a typical branch's length, and a window.
    # In an fp32 model, no other rounding hides that of the cache.
    caches = {
        torch.bfloat16: (torch.bfloat16, CacheShape(1, 4, 2, 128), 70, None),
        torch.float16: (torch.float16, CacheShape(1, 3, 1, 64), 70, 90),
        torch.float32: (torch.float32, CacheShape(1, 6, 2, 10), 30, 23),
        FP8: (torch.float32, CacheShape(1, 2, 2, 18), 30, None),
    }
    for kv_dtype, (dtype, shape, length, window) in caches.items():
        if kv_dtype != FP8 or subject.has_fp8:
            mask = training.forest(length // 2 if subject.interpreted else 2 * length)
            found[f"kernels/backward/attention/{dtype_name(kv_dtype)}"] = partial(
                training.attention_backward,
                dtype=dtype,
                shape=shape,
                mask=mask,
                window=window,
                kv_dtype=kv_dtype,
            )
    return found
