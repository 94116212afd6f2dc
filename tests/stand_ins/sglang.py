"""A stand-in for SGLang 1.0.1, which behaves as its source does where the worker relies on it."""

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace

from peer_source import declares, mentions, toy_rollout

__version__ = "stand-in"
_ENGINE = "srt/entrypoints/engine.py:Engine"
_END_ID = 1


class Engine:
    def __init__(self, **options):
        declares("sglang", "srt/arg_groups/fields/*.py:*", options)
        declares("sglang", _ENGINE, ["flush_cache", "get_server_info"])
        declares("sglang", "srt/managers/io_struct.py:FlushCacheReqOutput", ["success"])
        mentions("sglang", "srt/utils/network.py", ["SGLANG_HOST_IP"])
        mentions("sglang", "srt/managers/scheduler.py", ["max_total_num_tokens"])
        keys = ["output_ids", "meta_info", "output_token_logprobs"]
        mentions("sglang", "srt/managers/tokenizer_manager.py", keys)
        assert os.environ["SGLANG_HOST_IP"] == "127.0.0.1" and options["dtype"] == "bfloat16"
        self.loop = asyncio.new_event_loop()
        self._options, self._cached, self._busy = options, [], False
        # As its scheduler does, this runs beside the worker.
        sleep = [sys.executable, "-S", "-c", "import time; print(flush=True); time.sleep(60)"]
        self._scheduler = subprocess.Popen(sleep, stdout=subprocess.PIPE)
        self._scheduler.stdout.readline()  # the real engine also waits until it has started

    def get_server_info(self):
        return {"max_total_num_tokens": min(self._options["max_total_tokens"], 10**6)}

    def flush_cache(self):
        was_busy, self._busy = self._busy, False
        if not was_busy:
            self._cached.clear()
        return SimpleNamespace(success=not was_busy)

    async def async_generate(self, *, input_ids, sampling_params, return_logprob=False):
        keywords = ["input_ids", "sampling_params", "return_logprob"]
        declares("sglang", f"{_ENGINE}.async_generate", keywords)
        declares("sglang", "srt/sampling/sampling_params.py:SamplingParams", sampling_params)
        self._busy, params = True, SimpleNamespace(**sampling_params)
        assert (input_ids in self._cached) == (params.max_new_tokens > 0), "one prefill a prompt"
        if not params.max_new_tokens:
            self._cached.append(input_ids)
            return {"output_ids": [], "meta_info": {}}
        seed = params.sampling_seed
        if seed is None and self._options["enable_deterministic_inference"]:
            seed = 42
        stops = [] if params.ignore_eos else [*params.stop_token_ids, _END_ID]
        tokens, logprobs = toy_rollout(input_ids, seed, params.max_new_tokens, stops)
        for _ in tokens:
            await asyncio.sleep(0)
        triples = [(logprob, token, None) for logprob, token in zip(logprobs, tokens, strict=True)]
        meta_info = {"output_token_logprobs": triples} if return_logprob else {}
        return {"output_ids": tokens, "meta_info": meta_info}
