"""`json_schema`, `regex` and `choice`, against `re`, jsonschema and transformers' logits."""

import json
import os
import re
import subprocess
import sys
from unittest.mock import patch

import jsonschema
import pytest
import torch
from tiny import EOS, SMOLLM2, TOLERANCE, drain, make_model, make_tokenizer, oracle_logits
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollout_engine import (
    ArgumentError,
    ArgumentTypeError,
    ConstraintError,
    RolloutEngine,
    SamplingParams,
)
from rollout_engine.sampling import grammar
from rollout_engine.sampling.grammar import Matcher

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "größe": {"enum": ["red apple", "red apricot", None]},
        "marks": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "maxItems": 3,
        },
    },
    "required": ["name", "größe", "marks"],
    "additionalProperties": False,
}
CALL = {"n": 6, "max_new_tokens": 120, "seed": 0}


@pytest.fixture(scope="module")
def real_parts():
    """Its tokens have many characters, and it has added ones that are not special, as Qwen's."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(["<think>", "</think>"])
    return make_model(vocab_size=49_200, hidden_size=24), tokenizer


@pytest.fixture(scope="module")
def real(real_parts):
    return RolloutEngine.from_model(*real_parts, speculation="off")


def ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def test_texts_fit_their_schema(real):
    group = real.generate_group("Hi", json_schema=SCHEMA, **CALL)
    for rollout in group:
        jsonschema.validate(value := json.loads(rollout.text), SCHEMA)
        assert list(value) == list(SCHEMA["properties"]) and rollout.finish_reason == "stop"
    assert len({rollout.text for rollout in group}) == len(group)
    assert real.generate_group("Hi", json_schema=json.dumps(SCHEMA, indent=2), **CALL) == group


@pytest.mark.parametrize(
    "regex",
    [
        r"^\d{3}-[\d.]{2}$",
        "a/b\n(é|😀)+?!",
        r"<think>[a-z ]{3,9}</think> It is \d",
        r"spelled: <\|im_end\|>\.",
    ],
)
def test_texts_fit_their_regex(real, regex):
    for rollout in real.generate_group("Hi", regex=regex, **CALL):
        assert re.fullmatch(regex, rollout.text, re.ASCII)
        assert rollout.token_ids[-1] == real.tokenizer.eos_token_id


def test_forced_text_has_the_tokenizers_own_tokens(real):
    text = "<think>The answer is 42.</think>"
    [rollout] = real.generate_group("Hi", choice=[text], max_new_tokens=20)
    assert rollout.token_ids[:-1] == ids(real.tokenizer, text) and set(rollout.logprobs) == {0}


def test_choices_are_plain_text(real):
    strings = ["", "a.*", 'say "x"\\', "é😀\x7f\n", "a"]
    group = real.generate_group("Hi", choice=strings, **CALL | {"n": 200, "temperature": 50})
    assert {rollout.text for rollout in group} == set(strings)
    many = [f"item {number}" for number in range(20_000)]
    assert real.generate_group("Hi", choice=many, max_new_tokens=20)[0].text in many


def test_a_sentencepiece_tokenizer():
    words = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "n", "o", "no", "▁no"]
    vocabulary = {word: token for token, word in enumerate(words)}
    backend = Tokenizer(models.BPE(vocabulary, [("n", "o"), ("▁", "no")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    engine = RolloutEngine.from_model(make_model(vocab_size=len(words)), tokenizer)
    group = engine.generate_group("no", regex="no no(é| no)", **CALL | {"n": 30, "temperature": 9})
    assert {rollout.text for rollout in group} == {"no noé", "no no no"}


def test_logprobs_are_renormalised_over_what_is_allowed(model, tokenizer, backend):
    engine = RolloutEngine.from_model(model, tokenizer, backend=backend)
    letters, digits = ids(tokenizer, "abcd"), ids(tokenizer, "0123456789")
    allowed = [letters, ids(tokenizer, "="), digits, [*digits, EOS], [EOS]]
    group = engine.generate_group(
        [1, 2], regex=r"[a-d]=\d\d?", temperature=1.5, sampling_mask=True, **CALL | {"n": 30}
    )
    assert {len(rollout.token_ids) for rollout in group} == {4, 5}
    for rollout in group:
        logits = oracle_logits(model, [1, 2], rollout.token_ids)
        for place, token in enumerate(rollout.token_ids):
            tempered = logits[place] / 1.5
            expected = float(tempered[token] - torch.logsumexp(tempered[allowed[place]], 0))
            assert rollout.logprobs[place] == pytest.approx(expected, abs=TOLERANCE)
            assert rollout.sampling_mask[place] == allowed[place]
            unmasked = float(tempered.log_softmax(0)[token])
            assert rollout.tempered_logprobs[place] == pytest.approx(unmasked, abs=TOLERANCE)


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_preemption_and_other_prompts_change_nothing(real, real_parts, overlap):
    options = {"speculation": "always", "kv_cache_tokens": 160, "async_scheduling": overlap}
    tight = RolloutEngine.from_model(*real_parts, chunk_tokens=1, **options)
    keywords = CALL | {"json_schema": [SCHEMA, None, None], "regex": [None, None, "[a-f ]{40}"]}
    keywords |= {"max_new_tokens": 50, "min_new_tokens": 3}
    for temperature in (1, 0.9):  # then the first call's rollouts are drafts that go wrong
        calls = [
            engine.generate_groups(["a", "b", "c"], temperature=temperature, **keywords)
            for engine in (real, tight)
        ]
        assert calls[0] == calls[1]
    stats = tight.stats()
    assert stats.preemptions and 0 < stats.accepted_tokens < stats.drafted_tokens


def test_forced_tokens_take_no_steps_of_their_own(engine):
    text = "This sentence leaves no choice at all"
    [rollout] = engine.generate_group([1], regex=f"[ab]{text}[cd]{text}", max_new_tokens=99)
    assert len(rollout.token_ids) == 2 * len(text) + 3 and engine.stats().forward_steps == 3


def test_a_rollout_resumes_from_any_prefix(real):
    [whole] = real.generate_group("Hi", json_schema=SCHEMA, **CALL | {"n": 1})
    for cut in range(len(whole.token_ids) + 1):
        [rest] = real.generate_group(
            "Hi", json_schema=SCHEMA, prefix=whole.token_ids[:cut], **CALL | {"n": 1}
        )
        assert (rest.token_ids, rest.logprobs) == (whole.token_ids[cut:], whole.logprobs[cut:])


def test_a_saved_state_keeps_constraints_biases_and_entropies(model, tokenizer, engine, tmp_path):
    keywords = CALL | {"json_schema": SCHEMA, "logit_bias": {70: 3}, "entropy": True}
    keywords["allowed_token_ids"] = range(EOS + 1)
    old = RolloutEngine.from_model(model, tokenizer, speculation="off")
    ticket = old.submit([1, 2], **keywords)
    for _ in range(12):
        old.step()
    old.save_state(tmp_path / "state")
    engine.load_state(tmp_path / "state")
    assert drain(engine)[ticket] == engine.generate_group([1, 2], **keywords)


def test_lenience_keeps_only_what_was_sampled_under_the_same_constraint(engine):
    keywords = {"max_new_tokens": 9, "seed": 0, "lenience": float("inf")}
    calls = [
        engine.generate_group([1], regex=r, **keywords) for r in ("[ab]{9}", *["[a-c]{9}"] * 2)
    ]
    assert [group[0].reused_tokens for group in calls] == [0, 0, 9]


@pytest.mark.parametrize(
    ("keywords", "lengths"),
    [
        ({}, {1, 2, 3, 4}),
        ({"min_new_tokens": 3}, {3, 4}),
        ({"min_new_tokens": 9}, {4}),
        ({"ignore_eos": True}, {4}),
        ({"allowed_token_ids": range(256)}, {4}),
        ({"ignore_eos": True, "stop_token_ids": [257]}, {1, 2, 3, 4}),
    ],
    ids=str,
)
def test_where_a_constrained_rollout_ends(engine, keywords, lengths):
    group = engine.generate_group(
        [1], regex="[ab]{1,4}", temperature=99, **CALL | {"n": 60}, **keywords
    )
    assert {len(rollout.text) for rollout in group} == lengths
    ends = {(rollout.token_ids[-1], rollout.finish_reason) for rollout in group}
    assert ends == {(keywords.get("stop_token_ids", [EOS])[0], "stop")}


def test_allowed_ids_may_spell_forced_text_in_another_way(real):
    letters = [token for letter in "helo" for token in ids(real.tokenizer, letter)]
    [rollout] = real.generate_group("Hi", choice=["hello"], allowed_token_ids=letters)
    assert (rollout.text, len(rollout.token_ids)) == ("hello", 6)


def test_other_rollouts_cannot_fill_a_grammars_lexer(engine, monkeypatch):
    keywords = CALL | {"regex": "[ab]*a[ab]{12}", "max_new_tokens": 60, "ignore_eos": True}
    expected = engine.generate_group([1], **keywords | {"n": 30})
    # That is enough states for any one step, and too few for the whole group.
    monkeypatch.setitem(grammar._PARSER_LIMITS, "max_lexer_states", 300)
    keywords["regex"] += "()"  # so that it is compiled again
    with patch.object(Matcher, "start_over", autospec=True, side_effect=Matcher.start_over) as spy:
        assert engine.generate_group([1], **keywords | {"n": 30}) == expected and spy.called


def test_an_object_with_the_most_properties(engine):
    properties = {f"p{number}": {"type": "null"} for number in range(2000)}
    schema = {"type": "object", "properties": properties, "required": ["p1999"]}
    [rollout] = engine.generate_group([1], json_schema=schema, max_new_tokens=12, seed=0)
    assert rollout.text.startswith('{"p')


def test_a_dead_end_fails_its_own_call_alone(engine, tokenizer):
    ticket = engine.submit([1], regex="[a-z]{30}", **CALL)
    with pytest.raises(ConstraintError, match="regex lets no token follow the first 2 of rollout"):
        engine.generate_group([2], regex="abx", allowed_token_ids=ids(tokenizer, "ab"))
    assert drain(engine)[ticket] == engine.generate_group([1], regex="[a-z]{30}", **CALL)
    assert engine.stats().kv_tokens_in_use == 0


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"regex": "a", "choice": ["a"]}, "regex and choice cannot both"),
        ({"regex": "(a"}, "regex cannot be used.*unclosed group"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"json_schema": {"properties": dict.fromkeys(range(2001), True)}}, "limit is 2,000"),
        ({"regex": "(?=a)a"}, "look-ahead"),
        ({"regex": "a" * (2**20 + 1)}, "the limit is 1,048,576"),
        ({"regex": "\ud800"}, "lone surrogate"),
        ({"regex": "ab", "prefix": [1]}, "prefix is not the start"),
        ({"regex": "a", "allowed_token_ids": [1]}, "none of the tokens"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": "[" * 100_000}, "json_schema is not valid JSON"),
        ({"json_schema": {"const": {1, 2}}}, "json_schema is not valid JSON"),
        ({"json_schema": "[]"}, "a JSON object"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"choice": []}, "choice is empty"),
        ({"choice": "yes"}, "choice must be a list"),
        ({"choice": [1]}, "a list of strings"),
        ({"logit_bias": {258: 1}}, "token id 258 in logit_bias"),
        ({"logit_bias": {"5": 1}}, "an id in logit_bias must be an integer"),
        ({"logit_bias": {5: float("nan")}}, "a value in logit_bias"),
        ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({"allowed_token_ids": [258]}, "token id 258 in allowed_token_ids"),
        ({"allowed_token_ids": [EOS], "min_new_tokens": 1}, "min_new_tokens cannot be met"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_keywords_are_refused_by_name(engine, keywords, cause):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=re.compile(cause, re.DOTALL)):
        engine.generate_group([1], **keywords)
    assert engine.stats().forward_steps == 0


def test_what_a_constraint_needs(model, engine, monkeypatch):
    with pytest.raises(ArgumentError, match="regex needs a fast tokenizer"):
        RolloutEngine.from_model(model).generate_group([1], regex="a")
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ArgumentError, match=r"choice needs .*llguidance.*\[serve\]"):
        engine.generate_group([1], choice=["a"])


def test_a_schema_can_ask_for_another_layout(engine):
    schema = {"const": {"a": [1, 2]}}
    compact = schema | {"x-guidance": {"item_separator": ",", "key_separator": ":"}}
    groups = engine.generate_groups([[1], [1]], json_schema=[schema, compact])
    assert [group[0].text for group in groups] == ['{"a": [1, 2]}', '{"a":[1,2]}']


def test_a_tokenizer_with_more_ids_than_its_model(model):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"word{number}" for number in range(99)])
    engine = RolloutEngine.from_model(model, tokenizer)
    group = engine.generate_group([1], regex="[ab] word7 [ab]", **CALL)
    assert all(re.fullmatch("[ab] word7 [ab]", rollout.text) for rollout in group)


def test_episodes_take_biases_and_allowed_ids(engine):
    keywords = {"allowed_token_ids": [7, 8, 9], "logit_bias": {9: -99}, "entropy": True}
    episode = engine.generate_hogwild([1], preamble="", max_new_tokens=30, seed=0, **keywords)
    assert {token for worker in episode for token in worker.token_ids} == {7, 8}
    assert [len(worker.entropies) for worker in episode] == [30, 30]


def test_parameters_keep_their_own_copies():
    schema, bias = {"type": "string"}, {5: 1.0}
    params = SamplingParams(json_schema=schema, logit_bias=bias)
    schema["type"], bias[5] = "null", 2.0
    assert {params} == {SamplingParams(json_schema='{"type": "string"}', logit_bias={5: 1})}


@pytest.mark.slow
def test_a_forked_child_has_threads_for_its_grammars():
    script = """
import os, signal
from tiny import make_model, make_tokenizer
from rollout_engine import RolloutEngine
engine = RolloutEngine.from_model(make_model(), make_tokenizer())
call = lambda: engine.generate_group([1], n=8, regex="[a-z]{9}", seed=0)
expected = call()
if not os.fork():
    signal.alarm(30)
    os._exit(call() != expected)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=os.path.dirname(__file__))
