"""What a tokenizer or a collator returns is read as they mean it, and bare ids pass untouched."""

import pytest
import torch
from tiny import EOS, make_model, make_tokenizer
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding

from rollout_engine import RolloutEngine, RolloutEngineError

TEXTS = ["Hi", "Once upon a time", "An end<|end|>"]
CALL = {"n": 2, "max_new_tokens": 3, "seed": 0}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["pt", "np", None, "collator"])
def test_a_padded_batch_gives_the_rollouts_of_its_texts(engine, side, kind):
    tokenizer = make_tokenizer()
    tokenizer.padding_side = side
    if kind == "collator":
        batch = DataCollatorWithPadding(tokenizer)([tokenizer(text) for text in TEXTS])
    else:
        batch = tokenizer(TEXTS, padding=True, return_tensors=kind)
    assert engine.generate_groups(batch, **CALL) == engine.generate_groups(TEXTS, **CALL)
    assert engine.score_batch(batch, batch) == engine.score_batch(
        TEXTS, tokenizer(TEXTS)["input_ids"]
    )


def test_one_padded_text(engine, tokenizer):
    padded = tokenizer("Hi", padding="max_length", max_length=9, return_tensors="pt")
    assert engine.generate_group(padded, **CALL) == engine.generate_group("Hi", **CALL)


def test_bare_ids_keep_what_looks_like_padding(engine):
    ids = [EOS, EOS, 5, EOS]
    for prompt in (ids, torch.tensor(ids), torch.tensor([ids]), {"input_ids": ids}):
        assert engine.generate_group(prompt, **CALL).prompt_ids == ids


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"attention_mask": [1, 1, 2]}, "packed rows"),
        ({"position_ids": [0, 1, 0]}, "packed rows"),
        ({"attention_mask": [1, 1]}, "2 values for 3"),
        ({"attention_mask": [0, 0, 0]}, "empty"),
        ({"pixel_values": [0.5]}, "'pixel_values'"),
        ({"input_ids": [[1], [2]]}, "2 rows"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(engine, fields, cause):
    with pytest.raises(ValueError, match=cause):
        engine.generate_group({"input_ids": [1, 2, 3]} | fields)


def test_collators_that_do_not_show_the_prompts_are_refused(engine, tokenizer):
    encoded = tokenizer(TEXTS, padding=True)
    transposed = torch.utils.data.default_collate([{"input_ids": row} for row in encoded.input_ids])
    with pytest.raises(ValueError, match="default collator"):
        engine.generate_groups(transposed)
    unmasked = DataCollatorForLanguageModeling(tokenizer, mlm=False)([[1], [2, 3]])
    with pytest.raises(ValueError, match="no attention_mask"):
        engine.generate_groups(unmasked)
    with pytest.raises(RolloutEngineError, match="a prompt must be"):
        engine.generate_group(encoded[0])


def test_the_end_tokens_of_the_config_and_of_the_tokenizer_both_stop(tokenizer):
    engine = RolloutEngine.from_model(make_model(eos_token_id=0), tokenizer)
    group = engine.generate_group([1], n=40, max_new_tokens=100, temperature=9.0, seed=0)
    assert {r.token_ids[-1] for r in group if r.finish_reason == "stop"} == {0, EOS}
    assert not any({0, EOS} & set(rollout.token_ids[:-1]) for rollout in group)
