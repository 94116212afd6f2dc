"""Virtual memory against a stand-in for the driver, and the moves of pages."""

import gc
import inspect
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from cuda.bindings import driver

from rollout_engine import ArgumentError, EngineConfig, EngineStateError
from rollout_engine.cache.page_pool import SwapSpace
from rollout_engine.kernels.cuda import gpu
from rollout_engine.kernels.cuda.side_stream import DelayedStream, side_stream
from rollout_engine.kernels.cuda.swap import Swapper
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.selftest.attention_checks import past_32_bits, rotary_table
from rollout_engine.selftest.page_checks import page_moves
from rollout_engine.selftest.subject import Subject
from rollout_engine.worker import memory

GRANULE, OK = 2 << 20, driver.CUresult.CUDA_SUCCESS
SUBJECT = Subject("cuda", "cpu")


class EngineThread:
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
    fake = EngineThread()
    fake.properties = SimpleNamespace(major=9, minor=0, name="card", multi_processor_count=132)
    for name in filter(lambda name: name.startswith("cu"), vars(EngineThread)):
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


def test_blackwell_needs_a_triton_that_does_not_contract(fake, monkeypatch):
    fake.properties.major = 10
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    with pytest.raises(ArgumentError, match=r"needs Triton 3\.9 or later, not 3\.6\.0"):
        gpu.Gpu(torch.device("cuda:3"))
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    assert gpu.Gpu(torch.device("cuda:3")).capability == (10, 0)


def test_swap_space_is_checked_as_all_ranks_would_pin_it(monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 200 << 30)
    room = memory.MemoryBudget.of_gpu(80 << 30, token_bytes=1 << 20)
    config = EngineConfig(tensor_parallel_size=8, swap_tokens=17 << 10)
    with pytest.raises(ArgumentError, match="at most 16384 tokens"):
        memory._swap_space(config, room, pool_pages=1, slots=0)


def pairs(*moves):
    return np.array(moves, np.int32).reshape(-1, 2)


def test_pages_move():
    page_moves(SUBJECT)
    assert past_32_bits(SUBJECT)["elements"] > 2**31


def test_a_page_outside_its_pool_is_refused():
    cache = SUBJECT.cuda_kernels(torch.float16).new_cache(
        CacheShape(1, 1, 1, 2), 9, rotary_table(2)
    )
    with pytest.raises(ValueError, match="outside"):
        cache.copy_pages(pairs((8, 9)))
    swapper = Swapper(Interpreter(), cache.pool, host_pages=4, staging_pages=2)
    for outs, ins in ((pairs((8, 4)), pairs()), (pairs(), pairs((4, 8)))):
        with pytest.raises(ValueError, match="outside"):
            swapper.swap(outs, ins)


def test_the_check_of_pages_notices_a_stream_that_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(DelayedStream, "join", lambda stream: None)
    with pytest.raises(AssertionError, match="arrive whole"):
        page_moves(SUBJECT)


def test_any_steps_of_swaps_equal_plain_copies_in_their_order():
    rng, pool = np.random.default_rng(0), torch.zeros(1, 8, 4)
    swapper = Swapper(Interpreter(), pool, host_pages=6, staging_pages=3)
    swapper.swap(pairs(*((page, page) for page in range(6))), pairs())
    on_host = torch.zeros(1, 6, 4)
    for _ in range(40):
        expected = pool.normal_().clone()  # a step may write any page
        outs, ins = (
            np.column_stack([rng.choice(size, count, replace=False) for size in sizes])
            for sizes, count in zip([(8, 6), (6, 8)], rng.integers(0, 4, 2), strict=True)
        )
        swapper.swap(outs, ins)
        on_host[:, outs[:, 1]] = expected[:, outs[:, 0]]
        expected[:, ins[:, 1]] = on_host[:, ins[:, 0]]
        assert pool.equal(expected)


def test_a_step_does_not_wait_for_the_pages_that_leave():
    pool = torch.ones(1, 8, 4)
    swapper = Swapper(Interpreter(), pool, host_pages=6, staging_pages=8)
    host = swapper._host.zero_()
    swapper.swap(pairs((0, 1), (1, 2)), pairs((5, 0)))
    assert not host.any() and not pool[:, 0].any()
    swapper.swap(pairs(), pairs((1, 0)))
    assert host[1:3].any() and pool.all()


def test_a_rollouts_pages_travel_in_one_transfer(monkeypatch):
    space, sizes, copy = SwapSpace(12), [], torch.Tensor.copy_
    first, _, third = (space.allocate(4) for _ in range(3))
    space.release(third[1::2] + first + third[::2])
    swapper = Swapper(Interpreter(), torch.ones(2, 8, 4), host_pages=12, staging_pages=32)

    def count(destination, source, **options):
        sizes.extend([len(source)] * (source.dim() == 3 and source.is_contiguous()))
        return copy(destination, source, **options)

    monkeypatch.setattr(torch.Tensor, "copy_", count)
    outs = pairs(*zip([7, 2, 5, 0], space.allocate(4), strict=True))
    swapper.swap(outs, outs[:, ::-1])
    assert sizes == [4, 4]


def test_a_gpus_side_stream_starts_behind_the_step(monkeypatch):
    log = []

    class Stream:
        def __init__(self, device, name="side"):
            self.name = name

        def wait_stream(self, other):
            log.append(f"{self.name} waits for {other.name}")

    current = [Stream(None, "step")]

    @contextmanager
    def using(stream):
        current.append(stream)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", using)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current[-1])
    stream = side_stream(torch.device("cuda:3"))
    stream.submit(lambda: log.append(f"{current[-1].name} copies"))
    stream.join()
    assert log == ["side waits for step", "side copies", "step waits for side"]
    stream.submit_ahead(lambda: log.append(f"{current[-1].name} copies"))
    assert log[3:] == ["side copies"]


@pytest.fixture
def captures(fake, monkeypatch):
    """The pool that each capture was given, and its graph, which is held weakly."""
    captures = []

    class Graph:
        replays = 0

        def pool(self):
            return self.given_pool or id(self)

        def replay(self):
            self.replays += 1

    def capturing(graph, pool, *arguments, **options):
        signature.bind(graph, pool, *arguments, **options)
        graph.given_pool = pool
        captures.append((pool, weakref.ref(graph)))
        return nullcontext()

    signature = inspect.signature(torch.cuda.graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    return captures


def test_graphs_share_a_pool_and_are_captured_without_collection(captures):
    target = gpu.Gpu(torch.device("cuda:3"))
    replays = [target.capture(gc.isenabled) for _ in range(2)]
    assert replays[1]() is False and gc.isenabled()
    (no_pool, first), (pool, second) = captures
    assert (no_pool, pool, first().replays, second().replays) == (None, id(first()), 0, 1)


def test_a_gpu_keeps_no_graph_alive(captures):
    target = gpu.Gpu(torch.device("cuda:3"))
    target.capture(list)
    target.capture(list)
    assert [(pool, graph()) for pool, graph in captures] == [(None, None)] * 2
