"""ReplicaPool: an engine whose steps run on copies of the model in a Ray cluster."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollout_engine.config import EngineConfig
from rollout_engine.core.loop import Loop
from rollout_engine.engine import RolloutEngine
from rollout_engine.errors import needing_extra
from rollout_engine.models.blueprint import Blueprint
from rollout_engine.models.checkpoint import Checkpoint
from rollout_engine.models.pretrained import open_pretrained
from rollout_engine.runner.protocol import Site
from rollout_engine.scheduling.limits import Limits
from rollout_engine.speculation.history import History
from rollout_engine.validation import integer, wrong_type

if TYPE_CHECKING:
    from rollout_engine.distributed.fleet import Fleet


class ReplicaPool(RolloutEngine):
    """Has every call of `RolloutEngine`, and its results. See docs/scaling.md.

    `actor_options` are Ray's, for each replica. The other options are `EngineConfig`'s.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: EngineConfig,
        replicas: int,
        actor_options: Mapping[str, Any] | None,
    ) -> None:
        self._wanted = integer("replicas", replicas, 1, 4096)
        if not isinstance(actor_options, Mapping | None):
            raise wrong_type("actor_options", "a mapping", actor_options)
        self._actor_options = dict(actor_options or {})
        super().__init__(checkpoint, config)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
        replicas: int = 2,
        actor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> "ReplicaPool":
        """Only this process reads the checkpoint."""
        config = EngineConfig.from_keywords(options, ["replicas", "actor_options"])
        checkpoint = open_pretrained(name_or_folder, revision, hf_overrides)
        return cls(checkpoint, config, replicas, actor_options)

    @classmethod
    def from_model(
        cls,
        model: Any,
        tokenizer: Any = None,
        *,
        replicas: int = 2,
        actor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> "ReplicaPool":
        config = EngineConfig.from_keywords(options, ["replicas", "actor_options"])
        return cls(Checkpoint.from_model(model, tokenizer), config, replicas, actor_options)

    @property
    def replicas(self) -> int:
        """Those that are not known to have died."""
        return len(self._fleet.living)

    def _open_holder(self, config: EngineConfig, blueprint: Blueprint) -> "Fleet":
        with needing_extra("ray", "ReplicaPool"):
            from rollout_engine.distributed.fleet import Fleet

        self._fleet = Fleet(config, blueprint, self._wanted, self._actor_options)
        return self._fleet

    def _owns_gpu(self, config: EngineConfig, site: Site) -> bool:
        """Ray gives each rank a whole GPU, unless `actor_options` ask for less."""
        ranks = config.tensor_parallel_size
        gpus: float = self._actor_options.get("num_gpus", ranks) or 0
        return site.device.type == "cuda" and gpus >= ranks

    def _new_loop(
        self, holder: "Fleet", blueprint: Blueprint, limits: Limits, history: History
    ) -> Loop:
        from rollout_engine.distributed.dispatcher import Dispatcher

        holder.all("begin", limits, self._reception.vocabulary)
        dispatcher = Dispatcher(holder, limits, history, blueprint.nbytes)
        return Loop(dispatcher, dispatcher.step, history)
