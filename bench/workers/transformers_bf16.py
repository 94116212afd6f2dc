"""transformers as it runs on a GPU: in bf16."""

from typing import Any

import torch

from bench import RANDOM, random_weights
from bench.workers import transformers


class Engine(transformers.Engine):
    def __init__(self, model: str, threads: int, device: str) -> None:
        self._device = device
        # cuDNN's attention plans anew for every length, which would slow transformers unfairly.
        torch.backends.cuda.enable_cudnn_sdp(False)
        super().__init__(model, threads)

    def _load(self, model: str) -> Any:
        if model.startswith(RANDOM):
            return random_weights.make(model, self._device)
        loaded = super()._load(model)
        for parameter in loaded.parameters():  # not the rotary frequencies, which stay in fp32
            parameter.data = parameter.data.to(torch.bfloat16)
        return loaded.to(self._device)
