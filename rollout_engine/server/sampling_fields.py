"""The sampling fields of OpenAI's and vLLM's requests, as the engine's `SamplingParams`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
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


class Sampling:
    """The fields that all of vLLM's routes share. `max_tokens` and `logprobs` are left."""

    def __init__(self, fields: Fields) -> None:
        for name, neutral in _REFUSED.items():
            fields.refuse(name, *neutral)
        fields.ignore("spaces_between_special_tokens")  # the text has no special tokens
        self.keywords: dict[str, Any] = {}
        self._client_names: dict[str, str] = {}
        for name in _SAME_NAMES:
            self.set(name, fields.take(name))
        self.set("min_new_tokens", fields.take("min_tokens"), "min_tokens")
        self.set("seed", fields.take("seed", _seed))
        self.set("stop", None if (stop := fields.take("stop")) == "" else stop)
        self.set("logit_bias", fields.take("logit_bias", _logit_bias) or None)
        for name, (keyword, value) in _constraint(fields).items():
            self.set(keyword, value, name)

    def set(self, keyword: str, value: Any, client_name: str | None = None) -> None:
        if value is not None:
            self.keywords[keyword] = value
            self._client_names[keyword] = client_name or keyword

    def params(self) -> SamplingParams:
        with self.in_clients_words():
            return SamplingParams.from_keywords(self.keywords)

    def as_fields(self) -> dict[str, Any]:
        """Checked, and under the names that the token route's `sampling_params` has."""
        self.params()
        fields = dict(self.keywords)
        structured = {name: fields.pop(keyword, None) for name, keyword in _CONSTRAINTS.items()}
        renamed = {"min_tokens": fields.pop("min_new_tokens", None)}
        return fields | renamed | {"structured_outputs": structured}

    @contextmanager
    def in_clients_words(self) -> Iterator[None]:
        """An error calls a keyword what the client calls it."""
        try:
            yield
        except (ArgumentError, ArgumentTypeError) as error:
            names = dict(self._client_names)
            named = (names[word] for word in re.findall(r"\w+", str(error)) if word in names)
            param = next(named, None)
            # Once each, since the rest may quote the client's own text.
            message = re.sub(r"\w+", lambda word: names.pop(word[0], word[0]), str(error))
            raise ApiError(400, message, param) from None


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


def _constraint(fields: Fields) -> dict[str, tuple[str, Any]]:
    """At most one of the engine's `json_schema`, `regex` and `choice`, by the client's name."""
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
    return {name: asked[name] for name in given}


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
