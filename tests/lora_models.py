"""Tiny PEFT models whose adapters have been trained a little."""

import torch
from peft import LoraConfig, get_peft_model
from tiny import make_model


def adapted(kind="qwen2", seed=0, r=4, dtype=torch.float32, sizes=None, size=0.1, **settings):
    """Every seed gives another adapter for the same base."""
    settings = {"lora_alpha": 7, "target_modules": "all-linear"} | settings
    model = get_peft_model(
        make_model(kind, dtype=dtype, **sizes or {}), LoraConfig(r=r, **settings)
    ).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = size * torch.randn(parameter.shape, generator=generator)
        elif "modules_to_save" in name:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model
