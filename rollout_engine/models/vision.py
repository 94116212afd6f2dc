"""What a vision model has in front of its decoder: the tower, with its projector."""

import copy
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from rollout_engine.config import EngineConfig
from rollout_engine.kernels.quantised import unquantised_dtype
from rollout_engine.layers.parameters import Shape

_TILED_MODELS = ("idefics3", "smolvlm")
_QWEN_MODELS = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
# Memory is set aside for an item of so many tokens. It is the most that Qwen gives a picture.
_BUDGETED_TOKENS = 16_384


@dataclass(frozen=True, eq=False)
class VisionConfig:
    config: Any  # transformers' own, of the whole model

    @classmethod
    def of(cls, config: Any) -> "VisionConfig | None":
        """None for a text model, and for one whose tower the engine does not run."""
        return cls(config) if config.model_type in (*_TILED_MODELS, *_QWEN_MODELS) else None

    @property
    def tiled(self) -> bool:
        """SmolVLM encodes tiles of one size. Qwen encodes an item whole, and has M-RoPE."""
        return self.config.model_type in _TILED_MODELS

    @property
    def tower_modules(self) -> tuple[str, ...]:
        """The children of transformers' base model that turn pixels into the decoder's inputs."""
        return ("vision_model", "connector") if self.tiled else ("visual",)

    @property
    def levels(self) -> int:
        """Of a token's features: its embedding, and one for each layer that has DeepStack."""
        deepstack = self.config.model_type in ("qwen3_vl", "qwen3_vl_moe")
        return 1 + (len(self.config.vision_config.deepstack_visual_indexes) if deepstack else 0)

    def placeholder_id(self, kind: str) -> int:
        """SmolVLM gives a clip's frames the placeholder of a picture."""
        return int(getattr(self.config, "image_token_id" if self.tiled else f"{kind}_token_id"))

    def feature_count(self, pixel_values: torch.Tensor, layout: torch.Tensor) -> int:
        """The rows that the tower makes of a tile or a grid of patches, or 0 if it cannot."""
        tower = self.config.vision_config
        if self.tiled:
            height, width = pixel_values.shape[-2:]
            side, rest = divmod(height, tower.patch_size * self.config.scale_factor)
            return 0 if rest or height != width else int(side**2)
        (frames, height, width), merge = layout.tolist(), tower.spatial_merge_size
        values = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
        fits = pixel_values.shape[-1] == values and not (height % merge or width % merge)
        return int(frames * height * width // merge**2) if fits else 0

    def empty_model(self) -> nn.Module:
        """transformers' base model on the meta device, whatever a trainer chose for its own."""
        config = copy.deepcopy(self.config)
        config.text_config._experts_implementation = None
        with torch.device("meta"):
            model: nn.Module = AutoModel.from_config(config, attn_implementation="sdpa")
        return model.eval()

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of the tower's tensors, by the names that `weights.names.checkpoint_name` gives."""
        model = self.empty_model()
        return {
            f"model.{child}.{name}": tuple(tensor.shape)
            for child in self.tower_modules
            for name, tensor in getattr(model, child).state_dict().items()
        }

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return sum(map(math.prod, self.shapes.values())) * dtype.itemsize

    def device_bytes(self, dtype: torch.dtype, config: EngineConfig) -> int:
        """On a GPU whose model has `dtype`: the weights, and an item's activations and features.

        The feature cache is in the host's memory.
        """
        own, tower, text = (
            unquantised_dtype(dtype),
            self.config.vision_config,
            self.config.text_config,
        )
        tokens = min(config.max_model_len or text.max_position_embeddings, _BUDGETED_TOKENS)
        if self.tiled:
            patches = (tower.image_size // tower.patch_size) ** 2
        else:
            patches = tokens * tower.spatial_merge_size**2
        # A gated MLP holds three of its rows at once, and the rope works on copies in fp32.
        widest = max(3 * tower.intermediate_size + 4 * tower.hidden_size, 16 * tower.hidden_size)
        rows = max(tokens, config.max_step_tokens or _BUDGETED_TOKENS)  # of an item, or of a step
        features = 2 * rows * self.levels * text.hidden_size
        return self.weight_bytes(own) + int(patches * widest + features) * own.itemsize


def tower_dtype(device: torch.device, model_dtype: torch.dtype, compute_dtype: str) -> torch.dtype:
    """The type in which the tower is stored and computes."""
    if device.type != "cpu":
        return unquantised_dtype(model_dtype)
    return torch.bfloat16 if compute_dtype == "bfloat16" else torch.float32
