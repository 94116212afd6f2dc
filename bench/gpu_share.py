"""How a GPU is shared. Our engine is loaded beside one peer at a time, with an equal cache."""

import os
from dataclasses import dataclass

import torch

from bench.peers import BenchError
from bench.roofline import ModelShape

_SHARE = 0.45  # of the free memory, for each of the two
_WORKING_BYTES = 3 << 30  # an engine's context, graphs and activations
_BF16_BYTES = 2
_TOKENS_PER_UNIT = 256  # a whole number of any engine's pages
_LEAST_TOKENS = 8192  # a rollout of any workload fits


@dataclass(frozen=True)
class GpuShare:
    cache_tokens: int
    token_bytes: int

    @classmethod
    def of(cls, free_bytes: int, parameters: int, shape: ModelShape) -> "GpuShare":
        token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * _BF16_BYTES
        room = int(_SHARE * free_bytes) - parameters * _BF16_BYTES - _WORKING_BYTES
        tokens = room // token_bytes // _TOKENS_PER_UNIT * _TOKENS_PER_UNIT
        if tokens < _LEAST_TOKENS:
            raise BenchError(
                f"the GPU has {free_bytes / 2**30:.1f} GiB free, too little for two engines with "
                f"{parameters * _BF16_BYTES / 2**30:.1f} GiB of weights each; use a smaller --model"
            )
        return cls(tokens, token_bytes)


def free_bytes(device: str) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def visible_alone(device: str) -> str:
    """The CUDA_VISIBLE_DEVICES under which `device` is a process's only GPU."""
    index, visible = torch.device(device).index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index] if visible else str(index)
