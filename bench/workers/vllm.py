"""vLLM's offline engine, a request for each rollout. Written for 0.36.0, and never run.

vLLM itself makes `n` such requests of one with `n` samples, but then reports only the last to end.
"""

import os
import time

from bench.workers.protocol import Job, Output
from bench.workers.waiting import until_cleared

VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it asks the network for its address
    "VLLM_MAX_STOP_TOKEN_IDS": "4096",  # `wide` has more than the default allows
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a forked child would hold the replies' pipe open
}


class Engine:
    def __init__(
        self, model: str, threads: int, mode: str, cache_tokens: str, token_bytes: str
    ) -> None:
        self._invariant = mode == "invariant"
        os.environ.update(VARIABLES, VLLM_BATCH_INVARIANT=str(int(self._invariant)))
        import vllm  # after that, since it reads them

        self.versions = {"vllm": vllm.__version__}
        self._sampling_params = vllm.SamplingParams
        self._llm = vllm.LLM(
            model=model,
            dtype="bfloat16",
            skip_tokenizer_init=True,
            generation_config="vllm",  # not the checkpoint's defaults
            enable_prefix_caching=True,
            kv_cache_memory_bytes=int(cache_tokens) * int(token_bytes),
            gpu_memory_utilization=0.1,  # it sizes nothing now, but this share must be free
            max_model_len=-1,  # the model's, or what fits in the cache
        )

    def prepare(self, job: Job) -> None:
        until_cleared(self._llm.reset_prefix_cache)

    def generate(self, job: Job) -> Output:
        prompts = [{"prompt_token_ids": prompt} for prompt in job.prompts for _ in range(job.n)]
        params = [
            self._sampling_params(
                temperature=1.0,  # top-k and top-p are off by default
                max_tokens=job.max_new_tokens,
                stop_token_ids=job.stop_ids,
                ignore_eos=True,
                logprobs=0,  # the sampled token's alone
                flat_logprobs=True,
                detokenize=False,
                # Seeds may cost time, and only the invariant mode promises to repeat a rollout.
                seed=job.seed + index if self._invariant else None,
            )
            for index in range(len(prompts))
        ]
        self._llm.enqueue(prompts, params, use_tqdm=False)
        engine, finished, finish_times = self._llm.llm_engine, {}, []
        while engine.has_unfinished_requests():
            for request in engine.step():
                if request.finished:
                    finished[int(request.request_id)] = request.outputs[0]
                    finish_times.append(time.perf_counter())
        rollouts = [finished[number] for number in sorted(finished)]  # it numbers them in order
        token_ids = [list(rollout.token_ids) for rollout in rollouts]
        return Output(token_ids, [list(r.logprobs.logprobs) for r in rollouts], finish_times)
