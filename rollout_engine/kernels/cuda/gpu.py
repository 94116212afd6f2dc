"""An NVIDIA GPU as a target: its streams, graphs and memory."""

import gc
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import triton
from packaging.version import Version
from torch import Tensor

from rollout_engine.errors import ArgumentError, EngineStateError
from rollout_engine.kernels.cuda.target import Marker, Step, Target
from rollout_engine.kernels.cuda.virtual_memory import Region
from rollout_engine.kernels.protocol import Memory


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing a dead engine's memory or graphs would end a capture with an error."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Gpu(Target):
    _capture_lock = threading.Lock()  # torch allows one capture in a process

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        if properties.major < 8:
            raise ArgumentError(
                f"device {device} is a {properties.name} of compute capability "
                f"{properties.major}.{properties.minor}; the CUDA back end needs 8.0 or later"
            )
        # Triton 3.6's assembler for Blackwell contracts packed operations into FMA although it is
        # told not to, and differently for each variant of a kernel, which breaks the one rule.
        if properties.major >= 10 and Version(triton.__version__).release < (3, 9):
            raise ArgumentError(
                f"device {device} is a {properties.name}, on which the CUDA back end needs "
                f"Triton 3.9 or later, not {triton.__version__}"
            )
        self.device = device
        self.capability = (properties.major, properties.minor)
        self.multiprocessors = properties.multi_processor_count
        limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
        self.shared_bytes = limits["max_shared_mem"]
        self._regions: dict[Memory, list[Region]] = {"weights": [], "cache": []}
        self._capture_stream = torch.cuda.Stream(device)
        # Weak, since NCCL cannot close a group while a graph holds one of its collectives.
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def submit(self, work: Callable[[], object]) -> None:
        with torch.cuda.device(self.device):
            work()

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def mark(self) -> Marker:
        marker: Marker = torch.cuda.current_stream(self.device).record_event()
        return marker

    def follow(self, marker: Marker) -> None:
        marker.wait(torch.cuda.current_stream(self.device))

    def capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        # Graphs share their memory. torch gives a pool up with the last graph that uses it.
        sibling = next(iter(self._graphs), None)
        pool = sibling.pool() if sibling else None
        # Under "thread_local", other threads may still allocate and launch.
        capturing = torch.cuda.graph(
            graph, pool, self._capture_stream, capture_error_mode="thread_local"
        )
        # A failed capture would leave its own stream current.
        restoring = torch.cuda.stream(torch.cuda.current_stream(self.device))
        with (
            self._capture_lock,
            torch.cuda.device(self.device),
            restoring,
            _without_collection(),
            capturing,
        ):
            result = step()
        self._graphs.add(graph)

        def replay() -> Tensor:
            self.submit(graph.replay)
            return result

        return replay

    def allocate(self, memory: Memory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        idle = partial(torch.cuda.synchronize, self.device)
        with torch.cuda.device(self.device):
            region = Region(self.device.index, math.prod(shape) * dtype.itemsize, idle)
            self._map(region, memory)
            self._regions[memory].append(region)
            return torch.as_tensor(region, device=self.device).view(dtype).view(shape)

    def release(self, memory: Memory) -> None:
        with torch.cuda.device(self.device):
            for region in self._regions[memory]:
                region.unmap()
            torch.cuda.empty_cache()  # the activations of steps that ran without a graph

    def reserve(self, memory: Memory) -> None:
        with torch.cuda.device(self.device):
            try:
                for region in self._regions[memory]:
                    self._map(region, memory)
            except EngineStateError:
                self.release(memory)  # half of it would only take the trainer's room
                raise

    def free_and_total_bytes(self) -> tuple[int, int]:
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()

    def _map(self, region: Region, memory: Memory) -> None:
        if region.try_to_map():
            return
        free, _ = self.free_and_total_bytes()  # also takes back what torch holds idle
        if not region.try_to_map():
            raise EngineStateError(
                f"{self.device} has {free / 2**30:.1f} GiB free, too little for the engine's "
                f"{memory}; free some, or make the engine with a smaller memory_fraction or "
                "device_fraction"
            )


class TrainersGpu(Gpu):
    """For kernels inside a trainer's step. Their memory is brief, and comes from torch's pool."""

    def allocate(self, memory: Memory, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.empty(shape, dtype)
