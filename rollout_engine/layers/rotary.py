"""Rotary position embeddings with fixed frequencies."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout_engine.errors import CheckpointError

# "dynamic" and "longrope" change frequencies as a sequence grows, which no cached key survives.
_SCALED_TYPES = ("linear", "llama3", "yarn")
_TABLE_CHUNK = 4096


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    scale: float  # YaRN's, on both queries and keys
    scaled_context: int  # how far the scaling is meant to reach

    @classmethod
    def from_config(cls, config: Any, head_dim: int) -> "Rope":
        # In transformers 5, rope_scaling is an alias of rope_parameters.
        parameters = getattr(config, "rope_scaling", None) or {}
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        if kind != "default" and kind not in _SCALED_TYPES:
            raise CheckpointError(
                f"rope type {kind!r} is not supported; supported: {', '.join(_SCALED_TYPES)}"
            )
        share = parameters.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", 1))
        if share not in (None, 1):
            raise CheckpointError(f"partial_rotary_factor={share} is not supported")

        if kind == "default":
            theta = parameters.get("rope_theta") or config.rope_theta
            steps = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu")
            return cls(1.0 / theta ** (steps / head_dim), 1.0, 0)
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"))
        original = parameters.get("original_max_position_embeddings")
        reach = (original or config.max_position_embeddings) * (parameters.get("factor") or 1)
        return cls(frequencies.float(), scale, int(reach))

    def table(self, positions: int) -> Tensor:
        """[positions, head_dim]: the cosines, then the sines."""
        frequencies = self.frequencies.numpy()
        table = np.empty((positions, 2 * len(frequencies)), np.float32)
        for start in range(0, positions, _TABLE_CHUNK):
            rows = table[start : start + _TABLE_CHUNK]
            # Angles are rounded to fp32, as in transformers, where the model was trained on them.
            steps = np.arange(start, start + len(rows), dtype=np.float32)
            angles = np.outer(steps, frequencies).astype(np.float64)
            rows[:] = np.hstack([np.cos(angles), np.sin(angles)]) * self.scale
        return torch.from_numpy(table)
