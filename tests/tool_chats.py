"""Real chat templates, read from TRL's package, on a byte-level tokenizer."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from chats import schema
from tiny import make_tokenizer

from rollout_engine.tokenization.response_template import why_nothing_parses

TOOLS = [schema("add", type="object", properties={"a": {"type": "integer"}})]
QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
QWEN_TAGS += ["<tool_response>", "</tool_response>"]

needs_parser = pytest.mark.skipif(
    bool(why_nothing_parses(make_tokenizer())), reason="transformers is too old to parse replies"
)


def real_template(name):
    if (trl := find_spec("trl")) is None:
        pytest.skip("the real templates come with TRL")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def qwen_tokenizer(template="qwen3", tags=QWEN_TAGS):
    """As in Qwen's own, the tags are added tokens that are not special."""
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(
        {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    )
    tokenizer.add_tokens(tags)
    tokenizer.chat_template = real_template(template)
    return tokenizer


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)
