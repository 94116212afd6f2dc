"""Chains of sums, a calculator that takes one step of them, and a model that has seen it used."""

import random
import re
from dataclasses import dataclass
from typing import Any

import torch
from tasks import Problem
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

Message = dict[str, Any]

EXPRESSION = {"type": "object", "properties": {"expression": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "calc", "parameters": EXPRESSION}}]

_TAGS = ("<end>", "<user>", "<assistant>", "<tool>", "<call>", "</call>")
_CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.arguments.expression }}</call>"
    "{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def call_of(expression: str) -> Message:
    function = {"name": "calc", "arguments": {"expression": expression}}
    return {"type": "function", "function": function}


_RESPONSE_TEMPLATE = {
    "start_anchor": "<assistant>",
    "fields": {
        "content": {"close": "<end>"},
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "transform": call_of("{content}"),
        },
    },
}


@dataclass(frozen=True)
class Recipe:
    width: int = 64
    steps: int = 500
    batch_size: int = 16
    learning_rate: float = 4e-3
    # The demonstrations are flawed, or the model would master the task and leave GRPO nothing.
    guess_rate: float = 0.25
    """The chance, before each step, that a guess is given as the answer."""
    slip_rate: float = 0.1
    """The chance that a step has the wrong sign."""


def chain(rng: random.Random) -> Problem:
    """Four numbers, as in "52+8-4+7". Every total is below 100."""
    terms = [rng.choice("+-") + str(rng.randint(1, 9)) for _ in range(3)]
    first = rng.randint(30, 69)
    text = f"{first}{''.join(terms)}"
    return Problem([{"role": "user", "content": text}], first + sum(map(int, terms)), text)


def calculate(expression: str) -> str:
    match = re.fullmatch(r"(\d+)([+-]\d+)", expression)
    total = int(match[1]) + int(match[2]) if match else -1
    return str(total) if 0 <= total < 100 else "error"


def demonstration(problem: Problem, recipe: Recipe, rng: random.Random) -> list[Message]:
    total, *terms = re.findall(r"[+-]?\d+", problem.calculation)
    chat: list[Message] = [{"role": "user", "content": problem.calculation}]
    for term in terms:
        if rng.random() < recipe.guess_rate:
            total = str(rng.randrange(100))
            break
        step = f"{total}{-int(term):+}" if rng.random() < recipe.slip_rate else total + term
        total = calculate(step)
        chat.append({"role": "assistant", "content": "", "tool_calls": [call_of(step)]})
        chat.append({"role": "tool", "content": total})
    return [*chat, {"role": "assistant", "content": f"={total}"}]


def new_tokenizer() -> Any:
    """Each number is one token, which makes it quick to learn to copy one."""
    vocabulary = (*_TAGS, *map(str, range(100)), *"+-=", "calc", "error")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "error"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.decoder = decoders.Fuse()
    words.add_special_tokens(list(_TAGS))
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="<end>",
        pad_token="<end>",
        chat_template=_CHAT_TEMPLATE,
        response_template=_RESPONSE_TEMPLATE,
    )


def imitating_model(tokenizer: Any, problems: list[Problem], recipe: Recipe, seed: int) -> Any:
    """A Llama of two layers, trained from scratch on a demonstration of each problem."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=recipe.width,
        intermediate_size=recipe.width * 2,
        num_hidden_layers=2,
        num_attention_heads=recipe.width // 16,
        max_position_embeddings=256,
        rope_theta=100.0,  # as the chats are short
        initializer_range=0.08,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    tags = tokenizer.convert_tokens_to_ids(["<assistant>", "<end>"])
    for step in range(recipe.steps):
        chats = [demonstration(each, recipe, rng) for each in problems[step :: recipe.steps]]
        rows = tokenizer.apply_chat_template(chats, tools=TOOLS)["input_ids"]
        ids = pad_sequence(list(map(torch.tensor, rows)), True, tokenizer.eos_token_id)
        # A reply runs from its tag to the next end token.
        places = torch.arange(ids.shape[1])
        opened, closed = ((places * (ids == tag)).cummax(1).values[:, :-1] for tag in tags)
        logits = model(ids[:, :-1], use_cache=False).logits
        cross_entropy(logits[opened > closed], ids[:, 1:][opened > closed]).backward()
        warm_up, decay = (step + 1) / 30, 4 * (1 - step / recipe.steps)
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * min(warm_up, 1, decay)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model
