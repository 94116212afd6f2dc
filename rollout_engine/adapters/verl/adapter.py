"""What each of verl's training workers holds. A replica's first one sends it the weights."""

import os
import sys
from functools import cached_property
from typing import Any

import ray
from verl.workers.rollout.base import BaseRollout

from rollout_engine.adapters import buckets
from rollout_engine.adapters.settings import refuse
from rollout_engine.adapters.verl.config import (
    EXACT_LIBRARY,
    FP8_LIBRARY,
    FP8_REMEDY,
    replica_size,
    server_name,
    settings_of,
    uses_library,
)
from rollout_engine.adapters.verl.lora import has_lora, peft_config_of, syncs_adapter_alone


class Adapter(BaseRollout):
    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        settings = settings_of(self.config, self.model_config)
        holds_the_model = device_mesh is not None
        exact = uses_library(self.model_config, EXACT_LIBRARY)
        if holds_the_model and not exact:
            converted = getattr(sys.modules.get(FP8_LIBRARY), "converted_models", ())
            settings.check_quantisation(bool(converted), FP8_REMEDY)
        # Exact mode never merges, and verl gives no `peft_config` if it thinks that it has.
        unmerged = exact and has_lora(model_config) and not syncs_adapter_alone(model_config)
        self._peft_config = peft_config_of(self.model_config) if unmerged else None
        replica, rank = divmod(int(os.environ["RANK"]), replica_size(self.config))
        self.replica_rank = replica if replica_rank < 0 else replica_rank
        self.is_leader_rank = rank == 0

    @cached_property
    def _server(self) -> Any:
        return ray.get_actor(server_name(self.replica_rank))

    async def resume(self, tags: list[str]) -> None:
        """The weights' memory comes back as they are written."""
        if self.is_leader_rank and "kv_cache" in tags:
            await self._server.wake_up.remote()

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: buckets.Weights,
        wire_format: str = "named_tensors",
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = True,
        **_: Any,
    ) -> None:
        """With `peft_config`, the weights are the base until `base_sync_done`, then the adapter."""
        refuse({f"weights in the format {wire_format!r}": wire_format != "named_tensors"})
        if not self.is_leader_rank:
            async for _pair in buckets.each_of(weights):  # gathering them is collective
                pass
            return
        peft_config = (peft_config or self._peft_config) if base_sync_done else None
        await buckets.send(
            weights,
            self.config.checkpoint_engine.update_weights_bucket_megabytes << 20,
            lambda bucket: self._server.add_weights.remote(bucket, global_steps, peft_config),
        )
