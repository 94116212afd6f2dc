"""A rollout's text and its stops agree with decoding the prompt and the completion together."""

from unittest.mock import patch

import pytest
from tiny import make_model, make_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rollout_engine import RolloutEngine

BYTE_FALLBACK = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
# The tokens for " the", "s" and " ", and those for the two bytes of "é".
FAMILIES = {
    "byte-level, as Qwen's and Llama 3's": (["Ġthe", "s", "Ġ", "Ã", "©"], decoders.ByteLevel()),
    "SentencePiece, as Llama 2's and Mistral's": (
        ["▁the", "s", "▁", "<0xC3>", "<0xA9>"],
        decoders.Sequence([*BYTE_FALLBACK, decoders.Strip(" ", 1)]),
    ),
    "Metaspace": (["▁the", "s", "▁", "x", "é"], decoders.Metaspace()),
}
THE, S, SPACE, LEAD, TRAIL, SPECIAL = range(6)
RANDOM = {"n": 40, "max_new_tokens": 6, "temperature": 9.0, "seed": 0}


@pytest.fixture(scope="module", params=FAMILIES)
def engine(request):
    words, decoder = FAMILIES[request.param]
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
    return RolloutEngine.from_model(make_model(vocab_size=6), tokenizer)


def decode(engine, ids):
    return engine.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    "prompt", [[S], [SPECIAL], [THE, *[SPECIAL] * 20], [SPACE], [*[LEAD, TRAIL] * 9, S]], ids=str
)
def test_the_text_is_what_the_completion_adds_to_the_prompt(engine, prompt):
    for rollout in engine.generate_group(prompt, **RANDOM):
        assert decode(engine, prompt) + rollout.text == decode(engine, prompt + rollout.token_ids)


@pytest.mark.parametrize("as_prefix", [False, True])
def test_a_character_belongs_to_the_text_that_completes_it(engine, as_prefix):
    begun = [*[LEAD, TRAIL] * 9, LEAD]
    prompt, prefix = ([S], begun) if as_prefix else (begun, [])
    keywords = RANDOM | {"prefix": prefix, "max_new_tokens": len(prefix) + 1}
    texts = {r.text for r in engine.generate_group(prompt, **keywords) if r.token_ids == [TRAIL]}
    assert texts == {"é"}


def test_a_stop_string_may_begin_with_the_completions_first_space(engine):
    group = engine.generate_group([S], stop=" the", **RANDOM)
    first = [rollout for rollout in group if rollout.token_ids[0] == THE]
    assert {(len(r.token_ids), r.text, r.finish_reason) for r in first} == {(1, "", "stop")}


def test_a_stop_string_does_not_start_in_the_prompt(engine):
    group = engine.generate_group([THE], stop="thes", **RANDOM | {"max_new_tokens": 1})
    assert {(r.text, r.finish_reason) for r in group if r.token_ids == [S]} == {("s", "length")}


def test_watch_gets_the_text_so_far(engine):
    seen, call = [], {"preamble": "", "max_new_tokens": 30, "temperature": 9.0, "seed": 0}
    episode = engine.generate_hogwild([S], 3, watch=seen.append, **call)
    assert seen[-1] == [worker.text for worker in episode]
    for length, texts in enumerate(seen, 1):
        for worker, text in zip(episode, texts, strict=True):
            expected = decode(engine, [S, *worker.token_ids[:length]])[1:]
            # Under byte fallback, a stray byte also spoils characters that were shown already.
            if "�" not in expected or "<0xC3>" not in engine.tokenizer.get_vocab():
                assert text == expected


def test_watch_decodes_in_proportion_to_the_tokens():
    tokenizer = make_tokenizer()
    engine = RolloutEngine.from_model(make_model(max_position_embeddings=1024), tokenizer)

    def decoded(tokens):
        call = {"preamble": "", "max_new_tokens": tokens, "ignore_eos": True, "seed": 0}
        with patch.object(tokenizer, "decode", wraps=tokenizer.decode) as spy:
            engine.generate_hogwild([1], watch=len, temperature=9.0, **call)
        return sum(len(call.args[0]) for call in spy.call_args_list)

    assert decoded(400) < 14 * decoded(40)
