"""Tiny random models, a byte-level tokenizer, and transformers as the oracle."""

import copy
import linecache
import signal
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import rollout_engine

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 2e-4
EOS = 256
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_RECURRENT = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 19,
}
_RECURRENT_EXPERTS = _RECURRENT | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 29}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
}
_LATENT = _GROUPED_EXPERTS | {
    "num_key_value_heads": 6,
    "q_lora_rank": 23,
    "kv_lora_rank": 27,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 13,
    "v_head_dim": 9,
}
FAMILY_SETTINGS = {
    "qwen3": {"head_dim": 18},
    "qwen3_moe": {"head_dim": 18} | _QWEN_EXPERTS,
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe_text": _RECURRENT_EXPERTS,
    "qwen3_next": _RECURRENT_EXPERTS,
    "glm4_moe": _GROUPED_EXPERTS | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT,
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1},
    "gemma3_text": {
        "head_dim": 18,
        "query_pre_attn_scalar": 25,
        "sliding_window": 21,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "smollm3": {"no_rope_layer_interval": 2},
}


def needs_family(kind):
    """The oldest supported transformers lacks most families. Another test checks its message."""
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {kind}")


def make_model(kind="llama", seed=0, dtype=torch.float32, **overrides):
    """No size fits a vector width, and no norm or bias keeps its neutral initial value."""
    needs_family(kind)
    settings = {
        "vocab_size": 258,
        "hidden_size": 60,
        "intermediate_size": 77,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    settings |= copy.deepcopy(FAMILY_SETTINGS.get(kind, {}))
    config = AutoConfig.for_model(kind, **settings | copy.deepcopy(overrides))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.config._experts_implementation = "eager"  # the default needs aligned sizes
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = (noise * 0.2 + ("norm" in name)).to(dtype)
        if name.endswith("A_log"):  # some heads forget at once, and some remember for pages
            parameter.data = torch.linspace(-5, 1, len(noise)).to(dtype)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = torch.randn(buffer.shape, generator=generator) * 0.2
    return model


def make_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|start|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
    )


def random_ids(length, seed=0, vocab_size=256):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocab_size, (length,), generator=generator).tolist()


def core_of(engine):
    """The one way in for tests that look inside an engine."""
    return engine._core


def drain(engine):
    """Steps until every submitted group is out, and returns them by ticket."""
    groups = {}
    while engine.busy:
        for group in engine.step():
            assert groups.setdefault(group.ticket, group) is group
    return groups


def without_versions(group):
    return [replace(rollout, versions=[]) for rollout in group]


def interrupted(function, *at_lines):
    """Runs `function` with a SIGINT at each of these counts of the package's lines.

    Returns how many lines it ran.
    """
    package, lines, due = rollout_engine.__path__[0], 0, sorted(filter(None, at_lines))

    def trace(frame, event, argument):
        nonlocal lines
        code = frame.f_code
        if not code.co_filename.startswith(package):
            return None
        # Tracing also stops where Python delivers no signal: on leaving a `with` block.
        source = linecache.getline(code.co_filename, frame.f_lineno).strip()
        if event == "line" and not source.startswith("with "):
            lines += 1
            # A later one waits for a call, since Python delivers none on a line without any.
            if due and lines >= due[0] and (len(due) == len(at_lines) or "(" in source):
                del due[0]
                signal.raise_signal(signal.SIGINT)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return lines


def lines_run(function):
    """A measure of the package's work in Python that does not depend on the machine."""
    package, lines = rollout_engine.__path__[0], 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace if frame.f_code.co_filename.startswith(package) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return lines


@torch.no_grad()
def oracle_logits(model, prompt, completion):
    """The logits from which each token of the completion was drawn."""
    return model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].double()


def picked(logprobs, tokens):
    return logprobs[range(len(tokens)), tokens].tolist()


def largest_error(model, group):
    """Of raw_logprobs against transformers in fp32."""
    model = model if model.dtype == torch.float32 else copy.deepcopy(model).float()
    errors = []
    for rollout in group:
        logprobs = oracle_logits(model, group.prompt_ids, rollout.token_ids).log_softmax(-1)
        expected = picked(logprobs, rollout.token_ids)
        errors += [abs(a - b) for a, b in zip(expected, rollout.raw_logprobs, strict=True)]
    return torch.tensor(errors).max().item()  # NaN if any is


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20
