"""rollout_engine with its defaults, except that speculation is off."""

import gc
import time
from typing import Any

import torch

import rollout_engine
from bench import RANDOM, random_weights
from bench.workers.protocol import Job, Output
from rollout_engine import RolloutEngine


class Engine:
    def __init__(
        self,
        model: str,
        threads: int,
        device: str,
        dtype: str = "auto",
        kv_dtype: str = "auto",
        cache_tokens: str = "",
    ) -> None:
        self.versions = {"rollout_engine": rollout_engine.__version__}
        options: dict[str, Any] = {"device": device, "threads": threads, "speculation": "off"}
        options |= {"dtype": dtype, "kv_dtype": kv_dtype}
        if cache_tokens:
            options["kv_cache_tokens"] = int(cache_tokens)
        if model.startswith(RANDOM):
            self._engine = RolloutEngine.from_model(random_weights.make(model, device), **options)
            gc.collect()
            torch.cuda.empty_cache()
        else:
            self._engine = RolloutEngine.from_pretrained(model, **options)

    def prepare(self, job: Job) -> None:
        self._engine.clear_cache()

    def generate(self, job: Job) -> Output:
        finish_times: list[float] = []

        def note_finished(progress: "rollout_engine.Progress") -> None:
            newly_finished = progress.finished_rollouts - len(finish_times)
            finish_times.extend([time.perf_counter()] * newly_finished)

        groups = self._engine.generate_groups(
            job.prompts,
            n=job.n,
            max_new_tokens=job.max_new_tokens,
            temperature=1.0,
            stop_token_ids=job.stop_ids,
            ignore_eos=True,
            seed=job.seed,
            progress=note_finished,
        )
        rollouts = [rollout for group in groups for rollout in group]
        return Output([r.token_ids for r in rollouts], [r.logprobs for r in rollouts], finish_times)
