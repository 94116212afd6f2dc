"""What verl's driver holds: it starts a server beside a replica's training workers."""

import asyncio
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf, flag_override
from verl.plugin.platform import get_platform
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from rollout_engine.adapters.settings import refuse
from rollout_engine.adapters.verl.agent_loop import number_samples
from rollout_engine.adapters.verl.config import (
    ROUTERS,
    server_name,
    settings_of,
    trainer_dtype,
)
from rollout_engine.adapters.verl.server import VerlServer
from rollout_engine.distributed.ray_ranks import Place, options_at, placement_at

_CONCURRENT_CALLS = 1 << 16  # an abort must never queue behind the requests that it would end


class Replica(RolloutReplica):
    def __init__(self, replica_rank: int, config: Any, model_config: Any, **placement: Any) -> None:
        super().__init__(replica_rank, config, model_config, **placement)
        refuse({"reward or teacher models": self.is_reward_model or self.is_teacher_model})
        whole = config._get_root() if isinstance(config, DictConfig) else OmegaConf.create()
        self._trainer_dtype = trainer_dtype(whole)
        settings = settings_of(self.config, model_config, self._trainer_dtype)
        if isinstance(config, DictConfig) and not config.get("router_config_path"):
            with flag_override(config, ["readonly", "struct"], False):  # verl reads it after this
                config.router_config_path = ROUTERS["home" if settings.reuses else "load"]
        number_samples()

    async def launch_servers(self) -> None:
        places = await asyncio.gather(*(w.__ray_call__.remote(_place) for w in self.workers))
        name, options = server_name(self.replica_rank), options_at(places, 0)
        # The ranks on other nodes inherit these.
        options["runtime_env"]["env_vars"] |= get_platform().rollout_env_vars()
        actor = ray.remote(VerlServer).options(
            name=name, max_concurrency=_CONCURRENT_CALLS, **options
        )
        shares_devices = self.rollout_mode != RolloutMode.STANDALONE
        server: Any = actor.remote(self.config, self.replica_rank, shares_devices)
        settings = settings_of(self.config, self.model_config, self._trainer_dtype, shares_devices)
        address = await server.load.remote(self.model_config, settings, placement_at(places))
        self.servers, self._server_handle = [server], server
        self._server_address = address or name  # in training, it is only a key of the router's


def _place(worker: object) -> Place:
    return Place.here()
