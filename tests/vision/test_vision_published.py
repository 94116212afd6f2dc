"""Tiny models in the layouts in which Qwen has published its vision models."""

import json

import pytest
import torch
from pictures import (
    NO_PLACEHOLDERS,
    chat,
    error_against,
    make_picture_model,
    picture,
    processed,
    shared_processor,
)
from published import edit_config
from safetensors.torch import save_file
from tiny import TOLERANCE

from rollout_engine import RolloutEngine
from rollout_engine.kernels import fp8
from rollout_engine.kernels.quantised import BLOCKS

SAMPLING = {"n": 2, "max_new_tokens": 4, "seed": 0, "logit_bias": NO_PLACEHOLDERS}
PROMPT = chat(picture(), "What is it?")


def saved(folder, model, tensors):
    model.config.save_pretrained(folder)
    shared_processor(model.config.model_type).save_pretrained(folder)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def error_of(engine, model):
    inputs = processed(shared_processor(model.config.model_type), PROMPT)
    return error_against(model, inputs, engine.generate_group(PROMPT, **SAMPLING))


def test_qwen2_5_vl_with_a_flat_config_and_its_old_names(tmp_path):
    model = make_picture_model("qwen2_5_vl")
    tensors = {
        name.replace("model.visual", "visual").replace("model.language_model", "model"): tensor
        for name, tensor in model.state_dict().items()
    }
    nested = json.loads((saved(tmp_path, model, tensors) / "config.json").read_text())
    text = nested.pop("text_config")
    sizes = [name for name in text if name.startswith("num_") or name.endswith("_size")]
    flat = nested | {name: text[name] for name in (*sizes, "rms_norm_eps", "hidden_act")}
    flat |= {"rope_theta": 50.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}}
    flat |= {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 2}
    flat |= {"vision_token_id": 257, "max_position_embeddings": 1024, "attention_dropout": 0.0}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert error_of(RolloutEngine.from_pretrained(tmp_path), model) < TOLERANCE


@pytest.mark.parametrize("in_fp8", [False, True])
def test_qwen3_vl_with_its_experts_transposed(in_fp8, tmp_path):
    model = make_picture_model("qwen3_vl_moe", moe_intermediate_size=256)
    published = model.state_dict()
    for name, tensor in model.state_dict().items():
        packed = ".experts." in name
        if in_fp8 and "language_model" in name and "_proj" in name:
            each = [fp8.quantise(matrix, BLOCKS) for matrix in (tensor if packed else [tensor])]
            tensor.copy_(torch.stack([own.dequantise() for own in each]).squeeze(0))
            published[name] = torch.stack([own.codes for own in each]).squeeze(0)
            published[f"{name}_scale_inv"] = torch.stack([own.scales for own in each]).squeeze(0)
    published = {n: t.transpose(1, 2) if ".experts." in n else t for n, t in published.items()}
    saved(tmp_path, model, published)
    if in_fp8:
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
        settings |= {"weight_block_size": [128, 128], "ignored_layers": ["model.visual.merger"]}
        edit_config(tmp_path, quantization_config=settings)
    engine = RolloutEngine.from_pretrained(tmp_path, dtype="float32")
    assert error_of(engine, model) < TOLERANCE
    engine.update_weights(make_picture_model("qwen3_vl_moe", 1, moe_intermediate_size=256))
    engine.update_weights(published.items())
    assert error_of(engine, model) < TOLERANCE
