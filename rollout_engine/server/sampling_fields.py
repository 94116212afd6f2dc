"""The sampling fields of OpenAI's and vLLM's requests, as the engine's `SamplingParams`."""

import re
from collections.abc import Mapping
from typing import Any

from rollout_engine.config import MAX_SEED, SamplingParams
from rollout_engine.errors import ArgumentError, ArgumentTypeError
from rollout_engine.server.errors import ApiError, bad_field
from rollout_engine.server.fields import Fields, mapping, text
from rollout_engine.validation import boolean, choice, integer

MAX_TOKENS = 2**63 - 1

_SAME_NAMES = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "stop_token_ids",
    "ignore_eos",
    "allowed_token_ids",
    "first_index",
)
# Each with the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "vllm_xargs": ({},),
    "kv_transfer_params": ({},),
}
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choice"}
_ANY_OBJECT = {"type": "object"}
_CLIENT_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}


def sampling_keywords(fields: Fields) -> dict[str, Any]:
    """Takes the fields that all of vLLM's routes share. `max_tokens` and `logprobs` are left."""
    for name, neutral in _REFUSED.items():
        fields.refuse(name, *neutral)
    fields.ignore("spaces_between_special_tokens")  # the text has no special tokens
    keywords = {name: fields.take(name) for name in _SAME_NAMES}
    keywords["min_new_tokens"] = fields.take("min_tokens")
    keywords["seed"] = fields.take("seed", _seed)
    keywords["stop"] = None if (stop := fields.take("stop")) == "" else stop
    keywords["logit_bias"] = fields.take("logit_bias", _logit_bias) or None
    keywords |= _constraint(fields)
    return {name: value for name, value in keywords.items() if value is not None}


def sampling_params(
    keywords: Mapping[str, Any], client_names: Mapping[str, str] = _CLIENT_NAMES
) -> SamplingParams:
    """An error calls a keyword what the client calls it."""
    try:
        return SamplingParams.from_keywords(keywords)
    except (ArgumentError, ArgumentTypeError) as error:
        named = [word for word in re.findall(r"\w+", str(error)) if word in keywords]
        message = re.sub(r"\w+", lambda word: client_names.get(word[0], word[0]), str(error))
        raise ApiError(
            400, message, client_names.get(named[0], named[0]) if named else None
        ) from None


def _seed(name: str, value: Any) -> int | None:
    """Clients send signed seeds, and -1 is vLLM's way to give none."""
    seed = integer(name, value, -(2**63), MAX_SEED)
    return None if seed == -1 else seed & MAX_SEED


def _logit_bias(name: str, value: Any) -> dict[int, Any]:
    """The keys of a JSON object are strings."""
    for key in mapping(name, value):
        if not re.fullmatch(r"[0-9]{1,10}", key):
            raise ArgumentError(f"each key of {name} must be a token id, got {key[:40]!r}")
    return {int(key): bias for key, bias in value.items()}


def _constraint(fields: Fields) -> dict[str, Any]:
    """At most one of the engine's `json_schema`, `regex` and `choice`."""
    structured = fields.nested("structured_outputs")
    asked: dict[str, tuple[str, Any]] = {}
    for name, keyword in _CONSTRAINTS.items():
        asked[structured.full_name(name)] = keyword, structured.take(name)
        asked[fields.full_name(f"guided_{name}")] = keyword, fields.take(f"guided_{name}")
    if structured.take("json_object", boolean):
        asked[structured.full_name("json_object")] = "json_schema", _ANY_OBJECT
    asked["response_format"] = "json_schema", _response_schema(fields)
    for name in ("grammar", "structural_tag", "whitespace_pattern"):
        structured.refuse(name)
    for name in ("disable_any_whitespace", "disable_additional_properties"):
        structured.refuse(name, False)
    structured.ignore("disable_fallback")  # there is one back end for grammars
    given = [name for name, (_, value) in asked.items() if value is not None]
    if len(given) > 1:
        raise bad_field(given[1], f"cannot be combined with {given[0]}")
    return dict(asked[name] for name in given)


def _response_schema(fields: Fields) -> Any:
    response_format = fields.nested("response_format")
    kind = response_format.take("type", choice, ("text", "json_object", "json_schema"))
    if kind != "json_schema":
        return _ANY_OBJECT if kind == "json_object" else None
    described = response_format.nested("json_schema")
    described.take("name", text)
    described.take("description", text)
    described.take("strict", boolean)  # a schema is always enforced
    return described.require("schema", mapping)
