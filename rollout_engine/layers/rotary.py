"""Rotary position embeddings with fixed frequencies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollout_engine.errors import CheckpointError
from rollout_engine.media import ROPE_AXES

# "dynamic" and "longrope" change frequencies as a sequence grows, which no cached key survives.
_SCALED_TYPES = ("linear", "llama3", "yarn")
_SETTINGS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "truncate"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    # M-RoPE has the plain rope's frequencies. Its family says whether it is interleaved.
    *("mrope_section", "mrope_interleaved"),
    # Published YaRN models have these, and are trained without them in transformers.
    *("finetuned", "attn_factor"),
}
_TABLE_CHUNK = 4096


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    scale: float  # YaRN's, on both queries and keys
    scaled_context: int  # how far the scaling is meant to reach

    @classmethod
    def unscaled(cls, theta: float, rotary_dim: int) -> "Rope":
        steps = torch.arange(0, rotary_dim, 2, dtype=torch.float32, device="cpu")
        return cls(1.0 / theta ** (steps / rotary_dim), 1.0, 0)

    @classmethod
    def from_config(
        cls, config: Any, head_dim: int, partial: bool = False, layer_type: str | None = None
    ) -> "Rope":
        """`partial` says whether the family's definition heeds a partial_rotary_factor."""
        # In transformers 5, rope_scaling is an alias of rope_parameters, and may have a block for
        # each type of layer.
        parameters = getattr(config, "rope_scaling", None) or {}
        of_layer = {"layer_type": layer_type} if layer_type in parameters else {}
        parameters = parameters.get(layer_type, parameters)
        kind = parameters.get("rope_type", parameters.get("type", "default"))
        kind = "default" if kind == "mrope" else kind  # Qwen2.5-VL's name for it
        if kind != "default" and kind not in _SCALED_TYPES:
            raise CheckpointError(
                f"rope type {kind!r} is not supported; supported: {', '.join(_SCALED_TYPES)}"
            )
        if unknown := {name for name, value in parameters.items() if value} - _SETTINGS:
            raise CheckpointError(f"the rope's setting {min(unknown)} is not supported")
        share = parameters.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", 1))
        rotary_dim = head_dim if share is None else int(head_dim * share)
        if rotary_dim != head_dim and not partial:
            raise CheckpointError(f"partial_rotary_factor={share} is not supported")
        if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
            raise CheckpointError(
                f"partial_rotary_factor={share} must leave an even number of a head's {head_dim} "
                "dimensions to rotate"
            )

        if kind == "default":
            return cls.unscaled(parameters.get("rope_theta") or config.rope_theta, rotary_dim)
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, torch.device("cpu"), **of_layer)
        original = parameters.get("original_max_position_embeddings")
        reach = (original or config.max_position_embeddings) * (parameters.get("factor") or 1)
        return cls(frequencies.float(), scale, int(reach))

    def table(self, positions: int) -> Tensor:
        """[positions, rotary_dim]: the cosines, then the sines."""
        frequencies = self.frequencies.numpy()
        table = np.empty((positions, 2 * len(frequencies)), np.float32)
        for start in range(0, positions, _TABLE_CHUNK):
            rows = table[start : start + _TABLE_CHUNK]
            # Angles are rounded to fp32, as in transformers, where the model was trained on them.
            steps = np.arange(start, start + len(rows), dtype=np.float32)
            angles = np.outer(steps, frequencies).astype(np.float64)
            rows[:] = np.hstack([np.cos(angles), np.sin(angles)]) * self.scale
        return torch.from_numpy(table)


def sectioned_axes(config: Any, frequencies: int, default: Sequence[int]) -> tuple[int, ...]:
    """M-RoPE's axis for each frequency, as in Qwen2.5-VL: a run of them for each axis."""
    sections = _mrope_sections(config, default)
    if sum(sections) != frequencies:
        raise CheckpointError(f"mrope_section={sections} must add up to {frequencies} frequencies")
    return tuple(axis for axis, size in enumerate(sections) for _ in range(size))


def interleaved_axes(config: Any, frequencies: int, default: Sequence[int]) -> tuple[int, ...]:
    """As in Qwen3-VL: the axes take turns, and time takes the turns that the others leave."""
    sections = _mrope_sections(config, default)
    turns = (divmod(frequency, ROPE_AXES) for frequency in range(frequencies))
    return tuple(axis if turn < sections[axis] else 0 for turn, axis in turns)


def _mrope_sections(config: Any, default: Sequence[int]) -> list[int]:
    sections = list((getattr(config, "rope_scaling", None) or {}).get("mrope_section") or default)
    if len(sections) != ROPE_AXES or not all(isinstance(n, int) and n >= 0 for n in sections):
        raise CheckpointError(f"mrope_section={sections} must be {ROPE_AXES} counts")
    return sections
