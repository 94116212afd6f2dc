"""Text, chats and ids, all to checked ids."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout_engine.errors import ArgumentError
from rollout_engine.kernels.layout import Ints
from rollout_engine.requests.vocabulary import Vocabulary
from rollout_engine.validation import is_list, wrong_type

TokenIds: TypeAlias = Sequence[int] | NDArray[Any] | Tensor
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | TokenIds

# Text this much longer than the context is refused unread: tokenising it could take minutes.
MAX_CHARACTERS_PER_TOKEN = 64


def encode_prompt(prompt: Any, vocabulary: Vocabulary, context: int) -> Ints:
    if isinstance(prompt, Mapping) and "input_ids" in prompt:
        prompt = prompt["input_ids"]  # a tokenizer's whole result
    if not isinstance(prompt, str) and (not is_list(prompt) or isinstance(prompt, set | frozenset)):
        raise wrong_type("a prompt", "a string, a list of chat messages or token ids", prompt)
    prompt = unbatched(prompt)
    if len(prompt) == 0:
        raise ArgumentError("the prompt is empty")
    if isinstance(prompt, str):
        prompt = encode_text(prompt, vocabulary, context, add_special_tokens=True)
    elif not isinstance(prompt, Tensor) and isinstance(next(iter(prompt)), Mapping):
        text = _render_chat(list(prompt), vocabulary, context)
        prompt = encode_text(text, vocabulary, context, add_special_tokens=False)
    if len(prompt) == 0:
        raise ArgumentError("the prompt is empty once tokenised")
    if len(prompt) >= context:
        raise ArgumentError(
            f"its {len(prompt)} tokens leave no room in the context of {context} (max_model_len)"
        )
    return checked_ids("the prompt", prompt, vocabulary)


def unbatched(ids: Any) -> Any:
    """The row of a batch of one, as a tokenizer returns it. Anything else stays as it is."""
    return ids[0] if getattr(ids, "ndim", 1) == 2 and len(ids) == 1 else ids


def checked_ids(name: str, values: Any, vocabulary: Vocabulary) -> Ints:
    try:
        ids = np.asarray(values.tolist() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError):
        raise wrong_type(name, "a flat list of integer token ids", values) from None
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise wrong_type(name, "a flat list of integer token ids", values)
    outside = ids[(ids < 0) | (ids >= vocabulary.size)]
    if len(outside):
        raise ArgumentError(
            f"token id {outside[0]} in {name} is out of range: "
            f"the vocabulary has {vocabulary.size} ids"
        )
    return ids.astype(np.int32)


def _tokenizer(vocabulary: Vocabulary) -> Any:
    if vocabulary.tokenizer is None:
        raise ArgumentError("text needs a tokenizer, and this engine has none; pass token ids")
    return vocabulary.tokenizer


def _check_characters(count: int, context: int) -> None:
    if count > (limit := MAX_CHARACTERS_PER_TOKEN * context):
        raise ArgumentError(
            f"its {count:,} characters exceed the limit of {limit:,} "
            f"({MAX_CHARACTERS_PER_TOKEN} for each token of the context of {context})"
        )


def encode_text(text: str, vocabulary: Vocabulary, context: int, add_special_tokens: bool) -> Any:
    _check_characters(len(text), context)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the text has a lone surrogate at character {error.start}") from None
    encoded = _tokenizer(vocabulary)(text, add_special_tokens=add_special_tokens, verbose=False)
    return encoded["input_ids"]


def _render_chat(messages: list[Any], vocabulary: Vocabulary, context: int) -> str:
    tokenizer = _tokenizer(vocabulary)
    for number, message in enumerate(messages):
        # Templates render a missing field as nothing, which would pass for a prompt.
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise wrong_type(f"message {number}", "a mapping with a 'role'", message)
        if message.get("content") is None and not message.get("tool_calls"):
            raise ArgumentError(f"message {number} has no 'content'")
    contents = (message.get("content") for message in messages)
    _check_characters(sum(len(text) for text in contents if isinstance(text, str)), context)
    if not tokenizer.chat_template:
        raise ArgumentError("the tokenizer has no chat template; pass text or token ids")
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise ArgumentError(f"the chat template refused the messages: {error}") from error
    return str(text)
