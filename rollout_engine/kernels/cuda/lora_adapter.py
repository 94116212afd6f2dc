"""One LoRA adapter on the device: its factors, and a directory in which kernels look them up.

A step's plan brings each directory's address. So graphs hold no address of an adapter's, and
adapters of any ranks come and go without moving each other.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.lora import Factors

# The 64-bit columns of a directory, which has a line for each module of the pool.
ADDRESS_OF_A = tl.constexpr(0)  # [rank, inputs]
ADDRESS_OF_B = tl.constexpr(1)  # transposed, so [rank, outputs]
RANK = tl.constexpr(2)  # 0 if the adapter leaves the module alone
SCALE = tl.constexpr(3)  # the bits of an fp32
ENTRY_WORDS = tl.constexpr(4)

_PIECE_BYTES = 64 << 20  # of the factors in their own type, which pass through the device


def factor_dtype(operand_dtype: torch.dtype) -> torch.dtype:
    """A young adapter's B would vanish in fp16. TF32 has that type's precision and fp32's range."""
    return torch.bfloat16 if operand_dtype == torch.bfloat16 else torch.float32


@dataclass(frozen=True)
class DeviceAdapter:
    """Its memory is from torch's pool, so sleep leaves it alone."""

    directory: Tensor
    stacks: list[Tensor]  # which the directory points into

    @classmethod
    @torch.no_grad()
    def of(
        cls, target: Target, factors: Mapping[int, Factors], modules: int, dtype: torch.dtype
    ) -> "DeviceAdapter":
        """`factors` are by the module's number. The copies are queued on this thread's stream."""
        on_host = target.host_buffer((modules, ENTRY_WORDS.value), torch.int64).zero_()
        entries, numbers = on_host.numpy(), list(factors)
        entries[numbers, RANK.value] = [len(each.a) for each in factors.values()]
        scales = np.array([each.scale for each in factors.values()], np.float32)
        entries[numbers, SCALE.value] = scales.view(np.int32)
        stacks = []
        for column, tensors, transposed in (
            (ADDRESS_OF_A, {number: each.a for number, each in factors.items()}, False),
            (ADDRESS_OF_B, {number: each.b for number, each in factors.items()}, True),
        ):
            for alike in _alike(tensors):
                given = torch.stack([tensors[number] for number in alike]).to(target.device)
                given = given.mT if transposed else given
                stack = target.empty(tuple(given.shape), dtype).copy_(given)
                offsets = np.arange(len(alike)) * (stack.nbytes // len(alike))
                entries[alike, column.value] = stack.data_ptr() + offsets
                stacks.append(stack)
        directory = target.empty(entries.shape, torch.int64).copy_(on_host, non_blocking=True)
        return cls(directory, stacks)


def _alike(tensors: Mapping[int, Tensor]) -> Iterator[list[int]]:
    """The keys of tensors that can be copied together. A model's layers share a few shapes."""
    groups = defaultdict(list)
    for key, tensor in tensors.items():
        groups[tensor.shape, tensor.dtype, tensor.device].append(key)
    for keys in groups.values():
        count = max(1, _PIECE_BYTES // tensors[keys[0]].nbytes)
        yield from (keys[first : first + count] for first in range(0, len(keys), count))
