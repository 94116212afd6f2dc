"""Tiny PEFT models whose adapters have been trained a little."""

import torch
from peft import LoraConfig, get_peft_model
from tiny import make_model


def adapted(kind="qwen2", dtype=torch.float32, sizes=None, **settings):
    """Every seed gives another adapter for the same base."""
    return with_adapter(make_model(kind, dtype=dtype, **sizes or {}), **settings)


def with_adapter(base, seed=0, r=4, size=0.1, **settings):
    settings = {"lora_alpha": 7, "target_modules": "all-linear"} | settings
    model = get_peft_model(base, LoraConfig(r=r, **settings)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = size * torch.randn(parameter.shape, generator=generator)
        elif "modules_to_save" in name:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model
