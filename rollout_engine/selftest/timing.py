"""Whole models on random weights: decode beside the memory limit, prefill, and the idle share.

Times are the wall's, so the scheduler's and the sampler's count.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity

from rollout_engine.engine.sync_engine import RolloutEngine
from rollout_engine.kernels.quantised import FP8
from rollout_engine.models.spec import ModelSpec
from rollout_engine.selftest import probes
from rollout_engine.selftest.entries import Skipped
from rollout_engine.selftest.first_run import tuned
from rollout_engine.selftest.models import random_model, shape_spec
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Figures, Subject, require

# As in a trained model, the likeliest token then has about half of the probability.
_LOGIT_SPREAD = 10
_STEP_BYTES = 6 << 30  # ample for a step's activations and the graphs

Prompts = Sequence[list[int]]


def model_speed(subject: Subject, shape: str) -> Iterator[Figures]:
    sizes, bandwidth = sizes_for(subject), probes.bytes_per_second(subject.device)
    timer = _Timer(subject, shape)
    with timer.engine:
        yield {"probe_error": timer.probe_error, "gb_per_second": bandwidth / 1e9}
        decode, shares = {}, {}
        for rows in sizes.decode_rows:
            seconds = timer.decode_step(timer.prompts[:rows])
            decode[rows] = 1e3 * seconds
            shares[f"{rows} rows"] = timer.bytes_read / bandwidth / seconds
            yield {"decode_ms": decode, "decode_share_of_memory_limit": shares}

        for name, setting in (("top_k", 50), ("top_p", 0.95)):
            seconds = timer.decode_step(timer.prompts[:rows], 1, **{name: setting})
            yield {f"last_decode_ms_with_{name}": 1e3 * seconds}
        yield {"mean_logprob": timer.mean_logprob}

        n = sizes.group_size
        groups = {count * n: timer.decode_step(timer.prompts[:count], n) for count in sizes.groups}
        yield {"group_decode_ms": {rows: 1e3 * seconds for rows, seconds in groups.items()}}
        rates = {tokens: tokens / timer.prefill(tokens) for tokens in sizes.prefill_tokens}
        yield {"prefill_tokens_per_second": rates}

        if subject.backend != "cuda":
            return
        # Last, since launches stay slower once the profiler has been attached.
        cases = [(rows, 1, decode[rows]) for rows in sorted({min(decode), max(decode)})]
        cases += [(rows, n, 1e3 * seconds) for rows, seconds in groups.items()]
        idle, kernels = {}, {}
        for rows, n, step_ms in cases:
            case = f"{rows} rows, n={n}"
            busy_ms, kernels[case] = timer.profile(timer.prompts[: rows // n], n)
            idle[case] = 1 - busy_ms / step_ms if busy_ms else None  # the driver may allow no trace
            yield {"idle_share": idle, "kernel_ms": kernels}


def fp8_speed(subject: Subject, shape: str) -> Iterator[Figures]:
    """To set beside the same model's `decode_ms` in bf16."""
    timer = _Timer(subject, shape, FP8)
    with timer.engine:
        decode = {}
        for rows in sizes_for(subject).decode_rows:
            decode[rows] = 1e3 * timer.decode_step(timer.prompts[:rows])
            yield {"model": shape, "probe_error": timer.probe_error, "decode_ms": decode}


def weights_read(spec: ModelSpec, rows: int) -> float:
    """The elements of the matrices that a step reads, if its rows choose their experts evenly."""
    shape, hidden = spec.cache_shape, spec.hidden_size
    attention = (shape.qkv_features + shape.heads * shape.value_dim) * hidden
    mixtures = spec.route_shape[0]
    total: float = spec.vocab_size * hidden + shape.layers * attention
    total += (spec.layers - mixtures) * 3 * spec.intermediate_size * hidden
    if experts := spec.experts:
        chosen = experts.count * (1 - (1 - experts.per_token / experts.count) ** rows)
        total += mixtures * hidden * (experts.count + chosen * 3 * experts.intermediate_size)
    return total


def covered(intervals: Sequence[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, -np.inf
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


class _Timer:
    def __init__(self, subject: Subject, shape: str, dtype: torch.dtype = torch.bfloat16) -> None:
        self._subject, self._spec = subject, shape_spec(shape)
        sizes = sizes_for(subject)
        self._steps, self._rng = sizes.repeats, np.random.default_rng(0)
        lengths = np.resize(sizes.contexts, max(*sizes.decode_rows, *sizes.groups))
        self.prompts = [self._random_ids(length) for length in lengths]
        # The first rollouts decode while the last prompts are being read.
        self._new_tokens = self._steps + 2 * len(lengths) + 4
        pool = int(lengths.sum()) + max(sizes.groups) * sizes.group_size * (self._new_tokens + 48)
        pool += max(sizes.prefill_tokens) + len(lengths) * 64

        # There are two copies of the weights until the engine has been made.
        weights = weights_read(self._spec, 10**6) + self._spec.vocab_size * self._spec.hidden_size
        cache = pool * self._spec.cache_shape.token_bytes(torch.bfloat16)
        if (needed := 4 * weights + cache + _STEP_BYTES) > subject.gpu_bytes > 0:
            raise Skipped(f"it needs a GPU with {needed / 2**30:.0f} GiB")
        with tuned(subject, self._spec, dtype) as self.probe_error:
            model = random_model(shape, torch.bfloat16, subject.device, logit_spread=_LOGIT_SPREAD)
            self.engine = subject.engine(model, dtype=dtype, kv_cache_tokens=pool, chunk_tokens=1)
        self.bytes_read = self.mean_logprob = 0.0  # in the latest decode

    def decode_step(self, prompts: Prompts, n: int = 1, **sampling: Any) -> float:
        with self._decoding(prompts, n, sampling):
            return median(self._seconds(self.engine.step) for _ in range(self._steps))

    def prefill(self, tokens: int) -> float:
        generate = partial(self.engine.generate_group, max_new_tokens=1)
        prompts = [self._random_ids(tokens) for _ in range(min(self._steps, 3))]
        return min(self._seconds(partial(generate, prompt)) for prompt in prompts)

    def profile(self, prompts: Prompts, n: int) -> tuple[float, dict[str, float]]:
        """The milliseconds of a decode step in which the device works, and those of each kernel."""
        kind = "CUDA" if self._subject.on_gpu else "CPU"
        profiler = torch.profiler.profile(activities=[getattr(ProfilerActivity, kind)])
        steps = min(self._steps, 4)
        with self._decoding(prompts, n, {}), profiler:
            for _ in range(steps):
                self.engine.step()
        events = [e for e in profiler.events() or () if e.device_type.name == kind]
        microseconds: Counter[str] = Counter()
        for event in events:
            microseconds[event.name[:80]] += event.time_range.elapsed_us()
        busy = covered([(event.time_range.start, event.time_range.end) for event in events])
        kernels = {name: time / 1e3 / steps for name, time in microseconds.most_common(16)}
        return busy / 1e3 / steps, kernels

    @contextmanager
    def _decoding(self, prompts: Prompts, n: int, sampling: dict[str, Any]) -> Iterator[None]:
        """Inside it, each step decodes one token of every rollout."""
        engine, rows = self.engine, n * len(prompts)
        for prompt in prompts:
            engine.submit(prompt, n=n, max_new_tokens=self._new_tokens, **sampling)
        while _tokens_of_a_step(engine) != (0, rows):
            require(engine.busy, f"{rows} rollouts decode at once")
        cache = engine.stats().kv_tokens_in_use * self._spec.cache_shape.token_bytes(torch.bfloat16)
        self.bytes_read = 2 * weights_read(self._spec, rows) + cache
        yield
        require(engine.stats().running_sequences == rows, "no rollout ended while it was timed")
        engine.abort_all()
        self.mean_logprob = fmean(p for g in engine.step() for r in g for p in r.raw_logprobs)

    def _seconds(self, action: Any) -> float:
        return probes.seconds(action, self._subject.device)

    def _random_ids(self, count: int) -> list[int]:
        ids: list[int] = self._rng.integers(self._spec.vocab_size, size=count).tolist()
        return ids


def _tokens_of_a_step(engine: RolloutEngine) -> tuple[int, int]:
    """Takes a step, and returns how many tokens it prefilled and how many it generated."""
    before = engine.stats()
    engine.step()
    after = engine.stats()
    return (
        after.prefill_tokens - before.prefill_tokens,
        after.generated_tokens - before.generated_tokens,
    )
