"""Attention alone: a prefill beside torch's, its backward pass, and decode on shared prompts."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollout_engine.cache.layout import NO_SHIFT, PAGE_SIZE, SEGMENT, AttentionMetadata, pages_for
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.training import TreeMask
from rollout_engine.models.spec import ModelSpec
from rollout_engine.selftest.attention_checks import ints, sequence_layout
from rollout_engine.selftest.first_run import tuned
from rollout_engine.selftest.kernel_timer import CHOSEN, KernelTimer
from rollout_engine.selftest.models import shape_spec
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Figures, Subject, require

# Torch's attention neither rotates keys nor stores them, so our kernel for that is not timed.
_CACHE_WRITE = "rollout_engine.kernels.cuda.rope"
_TORCH_BACKENDS = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")


def attention(subject: Subject, shape: str) -> Iterator[Figures]:
    spec, sizes, timer = shape_spec(shape), sizes_for(subject), KernelTimer(subject)
    with tuned(subject, spec, target=timer.target) as fault:
        yield {"probe_error": fault}

    n, prompt = sizes.group_size, sizes.group_prompt_tokens
    ratios, times = {}, {}
    for groups in sizes.groups:
        shared, unshared = (
            _ours(timer, spec, decode_layout(groups, n, prompt, sharing))
            for sharing in (True, False)
        )
        case = f"{groups} prompts of {prompt} tokens, n={n}"
        ratios[case] = unshared[CHOSEN] / shared[CHOSEN]
        times[case] = {"shared": shared, "unshared": unshared}
        yield {"shared_over_unshared": ratios, "decode_microseconds": times}

    ratios, times = {}, {}
    for tokens in sizes.prefill_tokens:
        ours = _ours(timer, spec, sequence_layout(range(pages_for(tokens)), 0, tokens))
        theirs = _torchs(timer, spec.cache_shape, tokens)
        ratios[f"{tokens} tokens"] = min(theirs.values()) / ours[CHOSEN]
        times[f"{tokens} tokens"] = {"ours": ours, "torch": theirs}
        yield {"prefill_over_torch": ratios, "prefill_microseconds": times}

    backward = {}
    for tokens in sizes.prefill_tokens:
        backward[f"{tokens} tokens"] = _backward(timer, spec, tokens)
        yield {"backward_microseconds": backward}


def decode_layout(groups: int, n: int, prompt: int, shared: bool) -> AttentionMetadata:
    """Groups of `n` rollouts, each a thirty-second of its prompt's length into its completion."""
    rows, own = groups * n, prompt // 32 + 1
    prompt_pages, own_pages, readers = prompt // PAGE_SIZE, pages_for(own), n if shared else 1
    segments, slots, page = [], [], 0
    for row in range(rows):
        if row % readers == 0:
            segments.append((page, 0, prompt, row, readers, NO_SHIFT))
            page += prompt_pages
        segments.append((page, prompt, own, row, 1, NO_SHIFT))
        slots.append(page * PAGE_SIZE + own - 1)
        page += own_pages
    positions = ints([prompt + own - 1] * rows)
    return AttentionMetadata(positions, ints(slots), ints(range(page)), np.array(segments, SEGMENT))


def _ours(timer: KernelTimer, spec: ModelSpec, layout: AttentionMetadata) -> Figures:
    shape, rows, pages = (
        replace(spec.cache_shape, layers=1, ropes=()),
        len(layout.positions),
        len(layout.pages),
    )
    nbytes = pages * PAGE_SIZE * shape.token_bytes(torch.bfloat16) + 4 * rows * shape.qkv_features
    shape = replace(shape, layers=timer.copies(nbytes))
    rotary = spec.rope.table(int(layout.positions.max()) + 1)
    cache = timer.kernels.new_cache(shape, pages, rotary)
    cache.pool.normal_()
    cache.plan(layout)
    qkv = torch.randn(rows, shape.qkv_features, device=timer.target.device)
    calls = [partial(cache.attention, layer, qkv, None, None) for layer in range(shape.layers)]
    return timer.candidates(calls, without=_CACHE_WRITE)


def _backward(timer: KernelTimer, spec: ModelSpec, tokens: int) -> float:
    """Exact mode's, over the sequence that the prefill takes."""
    from rollout_engine.kernels.cuda.training import CudaTrainingKernels  # needs Triton

    shape, mask = spec.cache_shape, TreeMask(ints(range(tokens)), ints([tokens] * tokens))
    kernels, rotary = CudaTrainingKernels(timer.kernels), spec.rope.table(tokens)
    qkv, dy = (
        torch.randn(tokens, features, device=timer.target.device)
        for features in (shape.qkv_features, shape.heads * shape.value_dim)
    )
    return timer.ours(
        [partial(kernels.plan_attention_backward(shape, rotary, mask), qkv, dy, None)]
    )


def _torchs(timer: KernelTimer, shape: CacheShape, tokens: int) -> dict[str, float]:
    """Each of its fused kernels that takes these shapes on this device."""
    q, k, v = (
        torch.randn(1, tokens, heads, shape.head_dim, device=timer.target.device)
        .bfloat16()
        .transpose(1, 2)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    )

    def attend(backend: str) -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    usable = []
    for backend in _TORCH_BACKENDS:
        with suppress(RuntimeError):
            attend(backend)
            usable.append(backend)
    require(usable, "torch has a fused attention for these shapes")
    # Several calls in a graph hide the gap between two replays.
    copies = timer.copies(4 * q.nbytes)
    return {name.lower(): timer.library([partial(attend, name)] * copies) for name in usable}
