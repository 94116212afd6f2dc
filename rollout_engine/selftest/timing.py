"""Decode and prefill on random weights, beside the memory limit and transformers.

Times are the wall's, so the scheduler's and the sampler's count.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity
from transformers import GenerationConfig

from rollout_engine.engine import RolloutEngine
from rollout_engine.kernels.dtypes import named_dtype
from rollout_engine.models.spec import ModelSpec
from rollout_engine.selftest import probes
from rollout_engine.selftest.models import random_model
from rollout_engine.selftest.subject import Figures, Subject


@dataclass(frozen=True)
class Sizes:
    decode_rows: tuple[int, ...]
    prompt_tokens: int
    prefill_tokens: int
    group_prompts: int  # with n=8
    new_tokens: int
    repeats: int

    @property
    def pool_tokens(self) -> int:
        return max(self.decode_rows) * (self.prompt_tokens + self.new_tokens + 16)


_GPU = Sizes((1, 4, 16, 64), 128, 4096, 8, 128, 3)
_CPU = Sizes((1, 4, 16), 32, 256, 1, 16, 3)
_INTERPRETED = Sizes((1,), 4, 8, 1, 3, 1)  # only shows that this file runs


def speed(subject: Subject, shape: str) -> Figures:
    without_cudnn_attention()
    sizes = _sizes_for(subject)
    if subject.large_gpu:
        sizes = replace(sizes, decode_rows=(*sizes.decode_rows, 256))
    bandwidth = probes.bytes_per_second(subject.device)
    model = random_model(shape, torch.bfloat16, subject.device)
    with subject.engine(model, kv_cache_tokens=sizes.pool_tokens) as engine:
        weight_bytes = _weight_bytes(model)
        timer = _Timer(subject, engine, model if subject.on_gpu else model.float(), sizes)
        decode = {}
        for rows in sizes.decode_rows:
            ours, cached_tokens = timer.our_decode_step(rows)
            read = weight_bytes + cached_tokens * _token_bytes(model, engine)
            decode[rows] = {
                "ms": 1e3 * ours,
                "share_of_memory_limit": read / bandwidth / ours,
                "times_transformers": timer.their_decode_step(rows) / ours,
            }
        return {
            "probe_gb_per_second": bandwidth / 1e9,
            "decode_by_rows": decode,
            "last_decode_ms_with_top_k": 1e3 * timer.our_decode_step(rows, top_k=50)[0],
            "last_decode_ms_with_top_p": 1e3 * timer.our_decode_step(rows, top_p=0.95)[0],
            "prefill": timer.compare(1, sizes.prefill_tokens, n=1, new_tokens=1),
            "group": timer.compare(sizes.group_prompts, sizes.prompt_tokens, 8, sizes.new_tokens),
        }


def fp8_speed(subject: Subject, shape: str) -> Figures:
    """Decode steps beside bf16's."""
    sizes, model = _sizes_for(subject), random_model(shape, torch.bfloat16, subject.device)
    times = {}
    for dtype in ("bfloat16", "fp8"):
        with subject.engine(model, dtype=dtype, kv_cache_tokens=sizes.pool_tokens) as engine:
            timer = _Timer(subject, engine, model, sizes)
            times[dtype] = {rows: timer.our_decode_step(rows)[0] for rows in sizes.decode_rows}
    by_rows = {
        rows: {"ms": 1e3 * time, "times_bfloat16": times["bfloat16"][rows] / time}
        for rows, time in times["fp8"].items()
    }
    return {"decode_by_rows": by_rows}


def profile(subject: Subject, shape: str) -> Figures:
    """The milliseconds of each kernel in a decode step of one row."""
    steps = 16 if subject.on_gpu else 1
    with subject.engine(random_model(shape, torch.bfloat16, subject.device)) as engine:
        engine.submit([1, 2, 3], max_new_tokens=steps + 3)
        for _ in range(2):
            engine.step()
        activity = ProfilerActivity.CUDA if subject.on_gpu else ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profiler:
            for _ in range(steps):
                engine.step()
    clock = "self_device_time_total" if subject.on_gpu else "self_cpu_time_total"
    times = Counter({event.key: getattr(event, clock) for event in profiler.key_averages()})
    return {name[:80]: time / 1e3 / steps for name, time in times.most_common(12)}


def without_cudnn_attention() -> None:
    """It plans anew for every length, which would slow transformers unfairly."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def _sizes_for(subject: Subject) -> Sizes:
    return _GPU if subject.on_gpu else _INTERPRETED if subject.interpreted else _CPU


def _weight_bytes(model: Any) -> int:
    """What a step reads: the head, but not an embedding of its own."""
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return int(sum(parameter.nbytes for parameter in model.parameters()) - unread)


def _token_bytes(model: Any, engine: RolloutEngine) -> int:
    dtype = named_dtype(str(engine.config.kv_dtype))
    return ModelSpec.from_config(model.config).cache_shape.token_bytes(dtype)


class _Timer:
    def __init__(self, subject: Subject, engine: RolloutEngine, model: Any, sizes: Sizes) -> None:
        self._seconds = partial(probes.seconds, device=subject.device)
        self._engine, self._model, self._sizes = engine, model, sizes
        self._rng = np.random.default_rng(0)
        settings = {"do_sample": True, "top_k": 0, "pad_token_id": 0}
        model.generation_config = GenerationConfig.from_dict(settings)

    def our_decode_step(self, rows: int, **sampling: Any) -> tuple[float, int]:
        """Its median time, and the tokens then in the cache. The rows share no prompt."""
        engine, sizes = self._engine, self._sizes
        for prompt in self._prompts(rows, sizes.prompt_tokens):
            engine.submit(prompt, max_new_tokens=sizes.new_tokens, **sampling)
        prefilled = engine.stats().prefill_tokens + rows * sizes.prompt_tokens
        while engine.stats().prefill_tokens < prefilled:
            engine.step()
        steps = min(sizes.new_tokens // 2, 32)
        time = median(self._seconds(engine.step) for _ in range(steps))
        engine.abort_all()
        engine.step()
        return time, rows * (sizes.prompt_tokens + steps // 2)

    def their_decode_step(self, rows: int) -> float:
        stamps: list[float] = []

        def stamp(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            ids[0, 0].item()  # waits for the device
            stamps.append(perf_counter())
            return scores

        prompts = self._prompts(rows, self._sizes.prompt_tokens)
        self._generate(prompts, 1, min(self._sizes.new_tokens // 2 + 1, 12), [stamp])
        return float(np.median(np.diff(stamps)))

    def compare(self, prompts: int, prompt_tokens: int, n: int, new_tokens: int) -> Figures:
        """Tokens a second: the generated ones, or the prompt's if there is only one."""
        times = []
        for repeat in range(1 + self._sizes.repeats):
            ids = self._prompts(prompts, prompt_tokens)
            length = new_tokens if repeat else min(new_tokens, 3)  # the first only warms up
            ours = partial(self._engine.generate_groups, ids, n=n, max_new_tokens=length)
            theirs = partial(self._generate, ids, n, length, [])
            times.append((self._seconds(ours), self._seconds(theirs)))
        tokens = prompts * (prompt_tokens if new_tokens == 1 else n * new_tokens)
        return {
            "tokens_per_second": tokens / median(ours for ours, _ in times[1:]),
            "times_transformers": median(theirs / ours for ours, theirs in times[1:]),
        }

    def _prompts(self, count: int, tokens: int) -> list[list[int]]:
        vocabulary = self._model.config.vocab_size
        prompts: list[list[int]] = self._rng.integers(vocabulary, size=(count, tokens)).tolist()
        return prompts

    def _generate(self, prompts: list[list[int]], n: int, tokens: int, hooks: list[Any]) -> None:
        ids = torch.tensor(prompts, device=self._model.device)
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            num_return_sequences=n,
            max_new_tokens=tokens,
            logits_processor=hooks,
        )
