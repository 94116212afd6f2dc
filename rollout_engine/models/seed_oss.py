"""Seed-OSS: Llama, with a setting of its own for the bias of the output projection."""

from dataclasses import replace
from typing import Any

from rollout_engine.models import llama
from rollout_engine.models.family import ModelFamily
from rollout_engine.models.spec import ModelSpec


def read_spec(config: Any) -> ModelSpec:
    return replace(llama.read_spec(config), output_bias=config.attention_out_bias)


FAMILY = ModelFamily(read_spec, llama.make_layer, since="4.56")
