"""What we hand FlashInfer, run by a stand-in that follows its documented semantics.

With ROLLOUT_ENGINE_FLASHINFER_SOURCE set to its package's folder, as `make test-full` does, every
call is also bound to the signature in that source.
"""

import ast
import inspect
import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from layouts import scheduled_steps
from tiny import make_model, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.selftest.attention_checks import (
    OneLayer,
    random_qkv,
    shifted_segments,
    tolerance,
)
from rollout_engine.selftest.attention_variants import latent_shape
from rollout_engine.selftest.subject import Subject, error_within
from rollout_engine.worker import cuda_runner

SHAPE = CacheShape(2, 4, 2, 64, unrotated=32, scale=0.1, ropes=(0, 1))
SUBJECT = Subject("cuda", "cpu")
PAGED = "prefill.BatchPrefillWithPagedKVCacheWrapper"
CASCADE = "cascade.MultiLevelCascadeAttentionWrapper"
KEYWORDS = ("causal", "sm_scale", "window_left", "q_data_type")


@cache
def real_signature(wrapper, method):
    module, name = wrapper.split(".")
    tree = ast.parse(
        Path(os.environ["ROLLOUT_ENGINE_FLASHINFER_SOURCE"], f"{module}.py").read_text()
    )
    [body] = (node.body for node in tree.body if getattr(node, "name", "") == name)
    arguments = [node for node in body if getattr(node, "name", "") == method][-1].args
    kind, names = inspect.Parameter.POSITIONAL_OR_KEYWORD, [a.arg for a in arguments.args[1:]]
    defaults = [inspect.Parameter.empty] * (
        len(names) - len(arguments.defaults)
    ) + arguments.defaults
    return inspect.Signature(
        [inspect.Parameter(n, kind, default=d) for n, d in zip(names, defaults, strict=True)]
    )


def as_in_the_source(wrapper, method, arguments):
    """Our call went to parameters of these names, in this order."""
    if "ROLLOUT_ENGINE_FLASHINFER_SOURCE" in os.environ:
        given = {name: value for name, value in arguments.items() if name != "self"}
        keywords = {n: given.pop(n) for n in KEYWORDS if n in given}
        bound = real_signature(wrapper, method).bind(*given.values(), **keywords)
        assert list(bound.arguments)[: len(given)] == list(given)


class Paged:
    def __init__(self, float_workspace_buffer, kv_layout):
        as_in_the_source(PAGED, "__init__", locals())
        assert kv_layout == "HND" and not float_workspace_buffer.any()

    def plan(
        self,
        qo_indptr,
        paged_kv_indptr,
        paged_kv_indices,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim_qk,
        page_size,
        *,
        causal,
        sm_scale,
        window_left,
        q_data_type,
    ):
        as_in_the_source(PAGED, "plan", locals())
        self.arrays = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        assert all(array.dtype == torch.int32 for array in self.arrays)
        assert len(qo_indptr) == len(paged_kv_indptr) == len(paged_kv_last_page_len) + 1
        assert paged_kv_last_page_len.min() >= 1 and paged_kv_last_page_len.max() <= page_size
        self.page_shape, self.heads = (2, num_kv_heads, page_size, head_dim_qk), num_qo_heads
        self.causal, self.window_left, self.dtype = causal, window_left, q_data_type
        self.scale = sm_scale

    def run(self, q, paged_kv_cache):
        as_in_the_source(PAGED, "run", locals())
        return self.attend(q, paged_kv_cache)[0].to(q.dtype)

    def attend(self, q, cache):
        rows, page_starts, pages, last = (array.tolist() for array in self.arrays)
        assert q.dtype == cache.dtype == self.dtype and cache.shape[1:] == self.page_shape
        assert rows[0] == 0 and rows[-1] == len(q) and page_starts[-1] == len(pages)
        outputs, totals = [], []
        for i, last_length in enumerate(last):
            own = cache[pages[page_starts[i] : page_starts[i + 1]]].float()
            length = (len(own) - 1) * self.page_shape[2] + last_length
            kv = own.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length]
            k, v = kv.repeat_interleave(self.heads // kv.shape[1], 1)
            scores = torch.einsum("rhd,hkd->rhk", q[rows[i] : rows[i + 1]].float(), k) * self.scale
            distance = torch.arange(length - len(scores), length)[:, None, None] - torch.arange(
                length
            )
            hidden = (self.causal & (distance < 0)) | (
                (self.window_left >= 0) & (distance > self.window_left)
            )
            scores = scores.masked_fill(hidden, -torch.inf)
            outputs.append(torch.einsum("rhk,hkd->rhd", scores.softmax(-1), v))
            totals.append(scores.logsumexp(-1, keepdim=True))
        return torch.cat(outputs), torch.cat(totals)


class Cascade:
    def __init__(self, num_levels, float_workspace_buffer, kv_layout):
        as_in_the_source(CASCADE, "__init__", locals())
        self.levels = [Paged(float_workspace_buffer, kv_layout) for _ in range(num_levels)]

    def plan(
        self,
        qo_indptr_arr,
        paged_kv_indptr_arr,
        paged_kv_indices_arr,
        paged_kv_last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim,
        page_size,
        *,
        causal,
        sm_scale,
        window_left,
        q_data_type,
    ):
        as_in_the_source(CASCADE, "plan", locals())
        arrays = qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len
        sizes = num_qo_heads, num_kv_heads, head_dim, page_size
        for level, *own in zip(self.levels, *arrays, strict=True):
            last = level is self.levels[-1]
            level.plan(
                *own,
                *sizes,
                causal=causal and last,
                sm_scale=sm_scale,
                window_left=window_left,
                q_data_type=q_data_type,
            )

    def run(self, q, paged_kv_cache):
        as_in_the_source(CASCADE, "run", locals())
        outputs, totals = zip(
            *(level.attend(q, paged_kv_cache) for level in self.levels), strict=True
        )
        return (torch.stack(outputs) * torch.stack(totals).softmax(0)).sum(0).to(q.dtype)


@pytest.fixture
def wrappers_made(monkeypatch):
    made = []
    stand_in = SimpleNamespace(
        __spec__=ModuleSpec("flashinfer", None),
        BatchPrefillWithPagedKVCacheWrapper=lambda *a: made.append("paged") or Paged(*a),
        MultiLevelCascadeAttentionWrapper=lambda *a: made.append("cascade") or Cascade(*a),
    )
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    return made


@pytest.mark.parametrize(
    ("prompts", "window", "wrappers"),
    [
        ([(35, 3), (48, 2)], None, ["paged", "cascade"]),
        ([(35, 3), (5, 2)], None, ["paged"]),
        ([(35, 3)], 20, ["paged"]),
    ],
)
def test_the_arrays_give_the_reference_attention(wrappers_made, prompts, window, wrappers):
    kernels = (SUBJECT.cuda_kernels(torch.float16, batch_invariant=False), ReferenceKernels())
    layers = [OneLayer(each, SHAPE, window) for each in kernels]
    for step, (batch, layout) in enumerate(scheduled_steps(prompts, step_tokens=30)):
        qkv = random_qkv(len(batch.tokens), SHAPE, seed=step)
        for layer in layers if batch.moves else ():
            layer.cache.copy_pages(batch.moves.copies)
        error_within(
            *(layer.attend(qkv, layout) for layer in layers), tolerance(SUBJECT, torch.float16)
        )
    assert wrappers_made == wrappers


def test_latents_stay_with_our_kernel(wrappers_made):
    kernels = SUBJECT.cuda_kernels(torch.float16, batch_invariant=False)
    assert OneLayer(kernels, SHAPE).cache.has_library
    assert not OneLayer(kernels, latent_shape(4, 16, 48)).cache.has_library


def test_shifted_segments_stay_with_our_kernel(wrappers_made, monkeypatch):
    monkeypatch.setattr(Subject, "kernels", lambda self, dtype: self.cuda_kernels(dtype, False))
    assert shifted_segments(SUBJECT, torch.float16, SHAPE)["error"] < 0.002


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_an_engine_uses_it_only_when_asked(wrappers_made, monkeypatch, batch_invariant):
    monkeypatch.setattr(cuda_runner, "_LIBRARY_ROWS", 1)
    model = make_model(dtype=torch.float16, head_dim=64, num_hidden_layers=1)
    engine = SUBJECT.engine(model, batch_invariant=batch_invariant)
    group = engine.generate_group(random_ids(18), n=2, max_new_tokens=3, seed=0)
    assert wrappers_made == ([] if batch_invariant else ["paged", "cascade"])
    expected = RolloutEngine.from_model(model).score(group.prompt_ids, group[1].token_ids)
    assert group[1].raw_logprobs == pytest.approx(expected, abs=0.008)
