"""How rollouts end."""

import pytest
from tiny import EOS, make_model, random_ids
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rollout_engine import RolloutEngine
from rollout_engine.tokenization.stop_strings import StopStrings
from rollout_engine.tokenization.vocabulary import Vocabulary
from rollout_engine.weights.checkpoint import Checkpoint

PROMPT = random_ids(9)
WORDS = ["▁the", "▁cat", "s", "▁", "at", "</", "answer", ">.", "<0xC3>", "<0xA9>", "<0x0A>"]


@pytest.fixture(scope="module")
def word_tokenizer():
    """As SentencePiece decodes: several characters a token, byte fallback, no leading space."""
    tokenizer = Tokenizer(models.BPE({w: i for i, w in enumerate(WORDS)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(["<pad>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", clean_up_tokenization_spaces=False
    )


@pytest.mark.parametrize(
    "stop", [["cats"], ["</answer>"], ["s "], ["e c"], ["ans"], ["sé"], ["the cat", "cat", "ss"]]
)
def test_a_stop_string_ends_at_the_token_that_completes_it(word_tokenizer, stop):
    engine = RolloutEngine.from_model(make_model(vocab_size=12), word_tokenizer)
    keywords = {"n": 30, "max_new_tokens": 200, "temperature": 9.0, "seed": 0}
    free = engine.generate_group([0], **keywords)
    stopped = engine.generate_group([0], stop=stop, **keywords)
    assert any(rollout.finish_reason == "stop" for rollout in stopped)
    for whole, got in zip(free, stopped, strict=True):
        for length in range(1, 201):
            text = word_tokenizer.decode([0, *whole.token_ids[:length]], skip_special_tokens=True)
            text = text.removeprefix("the")
            if starts := [text.index(string) for string in stop if string in text]:
                assert (got.token_ids, got.text) == (whole.token_ids[:length], text[: min(starts)])
                assert got.finish_reason == "stop"
                break
        else:
            assert got == whole


def test_a_stop_string_in_bytes_between_special_tokens(model, tokenizer):
    stops = StopStrings(["答案"], Vocabulary.of(Checkpoint.from_model(model, tokenizer)))
    ids = tokenizer.encode("the 答") + [EOS] * 40 + tokenizer.encode("案 is")
    assert [end for end in range(1, len(ids) + 1) if stops([], ids[:end])] == [len(ids) - 3]


@pytest.mark.parametrize("stop", ["é", "éé", "ééé\n", "\n"])
def test_a_stop_string_after_a_long_run_of_fallback_bytes(word_tokenizer, stop):
    model = make_model(vocab_size=len(word_tokenizer))
    stops = StopStrings([stop], Vocabulary.of(Checkpoint.from_model(model, word_tokenizer)))
    assert stops([], [8, 9] * 20 + [10] * stop.endswith("\n"))


def test_a_stop_string_may_start_in_the_prefix(word_tokenizer):
    engine = RolloutEngine.from_model(make_model(vocab_size=12), word_tokenizer)
    group = engine.generate_group(
        [0], n=99, prefix=[1], stop="cats", max_new_tokens=2, temperature=9.0, seed=0
    )
    assert {(r.token_ids[0], r.text) for r in group if r.finish_reason == "stop"} == {(2, "")}
    assert {r.text for r in group if r.token_ids == [0]} == {" the"}


def test_naming_a_special_token_stops_at_its_id(engine):
    keywords = {"n": 40, "max_new_tokens": 200, "temperature": 9.0, "seed": 0, "ignore_eos": True}
    group = engine.generate_group(PROMPT, stop="<|start|>", **keywords)
    assert group == engine.generate_group(PROMPT, stop_token_ids=[257], **keywords)
    assert any(rollout.finish_reason == "stop" for rollout in group)


def test_any_end_token_stops_is_kept_and_counts_in_the_mask():
    model = make_model(vocab_size=12, eos_token_id=[4, 9], pad_token_id=4)
    group = RolloutEngine.from_model(model).generate_group(
        [1], n=60, max_new_tokens=7, temperature=4.0, seed=0
    )
    assert {r.token_ids[-1] for r in group if r.finish_reason == "stop"} == {4, 9}
    assert {len(r.token_ids) for r in group if r.finish_reason == "length"} == {7}
    assert not any({4, 9} & set(r.token_ids[:-1]) for r in group)
    assert group.to_tensors().completion_mask.sum(1).tolist() == [len(r.token_ids) for r in group]


def test_ignore_eos_keeps_other_stops():
    engine = RolloutEngine.from_model(make_model(vocab_size=12, eos_token_id=4))
    group = engine.generate_group(
        [1], n=20, temperature=4.0, ignore_eos=True, stop_token_ids=[7], seed=0
    )
    assert all(rollout.token_ids.index(7) == len(rollout.token_ids) - 1 for rollout in group)
    assert any(4 in rollout.token_ids for rollout in group)


@pytest.mark.parametrize("stops", [{}, {"stop_token_ids": [1, 2]}, {"stop": ["t", "s"]}])
def test_nothing_stops_before_min_new_tokens(word_tokenizer, stops):
    engine = RolloutEngine.from_model(make_model(vocab_size=12, eos_token_id=3), word_tokenizer)
    group = engine.generate_group(
        [0], n=80, min_new_tokens=10, max_new_tokens=30, temperature=9.0, seed=0, **stops
    )
    assert min(len(rollout.token_ids) for rollout in group) == 11
    banned = {3, *stops.get("stop_token_ids", ())}
    assert not any(banned & set(rollout.token_ids[:10]) for rollout in group)


@pytest.mark.parametrize("max_new_tokens", [None, 10**12])
def test_the_context_ends_a_rollout(model, max_new_tokens):
    engine = RolloutEngine.from_model(model, max_model_len=40)
    for length in (9, 39):
        [rollout] = engine.generate_group(
            random_ids(length), max_new_tokens=max_new_tokens, ignore_eos=True
        )
        assert (len(rollout.token_ids), rollout.finish_reason) == (40 - length, "length")
