"""OpenVINO GenAI's continuous-batching pipeline, one request a group."""

import time
from importlib.metadata import version
from typing import Any

import numpy as np
import openvino
import openvino_genai

from bench.workers.protocol import Job, Output

# The defaults quantise the cache and activations, and compute in bf16 where the processor can.
PRECISION = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f16",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}
SCHEDULER: dict[str, int | bool] = {"max_num_batched_tokens": 512, "max_num_seqs": 256}


class Engine:
    def __init__(self, model: str, threads: int, precision: str = "") -> None:
        self.versions = {name: version(name) for name in ("openvino", "openvino-genai")}
        scheduler = openvino_genai.SchedulerConfig()
        for name, value in SCHEDULER.items():
            setattr(scheduler, name, value)
        options = {} if precision == "defaults" else PRECISION
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            model, scheduler, "CPU", {**options, "INFERENCE_NUM_THREADS": threads}
        )

    def prepare(self, job: Job) -> None:
        """Prefix caching is off, so nothing outlives a request."""

    def generate(self, job: Job) -> Output:
        handles = [self._submit(job, index) for index in range(len(job.prompts))]
        running = set(range(len(handles)))
        last_step: dict[int, int] = {}
        step_ends: list[float] = []
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            step_ends.append(time.perf_counter())
            for index in list(running):
                if handles[index].get_status() != openvino_genai.GenerationStatus.RUNNING:
                    running.remove(index)
                    last_step[index] = len(step_ends) - 1

        output = Output([], [], [])
        for index, handle in enumerate(handles):
            rollouts = handle.read_all()
            longest = max(len(rollout.generated_ids) for rollout in rollouts)
            for rollout in rollouts:
                # A request reports only when all of it is done. Its rollouts gain a token a step,
                # so one that is k tokens shorter than the longest ended k steps earlier.
                steps_early = longest - len(rollout.generated_ids)
                output.token_ids.append(rollout.generated_ids)
                output.logprobs.append(rollout.generated_log_probs)
                output.finish_times.append(step_ends[last_step[index] - steps_early])
        return output

    def _submit(self, job: Job, index: int) -> Any:
        config = openvino_genai.GenerationConfig()
        config.do_sample = True
        config.temperature = 1.0  # top-k and top-p are off by default
        # `logprobs` stays 0: sampling reports its token's log-probability anyway, as the harness
        # checks, and the flag only adds a pass over the logits.
        config.num_return_sequences = job.n
        config.max_new_tokens = job.max_new_tokens
        config.ignore_eos = not job.stop_ids
        config.stop_token_ids = set(job.stop_ids)
        config.rng_seed = job.seed + index
        prompt = openvino.Tensor(np.array([job.prompts[index]], dtype=np.int64))
        return self._pipeline.add_request(index, prompt, config)
