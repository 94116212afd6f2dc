"""SGLang's offline engine, a request for each rollout. Written for 1.0.1, and never run.

For a request with `n` samples, SGLang caches the prompt and then makes `n` requests of one. This
does the same, since SGLang would report only the last to end.
"""

import asyncio
import os
import time
from typing import Any

from bench.workers.protocol import Job, Output
from bench.workers.waiting import until_cleared

VARIABLES = {"SGLANG_HOST_IP": "127.0.0.1"}  # or it asks the network for its address
# By default it admits a request only with room for 70% of its max_new_tokens, which would leave
# the cache mostly empty on `wide`, whose rollouts use a seventh of theirs.
CONSERVATIVENESS = 0.2


class Engine:
    def __init__(
        self, model: str, threads: int, mode: str, cache_tokens: str, token_bytes: str
    ) -> None:
        self._invariant = mode == "invariant"
        os.environ.update(VARIABLES)
        import sglang  # after that, since it reads them

        self.versions = {"sglang": sglang.__version__}
        self._engine = sglang.Engine(
            model_path=model,
            dtype="bfloat16",
            skip_tokenizer_init=True,
            enable_deterministic_inference=self._invariant,
            max_total_tokens=int(cache_tokens),
            schedule_conservativeness=CONSERVATIVENESS,
            sleep_on_idle=True,  # or it spins on a core while another engine is timed
        )
        held = self._engine.get_server_info()["max_total_num_tokens"]
        if held < int(cache_tokens):
            raise RuntimeError(f"SGLang's cache holds {held} tokens, the others' {cache_tokens}")

    def prepare(self, job: Job) -> None:
        until_cleared(lambda: self._engine.flush_cache().success)

    def generate(self, job: Job) -> Output:
        output: Output = self._engine.loop.run_until_complete(self._generate(job))
        return output

    async def _generate(self, job: Job) -> Output:
        finish_times: list[float] = []

        async def rollout(index: int) -> Any:
            params = {
                "temperature": 1.0,  # top-k and top-p are off by default
                "max_new_tokens": job.max_new_tokens,
                "stop_token_ids": job.stop_ids,
                "ignore_eos": not job.stop_ids,  # it would ignore those ids too
                # In the deterministic mode, requests without a seed all share one.
                "sampling_seed": job.seed + index if self._invariant else None,
            }
            reply = await self._engine.async_generate(
                input_ids=job.prompts[index // job.n], sampling_params=params, return_logprob=True
            )
            finish_times.append(time.perf_counter())
            return reply

        async def group(index: int) -> list[Any]:
            await self._engine.async_generate(
                input_ids=job.prompts[index], sampling_params={"max_new_tokens": 0}
            )
            return await asyncio.gather(*map(rollout, range(index * job.n, (index + 1) * job.n)))

        groups = await asyncio.gather(*map(group, range(len(job.prompts))))
        replies = [reply for replies in groups for reply in replies]
        logprobs = [
            [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
            for reply in replies
        ]
        return Output([list(reply["output_ids"]) for reply in replies], logprobs, finish_times)
