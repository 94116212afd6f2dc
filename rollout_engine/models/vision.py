"""What a vision model has in front of its decoder: the tower, with its projector."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from rollout_engine.layers.parameters import Shape

# The children of transformers' base model that turn pixels into the decoder's inputs.
_TOWER_MODULES = {
    "idefics3": ("vision_model", "connector"),
    "smolvlm": ("vision_model", "connector"),
    **dict.fromkeys(
        ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), ("visual",)
    ),
}


@dataclass(frozen=True, eq=False)
class VisionConfig:
    config: Any  # transformers' own, of the whole model

    @classmethod
    def of(cls, config: Any) -> "VisionConfig | None":
        """None for a text model, and for one whose tower the engine does not run."""
        return cls(config) if config.model_type in _TOWER_MODULES else None

    def empty_model(self) -> nn.Module:
        """transformers' base model on the meta device."""
        with torch.device("meta"):
            model: nn.Module = AutoModel.from_config(self.config)
        return model

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of the tower's tensors, by the names that `weights.names.tower_name` gives."""
        model = self.empty_model()
        return {
            f"model.{child}.{name}": tuple(tensor.shape)
            for child in _TOWER_MODULES[self.config.model_type]
            for name, tensor in getattr(model, child).state_dict().items()
        }
