"""What comes before the kernels' checks: the driver's features, the ceilings, and compiling."""

import time
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor
from tqdm import tqdm

from rollout_engine.selftest import probes
from rollout_engine.selftest.engine_checks import Case
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Figures, Subject, require


def graph_replay(subject: Subject) -> Figures:
    target = subject.cuda_kernels(torch.bfloat16).target
    count = torch.zeros(1, device=subject.device)

    def step() -> Tensor:
        target.submit(lambda: count.add_(1))
        return count

    step()
    replay = target.capture(step)
    require(count.item() == 1, "a capture runs nothing")
    replay()
    require(replay().item() == 3, "each replay runs the step once")
    return {}


def virtual_memory(subject: Subject) -> Figures:
    target = subject.cuda_kernels(torch.bfloat16).target
    memory = target.allocate("cache", (256 << 20 if subject.on_gpu else 4096,), torch.uint8)

    def step() -> Tensor:
        target.submit(lambda: memory.fill_(7))
        return memory

    step()
    replay = target.capture(step)
    before = target.free_and_total_bytes()[0]
    target.release("cache")
    freed = target.free_and_total_bytes()[0] - before
    require(freed >= 0.9 * memory.nbytes * subject.on_gpu, f"the {freed} bytes freed are 256 MiB")
    target.reserve("cache")
    memory.zero_()
    require((replay() == 7).all(), "a graph writes to memory that has been mapped again")
    return {"freed_mib": freed >> 20}


def ceilings(subject: Subject) -> Iterator[Figures]:
    yield {"gb_per_second": probes.bytes_per_second(subject.device) / 1e9}
    dtype, size = subject.arithmetic(torch.bfloat16), sizes_for(subject).square_product
    yield {"tflops": probes.flops_per_second(subject.device, dtype, size) / 1e12}


def compile_engine(subject: Subject, dtype: str) -> Iterator[Figures]:
    """The engine's checks would each compile these kernels, one after another."""
    # These need Triton.
    from rollout_engine.kernels.cuda.target import Target
    from rollout_engine.worker.tuning.compilation import compile_in_parallel

    model, start = Case(subject, tiny="tiny-int8").model, time.monotonic()
    kv_dtype = None if dtype == "int8" else dtype

    def ask_for_kernels() -> None:
        """A new engine launches every kernel once."""
        with mock.patch.object(Target, "launch", Target.precompile):
            subject.engine(model, dtype=dtype, kv_dtype=kv_dtype, cuda_graphs=False).close()

    with tqdm(desc="Compiling", total=0) as bar:
        compile_in_parallel(ask_for_kernels, bar)
    yield {"kernels": bar.total, "seconds": time.monotonic() - start}
