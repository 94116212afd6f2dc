"""The CPU as a platform of verl, which ships none. For trying a set-up: VERL_PLATFORM=cpu."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from verl.plugin.platform import PlatformBase, PlatformRegistry


def _returning(value: Any) -> Any:
    return staticmethod(lambda *_, **__: value)


_nothing = _returning(None)
_DEVICE_MODULE = SimpleNamespace(
    is_available=lambda: True,
    get_device_name=lambda *_: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
    mem_get_info=lambda *_: (0, 0),
    **dict.fromkeys(["empty_cache", "synchronize", "set_device"], _nothing),
    **dict.fromkeys(["memory_allocated", "memory_reserved"], _returning(0)),
    **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], _returning(0)),
)


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformBase):
    device_name = vendor_name = "cpu"
    device_module = _DEVICE_MODULE
    is_available = _returning(True)
    is_ipc_supported = _returning(False)
    current_device = _returning(torch.device("cpu"))
    device_count = _returning(1)
    get_device_capability = _returning((None, None))
    communication_backend_name = _returning("gloo")
    ray_resource_name = _returning("GPU")  # verl counts nothing else, so Ray is told of some
    visible_devices_envvar = _returning("CUDA_VISIBLE_DEVICES")
    ray_noset_envvars = _returning([])
    nvtx_range = _returning(nullcontext())
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing
    profiler_start = profiler_stop = cudart = _nothing


def _register_for_training() -> None:
    """These modules ask for the platform as they are imported."""
    from verl.utils import distributed

    # It would ask for "cpu:gloo,cpu:gloo", which torch refuses.
    start = distributed.initialize_global_process_group_ray
    distributed.initialize_global_process_group_ray = partial(start, backend="gloo")

    from verl.workers.engine.base import EngineRegistry
    from verl.workers.engine.fsdp import FSDPEngineWithLMHead

    EngineRegistry.register("language_model", "fsdp2", "cpu")(FSDPEngineWithLMHead)


_register_for_training()
