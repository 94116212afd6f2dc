"""The one rule at real shapes. One layer of a model launches every kernel that the whole does."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rollout_engine.engine.sync_engine import RolloutEngine
from rollout_engine.errors import ArgumentError
from rollout_engine.outputs import Group
from rollout_engine.selftest.engine_checks import error_against_transformers
from rollout_engine.selftest.entries import Skipped
from rollout_engine.selftest.first_run import probing, tuned
from rollout_engine.selftest.models import random_model, shape_spec
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Figures, Subject, require

_MOST_DECODE_ROWS = 512


class _Workload:
    def __init__(self, subject: Subject, shape: str) -> None:
        self._subject, self.sizes = subject, sizes_for(subject)
        self.model = random_model(shape, torch.bfloat16, subject.device, layers=1, logit_spread=3)
        self._rng = np.random.default_rng(0)
        self.new_tokens = min(6, self.sizes.repeats + 1)
        self.text = self.random_ids(max(self.sizes.rows) + 1)
        # Its rollouts soon cross the edge of a page and, on a GPU, of one of attention's splits.
        self.prompt = self.random_ids(self.sizes.group_prompt_tokens - 2)

    def random_ids(self, count: int) -> list[int]:
        ids: list[int] = self._rng.integers(self.model.config.vocab_size, size=count).tolist()
        return ids

    def engine(self, **options: Any) -> RolloutEngine:
        rows = max(*self.sizes.rows, len(self.prompt))
        limits = {"max_step_tokens": rows, "max_running": _MOST_DECODE_ROWS, "chunk_tokens": 1}
        return self._subject.engine(self.model, kv_cache_tokens=1 << 17, **limits, **options)

    def prefill(self, engine: RolloutEngine, rows: int) -> list[float]:
        """A log-probability from each row of one step."""
        engine.clear_cache()
        steps = engine.stats().forward_steps
        scores = engine.score(self.text[:1], self.text[1 : rows + 1])
        require(engine.stats().forward_steps == steps + 1, f"{rows} rows take one step")
        return scores

    def decode(self, engine: RolloutEngine, prompts: list[list[int]], n: int) -> list[Group]:
        engine.clear_cache()
        return engine.generate_groups(prompts, n=n, max_new_tokens=self.new_tokens, seed=0)

    def extremes(self, engine: RolloutEngine) -> tuple[list[float], list[float], Group]:
        """The smallest prefill, the largest, and a group."""
        [group] = self.decode(engine, [self.prompt], self.sizes.group_size)
        return self.prefill(engine, 1), self.prefill(engine, max(self.sizes.rows)), group


def one_rule(subject: Subject, shape: str) -> Figures:
    """It tries every claim before it fails, since which of them hold points to the cause."""
    work = _Workload(subject, shape)
    with tuned(subject, shape_spec(shape, layers=1)) as fault, work.engine() as engine:
        expected = _, whole, group = work.extremes(engine)
        claims = dict(_in_other_batches(work, engine, whole, group))
        repeats = [work.extremes(engine) for _ in range(min(work.sizes.repeats, 3))]
        claims["a repeat"] = all(repeat == expected for repeat in repeats)
        n = 2 * work.sizes.repeats + 2  # enough tokens for a steady mean error
        short = engine.generate_groups(
            [work.prompt[:300]], n=n, max_new_tokens=work.new_tokens, seed=0
        )
    if subject.backend == "cuda":
        with probing(False), work.engine(cuda_graphs=False) as engine:
            claims["the canonical kernels without graphs"] = work.extremes(engine) == expected
    broken = [claim for claim, holds in claims.items() if not holds]
    require(not broken, f"no bit changes in {', '.join(broken)}. The probe: {fault or 'passed'}")
    # Equal bits could all be wrong.
    figures = error_against_transformers(subject, work.model, short)
    require(not fault, f"the first-run probe passes, as all else did: {fault}")
    return figures | {"comparisons": len(claims), "hash": _hash(whole, group)}


def _in_other_batches(
    work: _Workload, engine: RolloutEngine, whole: list[float], group: Group
) -> Iterator[tuple[str, bool]]:
    sizes, first = work.sizes, group[0]
    for rows in sorted({rows + more for rows in sizes.rows[:-1] for more in (0, 1)}):
        yield f"a prefill of {rows} rows", work.prefill(engine, rows) == whole[:rows]
    for n in (rows for rows in sizes.rows if rows <= _MOST_DECODE_ROWS):
        [other] = work.decode(engine, [work.prompt], n)
        yield f"{n} rows on a shared prompt", other[: len(group)] == group[:n]
    for rows in sizes.decode_rows:
        lengths = np.resize(sizes.contexts, rows - 1)
        prompts = [*map(work.random_ids, lengths), work.prompt]
        yield f"{rows} rows on their own prompts", work.decode(engine, prompts, 1)[-1][0] == first
    engine.clear_cache()
    scores = engine.score(work.prompt, first.token_ids)
    yield "a prefill of what was decoded", scores == first.tempered_logprobs


def tensor_parallel(subject: Subject, shape: str) -> Figures:
    devices = (
        torch.cuda.device_count() - torch.device(subject.device).index if subject.on_gpu else 2
    )
    if devices < 2:
        raise Skipped("it needs a second GPU")
    work = _Workload(subject, shape)
    with work.engine() as engine:
        expected = work.extremes(engine)
    equal, refused = [], {}
    for ranks in range(2, devices + 1):
        try:
            engine = work.engine(tensor_parallel_size=ranks)
        except ArgumentError as error:
            refused[ranks] = str(error)
            continue
        with engine:
            require(work.extremes(engine) == expected, f"{ranks} ranks give the bits of one")
        equal.append(ranks)
    require(equal, f"some size is allowed: {refused}")
    return {"sizes": equal, "refused": refused, "hash": _hash(*expected[1:])}


def _hash(scores: list[float], group: Group) -> str:
    """For comparing reports: the same kind of GPU and version of Triton should give the same."""
    logprobs = np.concatenate([scores, *(rollout.logprobs for rollout in group)])
    return hashlib.sha256(logprobs.tobytes()).hexdigest()[:16]
