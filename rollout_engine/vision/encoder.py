"""Runs transformers' tower on weights that the caller holds: the engine's, or a trainer's."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from rollout_engine.kernels.lora import AdapterFactors, Factors
from rollout_engine.models.vision import VisionConfig
from rollout_engine.vision.content import Content, Piece
from rollout_engine.vision.cpu_operations import CpuOperations
from rollout_engine.vision.torch_defaults import plain_torch


class TowerEncoder:
    """It holds no weights. Each piece has a pass of its own, so no batch can change its bits.

    One thread may use it at a time. Gradients reach the weights and the factors if they are on.
    """

    def __init__(self, vision: VisionConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        with torch.inference_mode(False), plain_torch(device.type):
            self._modules = _Tower(vision, device)

    def encode(
        self, content: Content, weights: Mapping[str, Tensor], factors: AdapterFactors
    ) -> Tensor:
        """[placeholders, levels, hidden]. `weights` have the names of `VisionConfig.shapes`."""
        weights = {name: weight.to(self.device, self.dtype) for name, weight in weights.items()}
        return torch.cat([self.encode_piece(piece, weights, factors) for piece in content.pieces()])

    def encode_piece(
        self, piece: Piece, weights: Mapping[str, Tensor], factors: AdapterFactors
    ) -> Tensor:
        """The weights must have its device and type."""
        values = piece.pixel_values.to(self.device, self.dtype).contiguous()
        with ExitStack() as stack:
            for name, own in factors.items():
                linear = self._modules.get_submodule(name.removesuffix(".weight"))
                stack.enter_context(linear.register_forward_hook(partial(_add_adapter, own)))
            stack.enter_context(plain_torch(self.device.type))
            stack.enter_context(CpuOperations() if self.device.type == "cpu" else nullcontext())
            arguments = values, piece.layout.to(self.device)
            features: Tensor = functional_call(self._modules, dict(weights), arguments)
        return features


class _Tower(nn.Module):
    """transformers' modules, with parameters on the meta device."""

    def __init__(self, vision: VisionConfig, device: torch.device) -> None:
        super().__init__()
        self._vision, whole = vision, vision.empty_model()
        parts: Any = nn.ModuleDict({name: getattr(whole, name) for name in vision.tower_modules})
        self.model = parts
        for module in self.model.modules():
            if list(module.buffers(recurse=False)):  # the rope's frequencies, which no file has
                module.to_empty(device=device, recurse=False).float()
                parts.visual._init_weights(module)

    def forward(self, values: Tensor, layout: Tensor) -> Tensor:
        if not self._vision.tiled:
            output = self.model.visual(values, grid_thw=layout[None], return_dict=True)
            deepstack = output.deepstack_features if self._vision.levels > 1 else []
            return torch.stack([output.pooler_output, *deepstack], dim=1)
        patches = patch_mask(layout, self._vision.config.vision_config.patch_size)
        output = self.model.vision_model(values[None], patches[None], return_dict=True)
        features: Tensor = self.model.connector(output.last_hidden_state)
        return features[0, :, None]


def patch_mask(pixel_mask: Tensor, side: int) -> Tensor:
    """The patches of a tile that have a pixel that counts."""
    return pixel_mask.unfold(0, side, side).unfold(1, side, side).flatten(2).any(dim=2)


def _add_adapter(factors: Factors, linear: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    """As PEFT does with its adapters in fp32."""
    a, b = (factor.to(y.device, torch.float32).contiguous() for factor in factors[:2])
    change = functional.linear(functional.linear(inputs[0].float(), a), b) * factors.scale
    return (y + change).to(y.dtype)
