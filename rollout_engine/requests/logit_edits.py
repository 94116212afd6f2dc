"""The keywords that bias, ban and constrain tokens, checked against the model."""

from functools import lru_cache

import numpy as np

from rollout_engine.config import CONSTRAINTS, SamplingParams
from rollout_engine.errors import ArgumentError, needing_extra
from rollout_engine.sampling import grammar_text
from rollout_engine.sampling.bitmask import Bitmask, bitmask_of
from rollout_engine.sampling.constraint import Constraint
from rollout_engine.sampling.metadata import LogitBias
from rollout_engine.scheduler.sequence import NEVER
from rollout_engine.tokenization.prompts import checked_ids
from rollout_engine.tokenization.vocabulary import Vocabulary

_LONGEST_REASON = 1000  # llguidance quotes the grammar, which may be large


def logit_bias(params: SamplingParams, vocabulary: Vocabulary) -> LogitBias | None:
    if not (bias := params.logit_bias):
        return None
    tokens = checked_ids("logit_bias", list(bias), vocabulary)
    return _shared_bias(tokens.tobytes(), np.fromiter(bias.values(), np.float32).tobytes())


@lru_cache(maxsize=16)
def _shared_bias(tokens: bytes, values: bytes) -> LogitBias:
    """Separate calls with one bias get one object, which a step then sends to a GPU once."""
    return LogitBias(
        np.frombuffer(tokens, np.int32).copy(), np.frombuffer(values, np.float32).copy()
    )


def fixed_bitmasks(
    params: SamplingParams, vocabulary: Vocabulary, stop_ids: frozenset[int]
) -> tuple[Bitmask | None, Bitmask | None]:
    """What is allowed below `min_new_tokens`, and from there on. None bans nothing."""
    holds_back = bool(params.min_new_tokens and stop_ids)
    if not (holds_back or params.allowed_token_ids):
        return None, None
    allowed = _allowed(params, vocabulary)
    early = allowed & ~bitmask_of(stop_ids, vocabulary.size) if holds_back else allowed
    if not early.any():
        raise ArgumentError(
            "min_new_tokens cannot be met: every token that is allowed is in stop_token_ids"
        )
    return early, allowed if params.allowed_token_ids else None


def constraint_of(
    params: SamplingParams, vocabulary: Vocabulary, stop_ids: frozenset[int]
) -> Constraint | None:
    keyword = next((name for name in CONSTRAINTS if getattr(params, name) is not None), None)
    if keyword is None:
        return None
    tokenizer, size = vocabulary.tokenizer, vocabulary.size
    if not getattr(tokenizer, "is_fast", False) or tokenizer.eos_token_id not in vocabulary.eos_ids:
        raise ArgumentError(f"{keyword} needs a fast tokenizer that has an end-of-sequence token")
    # Another stop id has text, which must fit the grammar like any other.
    silent = stop_ids & (vocabulary.eos_ids | vocabulary.silent_ids)
    wanted_ends = silent.intersection(params.allowed_token_ids or silent)
    end_ids = wanted_ends or silent or vocabulary.eos_ids
    continuing = _allowed(params, vocabulary) & ~bitmask_of(silent | vocabulary.eos_ids, size)
    try:
        with needing_extra("serve", keyword):
            constraint = Constraint(
                keyword,
                vocabulary,
                _grammar(params),
                continuing,
                end_ids,
                bitmask_of(end_ids, size),
                params.min_new_tokens if wanted_ends else NEVER,
            )
            _check(constraint, list(params.prefix))
    except ArgumentError:
        raise
    except ValueError as error:  # also from llguidance, for a tokenizer that it cannot read
        raise ArgumentError(f"{keyword} cannot be used: {error}") from None
    return constraint


def _allowed(params: SamplingParams, vocabulary: Vocabulary) -> Bitmask:
    size, listed = vocabulary.size, params.allowed_token_ids
    ids = checked_ids("allowed_token_ids", listed, vocabulary) if listed else np.arange(size)
    allowed = bitmask_of(ids, size) & ~bitmask_of(vocabulary.unknown_ids, size)
    if not allowed.any():
        raise ArgumentError("the tokenizer has a token for none of the allowed_token_ids")
    return allowed


def _grammar(params: SamplingParams) -> str:
    if isinstance(params.json_schema, str):
        text = grammar_text.json_schema_grammar(params.json_schema)
    elif params.regex is not None:
        text = grammar_text.regex_grammar(params.regex)
    else:
        text = grammar_text.choice_grammar(params.choice or ())
    # The tokenizer's own way to write a piece of text may need a token that is not allowed.
    return grammar_text.without_forcing(text) if params.allowed_token_ids else text


def _check(constraint: Constraint, prefix: list[int]) -> None:
    keyword = constraint.keyword
    if reason := constraint.obstacle([]):
        raise ArgumentError(f"{keyword} cannot be used: {reason[:_LONGEST_REASON]}")
    if prefix and prefix[-1] in constraint.end_ids:  # which llguidance may not know as an end
        prefix = prefix[:-1]
    if prefix and constraint.obstacle(prefix):
        raise ArgumentError(f"prefix is not the start of a text that {keyword} allows")
