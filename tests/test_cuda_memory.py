"""Virtual memory against a stand-in for the driver, and the moves of pages."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
import triton
from cuda.bindings import driver

from rollout_engine import ArgumentError, EngineStateError
from rollout_engine.kernels.cuda import gpu
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.selftest.attention_checks import past_32_bits, rotary_table
from rollout_engine.selftest.page_checks import page_moves
from rollout_engine.selftest.subject import Subject

GRANULE, OK = 2 << 20, driver.CUresult.CUDA_SUCCESS
SUBJECT = Subject("cuda", "cpu")


class Driver:
    """Keeps the rules of the driver's documentation. Arguments are the bindings' real types."""

    def __init__(self):
        self.capacity, self.idle = 10 * GRANULE, False
        self.reserved, self.handles, self.mapped, self.accessible = {}, {}, {}, set()
        self._last = 0

    @property
    def used(self):
        return sum((self.handles | dict(self.mapped.values())).values())

    def cuMemGetAllocationGranularity(self, prop, option):
        assert isinstance(option, driver.CUmemAllocationGranularity_flags)
        return OK, GRANULE

    def cuMemAddressReserve(self, size, alignment, addr, flags):
        assert size % GRANULE == 0 == addr == flags
        self._last += 1 << 40
        self.reserved[self._last] = size
        return OK, driver.CUdeviceptr(self._last)

    def cuMemCreate(self, size, prop, flags):
        assert prop.type == driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert (prop.location.type, prop.location.id) == (driver.CUmemLocationType(1), 3)
        if self.used + size > self.capacity:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self._last += GRANULE
        self.handles[self._last] = size
        return OK, driver.CUmemGenericAllocationHandle(self._last)

    def cuMemMap(self, ptr, size, offset, handle, flags):
        assert self.reserved[ptr] == self.handles[int(handle)] == size and ptr not in self.mapped
        self.mapped[ptr] = (int(handle), size)
        return (OK,)

    def cuMemRelease(self, handle):
        del self.handles[int(handle)]
        return (OK,)

    def cuMemSetAccess(self, ptr, size, desc, count):
        [access] = desc
        assert (self.mapped[ptr][1], count, access.location.id) == (size, 1, 3)
        assert access.flags == driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.accessible.add(ptr)
        return (OK,)

    def cuMemUnmap(self, ptr, size):
        assert self.idle and self.mapped.pop(ptr)[1] == size
        self.accessible.remove(ptr)
        return (OK,)

    def cuMemAddressFree(self, ptr, size):
        assert ptr not in self.mapped and self.reserved.pop(ptr) == size
        return (OK,)


@pytest.fixture
def fake(monkeypatch):
    fake = Driver()
    fake.properties = SimpleNamespace(major=9, minor=0, name="card", multi_processor_count=132)
    for name in filter(lambda name: name.startswith("cu"), vars(Driver)):
        monkeypatch.setattr(driver, name, getattr(fake, name))
    for name, stand_in in {
        "get_device_properties": lambda device: fake.properties,
        "Stream": lambda device: None,
        "device": lambda device: nullcontext(),
        "synchronize": lambda device: setattr(fake, "idle", True),
        "mem_get_info": lambda: (fake.capacity - fake.used, fake.capacity),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 1})
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=utils))

    def as_tensor(region, device):
        described = region.__cuda_array_interface__
        assert described["data"][0] in fake.accessible
        return torch.zeros(described["shape"], dtype=torch.uint8)

    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    return fake


def test_memory_comes_back_at_the_same_addresses(fake):
    target = gpu.Gpu(torch.device("cuda:3"))
    assert target.allocate("weights", (3, 5), torch.bfloat16).shape == (3, 5)
    for _ in range(2):
        target.allocate("cache", (GRANULE + 1,), torch.bfloat16)
    addresses = set(fake.accessible)
    assert fake.used == 7 * GRANULE

    for _ in range(2):
        target.release("cache")
        assert fake.used == GRANULE
    fake.capacity = 5 * GRANULE  # the trainer has grown
    with pytest.raises(EngineStateError, match="too little for the engine's cache"):
        target.reserve("cache")
    assert fake.used == GRANULE
    fake.capacity = 7 * GRANULE
    for _ in range(2):
        target.reserve("cache")
        assert fake.accessible == addresses

    del target
    gc.collect()
    assert not (fake.reserved or fake.handles or fake.mapped)


def test_an_old_gpu_is_refused(fake):
    fake.properties.major = 7
    with pytest.raises(ArgumentError, match=r"capability 7\.0.*needs 8\.0"):
        gpu.Gpu(torch.device("cuda:3"))


def test_pages_move():
    page_moves(SUBJECT)
    assert past_32_bits(SUBJECT)["elements"] > 2**31


def test_a_page_outside_its_pool_is_refused():
    cache = SUBJECT.cuda_kernels(torch.float16).new_cache(
        CacheShape(1, 1, 1, 2), 9, rotary_table(2)
    )
    with pytest.raises(ValueError, match="outside"):
        cache.copy_pages(np.array([[8, 9]], np.int32))


def test_graphs_share_a_pool_and_are_captured_without_collection(fake, monkeypatch):
    class Graph:
        replays = 0

        def pool(self):
            return id(self)

        def replay(self):
            self.replays += 1

    capturing = create_autospec(torch.cuda.graph)
    capturing.return_value = nullcontext()
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    target = gpu.Gpu(torch.device("cuda:3"))
    replays = [target.capture(gc.isenabled) for _ in range(2)]
    assert replays[1]() is False and gc.isenabled()
    (first, no_pool, _), (second, pool, _) = (call.args for call in capturing.call_args_list)
    assert (no_pool, pool, first.replays, second.replays) == (None, id(first), 0, 1)
