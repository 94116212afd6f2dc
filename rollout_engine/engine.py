"""RolloutEngine: the public surface."""

import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rollout_engine.config import EngineConfig
from rollout_engine.errors import EngineStateError
from rollout_engine.host import usable_cores
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.layout import PAGE_SIZE
from rollout_engine.kernels.protocol import Kernels
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.models.checkpoint import Checkpoint
from rollout_engine.models.pretrained import open_pretrained
from rollout_engine.models.spec import ModelSpec
from rollout_engine.outputs import Group, Progress, Stats
from rollout_engine.requests.call import Call, Capacity
from rollout_engine.requests.prompts import Prompt
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.runner.runner import Runner
from rollout_engine.runner.sizing import context_length, scheduler_limits
from rollout_engine.scheduling.scheduler import Scheduler
from rollout_engine.validation import wrong_type

ProgressCallback = Callable[[Progress], object]

_SEED_BITS = 53  # a fresh seed survives any JSON reader


class RolloutEngine:
    """Generates groups of rollouts. Make one with `from_pretrained` or `from_model`.

    A rollout depends on the weights, the prompt, the sampling parameters, the seed and its index,
    and on nothing else. Calls from several threads take turns.
    """

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        spec = ModelSpec.from_config(checkpoint.config)
        context = context_length(config, spec)
        limits = scheduler_limits(config, spec, context)
        threads = config.threads or usable_cores()
        backend = "cpu" if config.backend == "auto" else config.backend
        kernels: Kernels = CpuKernels(threads) if backend == "cpu" else ReferenceKernels()
        model = checkpoint.load(spec, kernels, config.dtype)

        self.config = replace(
            config,
            device="cpu",
            backend=backend,
            dtype=str(model.parameters.dtype),
            kv_dtype="float32",
            kv_cache_tokens=limits.pool_tokens,
            prefix_cache_tokens=limits.idle_pages * PAGE_SIZE,
            max_model_len=context,
            max_running=limits.max_running,
            max_step_tokens=limits.max_step_tokens,
            threads=threads,
        )
        """The options in force, with the defaults filled in."""
        self.tokenizer = checkpoint.tokenizer
        self.version = 0
        """The version of the weights."""

        self._vocabulary = Vocabulary.of(checkpoint)
        self._capacity = Capacity(context, limits.pool_tokens)
        self._scheduler = Scheduler(limits)
        self._runner: Runner | None = Runner(model, limits, context, self._vocabulary.unknown_ids)
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self._lock = threading.RLock()
        self._in_call = False

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | os.PathLike[str], *, revision: str | None = None, **options: Any
    ) -> "RolloutEngine":
        """Loads a model from the Hugging Face hub or a folder. `options` are `EngineConfig`'s."""
        config = EngineConfig.from_keywords(options)
        return cls(open_pretrained(name_or_folder, revision), config)

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any = None, **options: Any) -> "RolloutEngine":
        """Copies the weights of a transformers model. `options` are `EngineConfig`'s."""
        config = EngineConfig.from_keywords(options)
        return cls(Checkpoint.from_model(model, tokenizer), config)

    def generate_group(
        self, prompt: Prompt, *, progress: ProgressCallback | None = None, **sampling: Any
    ) -> Group:
        """Samples `n` rollouts of one prompt. `sampling` are `SamplingParams`' keywords."""
        return self.generate_groups([prompt], progress=progress, **sampling)[0]

    def generate_groups(
        self,
        prompts: Iterable[Prompt],
        *,
        progress: ProgressCallback | None = None,
        **sampling: Any,
    ) -> list[Group]:
        """One group for each prompt, in order. `n`, `seed` and `max_new_tokens` may be lists."""
        if progress is not None and not callable(progress):
            raise wrong_type("progress", "callable", progress)
        with self._turn():
            if self._runner is None:
                raise EngineStateError("the engine is closed")
            call = Call(prompts, sampling, self._vocabulary, self._capacity, self._fresh_seed)
            try:
                self._run(call, self._runner, progress)
            except BaseException:
                self._scheduler.reset()
                raise
            return call.groups(self.version)

    def stats(self) -> Stats:
        """A snapshot. It never waits, so a callback or another thread may ask during a call."""
        scheduler = self._scheduler
        return replace(scheduler.stats, kv_tokens_in_use=scheduler.pool.held * PAGE_SIZE)

    def clear_cache(self) -> None:
        """Forgets the cached prefixes."""
        with self._turn():
            self._scheduler.reset()

    def close(self) -> None:
        """Frees the weights and the cache. Closing twice is harmless."""
        with self._turn():
            self._scheduler.reset()
            self._runner = None

    def __enter__(self) -> "RolloutEngine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Call, runner: Runner, progress: ProgressCallback | None) -> None:
        scheduler = self._scheduler
        total = finished = call.total_rollouts
        for siblings in call.unfinished_siblings():
            scheduler.add(siblings)
            finished -= len(siblings)
        tokens_before = scheduler.stats.generated_tokens
        while scheduler.busy:
            plan = scheduler.schedule()
            finished += len(scheduler.commit(plan, runner.run(plan)))
            if progress:
                progress(
                    Progress(finished, total, scheduler.stats.generated_tokens - tokens_before)
                )

    def _fresh_seed(self) -> int:
        return self._seeds.getrandbits(_SEED_BITS)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._in_call:
                raise EngineStateError("a callback cannot use the engine that is calling it")
            try:
                self._in_call = True
                yield
            finally:
                self._in_call = False
