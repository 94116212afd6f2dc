"""For `model.external_lib`: converts the models of verl's FSDP2 workers before they are sharded."""

from typing import Any
from weakref import WeakSet

from torch import nn
from verl.utils.device import get_device_name, get_vendor
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.fsdp import FSDPEngineWithLMHead

from rollout_engine.training import convert_to_fp8

converted_models: WeakSet[nn.Module] = WeakSet()


# An entry that names its vendor goes before verl's own.
@EngineRegistry.register("language_model", "fsdp2", get_device_name(), get_vendor())
class Fp8Engine(FSDPEngineWithLMHead):
    def _build_fsdp_module(self, module: nn.Module) -> Any:
        converted_models.add(convert_to_fp8(module))
        return super()._build_fsdp_module(module)
