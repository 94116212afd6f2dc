"""verl's training worker, for the actor and the reference policy in exact mode."""

from typing import Any

from tensordict import TensorDict
from verl.utils import tensordict_utils
from verl.workers.engine_workers import TrainingWorker

from rollout_engine.adapters.settings import refuse
from rollout_engine.adapters.verl.exact.config import TYPES_KEY
from rollout_engine.adapters.verl.exact.engine import DIFFERENCE, ExactEngine
from rollout_engine.adapters.verl.exact.siblings import GroupShuffler, groups_of


class ExactWorker(TrainingWorker):
    def __init__(self, config: Any) -> None:
        types = (config.engine_config.get("mixed_precision") or {}).get(TYPES_KEY, {})
        refuse({"exact mode with trainer.use_v1=False or an experimental trainer": not types})
        super().__init__(config)
        # verl's own has loaded nothing yet. In its registry, ours would collide with the FP8 one.
        self.engine = ExactEngine(
            types,
            model_config=self.model_config,
            engine_config=self.engine_config,
            optimizer_config=self.optimizer_config,
            checkpoint_config=self.checkpoint_config,
        )

    def train_mini_batch(self, data: TensorDict) -> TensorDict:
        if tensordict_utils.get(data, "dataloader_kwargs")["shuffle"]:
            groups = groups_of(tensordict_utils.get(data, "uid"))
            seed = tensordict_utils.get(data, "seed") + self.engine.get_data_parallel_rank()
            loader = {"sampler": GroupShuffler(groups, seed)}
            tensordict_utils.assign_non_tensor_data(data, "dataloader_kwargs", loader)
        output = super().train_mini_batch(_without_positions(data))
        del tensordict_utils.get(output, "metrics")[DIFFERENCE][1:]  # the weights then change
        return output

    def infer_batch(self, data: TensorDict) -> TensorDict:
        if self.engine_config.forward_only or tensordict_utils.get(data, "no_lora_adapter"):
            data = data.exclude("routed_experts")  # the reference policy chooses its own
        return super().infer_batch(_without_positions(data))


def _without_positions(data: TensorDict) -> TensorDict:
    """Exact mode finds its own. verl fails on M-RoPE's if a rank's rows all have one length, as
    siblings do that reach the limit."""
    return data.exclude("position_ids")
