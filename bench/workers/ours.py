"""rollout_engine with its defaults, except that speculation is off."""

import time

import rollout_engine
from bench.workers.protocol import Job, Output


class Engine:
    def __init__(self, model: str, threads: int) -> None:
        self.versions = {"rollout_engine": rollout_engine.__version__}
        self._engine = rollout_engine.RolloutEngine.from_pretrained(
            model, device="cpu", threads=threads, speculation="off"
        )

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
            ignore_eos=not job.stop_ids,  # the harness takes its stop ids from the checkpoint too
            seed=job.seed,
            progress=note_finished,
        )
        rollouts = [rollout for group in groups for rollout in group]
        return Output([r.token_ids for r in rollouts], [r.logprobs for r in rollouts], finish_times)
