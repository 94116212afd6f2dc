"""For `model.external_lib`: a frozen tower in verl's FSDP2 workers encodes a picture only once."""

from typing import Any

from torch import nn
from verl.workers.engine.fsdp import FSDPEngineWithLMHead

from rollout_engine.adapters.settings import refuse
from rollout_engine.training import cache_features

_build_fsdp_module = FSDPEngineWithLMHead._build_fsdp_module


def _build_with_a_cache(engine: Any, module: nn.Module) -> Any:
    strategy = engine.engine_config.strategy
    refuse({f"{__name__} with strategy={strategy} (set fsdp2)": strategy != "fsdp2"})
    engine.feature_caching = cache_features(module)
    return _build_fsdp_module(engine, module)


# The FP8 library's engine is a subclass, so the two work together.
FSDPEngineWithLMHead._build_fsdp_module = _build_with_a_cache
