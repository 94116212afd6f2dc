"""For `model.external_lib`: converts the models of verl's FSDP2 workers before they are sharded."""

from typing import Any
from weakref import WeakSet

from torch import nn
from verl.utils.device import get_device_name, get_vendor
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.fsdp import FSDPEngineWithLMHead

from rollout_engine.adapters.settings import refuse
from rollout_engine.training import convert_to_fp8

converted_models: WeakSet[nn.Module] = WeakSet()


# An entry that names its vendor goes before verl's own.
@EngineRegistry.register("language_model", "fsdp2", get_device_name(), get_vendor())
class Fp8Engine(FSDPEngineWithLMHead):
    def _build_module(self) -> Any:
        refuse({"FP8 training with LoRA": self._is_lora})
        module = convert_to_fp8(super()._build_module())
        converted_models.add(module)
        return module
