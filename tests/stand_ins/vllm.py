"""A stand-in for vLLM 0.36.0, which behaves as its source does where the worker relies on it."""

import itertools
import os
from types import SimpleNamespace

from peer_source import declares, mentions, toy_rollout

__version__ = "stand-in"
_VARIABLES = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
_LLM, _ENGINE = "entrypoints/llm.py:LLM", "v1/engine/llm_engine.py:LLMEngine"
_END_ID = 1


class SamplingParams(SimpleNamespace):
    def __init__(self, **fields):
        declares("vllm", "sampling_params.py:SamplingParams", fields)
        super().__init__(**fields)
        assert len(self.stop_token_ids) <= int(_VARIABLES.get("VLLM_MAX_STOP_TOKEN_IDS", 128))
        assert (self.seed is not None) == (_VARIABLES["VLLM_BATCH_INVARIANT"] == "1")


class LLM:
    def __init__(self, **options):
        declares("vllm", "engine/arg_utils.py:EngineArgs", options)
        declares("vllm", _LLM, ["enqueue", "reset_prefix_cache"])
        declares("vllm", _ENGINE, ["step", "has_unfinished_requests"])
        declares("vllm", "outputs.py:RequestOutput.__init__", ["request_id", "outputs", "finished"])
        declares("vllm", "outputs.py:CompletionOutput", ["token_ids", "logprobs"])
        declares("vllm", "logprobs.py:FlatLogprobs", ["logprobs"])
        mentions("vllm", "envs.py", _VARIABLES)
        assert _VARIABLES["VLLM_NO_USAGE_STATS"] == "1" and options["dtype"] == "bfloat16"
        assert options["gpu_memory_utilization"] < 0.5  # another engine has half of the GPU
        self.llm_engine = self
        self._numbers, self._queue = itertools.count(), []
        self._cached = self._busy = False

    def reset_prefix_cache(self):
        was_busy, self._busy = self._busy, False
        self._cached &= was_busy
        return not was_busy

    def enqueue(self, prompts, sampling_params, *, use_tqdm):
        declares("vllm", f"{_LLM}.enqueue", ["use_tqdm"], first=["prompts", "sampling_params"])
        assert not self._cached, "the prefix cache holds an earlier job"
        self._cached = self._busy = True
        for prompt, params in zip(prompts, sampling_params, strict=True):
            assert params.logprobs == 0 and params.flat_logprobs and params.temperature == 1
            stops = params.stop_token_ids + [_END_ID] * (not params.ignore_eos)
            ids = prompt["prompt_token_ids"]
            tokens, logprobs = toy_rollout(ids, params.seed, params.max_tokens, stops)
            output = SimpleNamespace(token_ids=tokens, logprobs=SimpleNamespace(logprobs=logprobs))
            number = str(next(self._numbers))
            self._queue.append(SimpleNamespace(request_id=number, outputs=[output], finished=True))

    def has_unfinished_requests(self):
        return bool(self._queue)

    def step(self):
        return [self._queue.pop()]  # the last to come ends first
