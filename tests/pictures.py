"""Tiny vision models with their processors, pictures to show them, and transformers as the oracle.

The models need neither Pillow nor torchvision. The processors need both.
"""

from functools import cache

import numpy as np
import torch
import transformers
from tiny import make_tokenizer, needs_family
from transformers import AutoConfig, AutoModelForImageTextToText

from rollout_engine import RolloutEngine

SMOL = ("idefics3", "smolvlm")
QWEN = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5")
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IMAGE, VIDEO, START, END = range(258, 262)
NO_PLACEHOLDERS = {IMAGE: -100, VIDEO: -100}
"""A logit_bias, since transformers' forward pass fails on a placeholder that was sampled."""

_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\nSTRING{% for p in m['content'] %}"
    "{% if p['type'] == 'text' %}{{ p['text'] }}{% elif p['type'] == 'image' %}IMAGE"
    "{% elif p['type'] == 'video' %}VIDEO{% endif %}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_TEXT = {"vocab_size": 262, "hidden_size": 48, "intermediate_size": 77, "num_hidden_layers": 3}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_TEXT |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 21, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 48, "patch_size": 4}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_SMOL_TOWER = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 21}
_SMOL_TOWER |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 16}


def _rope(*sections):
    block = {"rope_type": "default", "mrope_section": list(sections)}
    return {"rope_scaling": block, "rope_theta": 50.0}  # small, so that every frequency matters


_QWEN3 = {"head_dim": 16} | _rope(4, 2, 2)
_SIZES = {
    **dict.fromkeys(SMOL, ({"model_type": "llama"}, _SMOL_TOWER)),
    "qwen2_5_vl": (_rope(1, 2, 3), _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (_QWEN3, _QWEN3_TOWER),
    "qwen3_vl_moe": (
        _QWEN3 | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19},
        _QWEN3_TOWER,
    ),
    "qwen3_5": (
        _rope(2, 1, 1)
        | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 11, "linear_value_head_dim": 19},
        _QWEN_TOWER | {"num_position_embeddings": 16},
    ),
}


def make_picture_model(kind, seed=0, **text_overrides):
    needs_family(kind)
    text, tower = _SIZES[kind]
    own = {"scale_factor": 2, "pad_token_id": 256}
    if kind not in SMOL:
        own = {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    config = AutoConfig.for_model(
        kind,
        text_config=_TEXT | text | text_overrides,
        vision_config=dict(tower),
        image_token_id=IMAGE,
        tie_word_embeddings=False,
        **own,
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.config.text_config._experts_implementation = "eager"
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = noise * 0.2 + ("norm" in name and "bias" not in name)
    return model


def make_picture_tokenizer(kind):
    """SmolVLM's template reads only lists of parts, as the published one does."""
    tokenizer, smol = make_tokenizer(), kind in SMOL
    tokenizer.add_tokens(_SMOL_TOKENS if smol else _QWEN_TOKENS, special_tokens=True)
    template = _TEMPLATE.replace(
        "STRING", "" if smol else "{{ m['content'] if m['content'] is string else '' }}"
    )
    for name in ("image", "video"):
        token = f"<{name}>" if smol else f"<|vision_start|><|{name}_pad|><|vision_end|>"
        template = template.replace(name.upper(), token)
    tokenizer.chat_template = template
    return tokenizer


def make_processor(kind):
    tokenizer = make_picture_tokenizer(kind)
    common = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if kind in SMOL:
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        if kind == "idefics3":
            images = transformers.Idefics3ImageProcessor(**sizes)
            return transformers.Idefics3Processor(images, image_seq_len=4, **common)
        return transformers.SmolVLMProcessor(
            image_processor=transformers.SmolVLMImageProcessor(**sizes),
            video_processor=transformers.SmolVLMVideoProcessor(**sizes),
            image_seq_len=4,
            **common,
        )
    sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    if kind == "qwen2_5_vl":
        videos = transformers.Qwen2VLVideoProcessor(**sizes)
        return transformers.Qwen2_5_VLProcessor(images, video_processor=videos, **common)
    videos = transformers.Qwen3VLVideoProcessor(**sizes)
    return transformers.Qwen3VLProcessor(images, video_processor=videos, **common)


shared_model, shared_processor = cache(make_picture_model), cache(make_processor)


def open_engine(kind, model=None, **options):
    """An engine, with its model and its processor. Tests share those, and must not change them."""
    model, processor = model or shared_model(kind), shared_processor(kind)
    return RolloutEngine.from_model(model, processor, device="cpu", **options), model, processor


def picture(seed=0, size=(40, 24)):
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def clip(seed=0, frames=4, size=(24, 16)):
    return [picture(1000 * seed + number, size) for number in range(frames)]


def chat(*parts, role="user"):
    """Strings, pictures, clips and whole parts, as one message."""

    def as_part(part):
        if isinstance(part, dict):
            return part
        kind = "text" if isinstance(part, str) else "video" if isinstance(part, list) else "image"
        return {"type": kind, kind: part}

    return [{"role": role, "content": list(map(as_part, parts))}]


def processed(processor, messages, **settings):
    """What transformers makes of a chat."""
    return processor.apply_chat_template(
        [dict(message) for message in messages],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=settings,
    )


@torch.no_grad()
def oracle_logprobs(model, inputs, completion):
    """Of each token of the completion, after the prompt that `processed` gave."""
    ids, inputs = torch.tensor([completion]), dict(inputs)
    tails = {"input_ids": ids, "attention_mask": ids * 0 + 1, "mm_token_type_ids": ids * 0}
    for name in tails.keys() & inputs.keys():
        inputs[name] = torch.cat([inputs[name], tails[name]], dim=1)
    logits = model(**inputs).logits[0, -len(completion) - 1 : -1]
    return logits.double().log_softmax(-1)[range(len(completion)), completion].tolist()


def error_against(model, inputs, group):
    assert group.prompt_ids == inputs["input_ids"][0].tolist()
    expected = [oracle_logprobs(model, inputs, rollout.token_ids) for rollout in group]
    found = [rollout.raw_logprobs for rollout in group]
    return np.abs(np.concatenate(expected) - np.concatenate(found)).max()
