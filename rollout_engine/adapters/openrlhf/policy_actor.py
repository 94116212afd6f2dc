"""OpenRLHF's training actor, which under LoRA sends only the adapter."""

from unittest.mock import patch

from openrlhf.trainer.ray.ppo_actor import PolicyModelActor


class PolicyActor(PolicyModelActor.__ray_actor_class__):
    def broadcast_to_vllm(self) -> None:
        """OpenRLHF leaves frozen weights out only if it takes the model for a vision model."""
        actor, has_lora = self.trainer.actor, self.strategy.args.ds.lora.rank > 0
        with patch.object(actor, "is_vlm", actor.is_vlm or has_lora):
            super().broadcast_to_vllm()
