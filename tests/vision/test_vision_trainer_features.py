"""`cache_features`: transformers' own forward pass, with a frozen tower's features from a cache."""

import copy
import gc
import weakref

import pytest
import torch
from lora_models import with_adapter
from pictures import (
    QWEN,
    SMOL,
    chat,
    make_picture_model,
    open_engine,
    picture,
    processed,
    shared_processor,
)
from test_vision_exact import SAMPLING, counting, prompts
from tiny import TOLERANCE, make_model

from rollout_engine import vision_inputs
from rollout_engine.training import cache_features, exact_logprobs
from rollout_engine.training.feature_store import checksum
from rollout_engine.vision.encoder import TowerEncoder

BOTH = pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl"])


def tower_parameters(model):
    parts = ("visual", "vision_model", "connector")
    return {name: p for name, p in model.named_parameters() if any(n in name for n in parts)}


def frozen(kind, seed=0):
    model = make_picture_model(kind, seed)
    for parameter in tower_parameters(model).values():
        parameter.requires_grad_(False)
    return model


def logits(model, kind, seed=0, **options):
    inputs = processed(shared_processor(kind), chat(picture(seed), "What?"))
    return model(**inputs, **options).logits


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=TOLERANCE, rtol=1e-4)


def assert_as_uncached(model, kind):
    """A copy has the hook, but no cache."""
    plain = copy.deepcopy(model)
    ours, theirs = logits(model, kind), logits(plain, kind)
    assert_near(ours, theirs)
    if theirs.requires_grad:
        (ours.mean() + theirs.mean()).backward()
        assert_near(*([p.grad for p in each.parameters()] for each in (model, plain)))
        model.zero_grad()


@pytest.mark.parametrize("kind", [*SMOL, *QWEN])
def test_a_picture_is_encoded_once_for_all_rows_and_passes(kind, monkeypatch):
    engine, model, _ = open_engine(kind, frozen(kind))
    encoded = counting(monkeypatch, TowerEncoder, "encode_piece")
    batch = engine.generate_groups(prompts(kind), **SAMPLING).to_tensors()
    pieces, inputs = len(encoded), vision_inputs(batch) | {"attention_mask": batch.attention_mask}
    expected, caching = model(batch.input_ids, **inputs).logits, cache_features(model)
    with torch.inference_mode():
        assert_near(model(batch.input_ids, **inputs).logits, expected)
    found = model(batch.input_ids, **inputs).logits
    assert_near(found, expected)
    found.sum().backward()
    assert len(encoded) == 2 * pieces == 2 * caching.encoded

    caching = cache_features(model, engine)
    assert model(batch.input_ids, **inputs).logits.equal(found)
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)
    assert len(encoded) == 2 * pieces and caching.hits >= 2 * pieces

    hits = caching.hits
    caching.remove()
    assert model(batch.input_ids, **inputs).logits.equal(expected) and caching.hits == hits
    assert not any({"forward", "get_image_features"} & vars(m).keys() for m in model.modules())


@BOTH
def test_features_follow_every_change_to_the_weights(kind):
    engine, model, _ = open_engine(kind, frozen(kind))
    engine.generate_group(chat(picture()), **SAMPLING)
    caching, before = cache_features(model, engine), logits(model, kind)
    assert_as_uncached(model, kind)
    weight = [p for p in tower_parameters(model).values() if p.ndim == 2][-1]
    for change in (
        lambda: weight.data.neg_(),
        lambda: weight.data.copy_(weight.flip(0)),
        lambda: model.load_state_dict(frozen(kind, seed=1).state_dict(), assign=True),
    ):
        encoded = caching.encoded
        change()
        assert_as_uncached(model, kind)
        assert caching.encoded > encoded and not logits(model, kind).allclose(before)


def test_the_checksum_sees_any_one_bit():
    tensor = torch.randn(2051, generator=torch.Generator().manual_seed(0)).bfloat16()[1:]
    sums = {checksum({"w": tensor}), checksum({"w": tensor.clone()})}
    for place in (0, 3, 1024, 2049):
        for bit in (1, 1 << 7, -(1 << 15)):
            changed = tensor.clone()
            changed.view(torch.int16)[place] ^= bit
            sums.add(checksum({"w": changed}))
    assert len(sums) == 1 + 12


@BOTH
def test_whatever_learns_keeps_its_gradient(kind):
    model = frozen(kind)
    caching = cache_features(model)
    logits(model, kind)
    *_, projector = parameters = list(tower_parameters(model).values())
    for learning in ([projector], parameters):
        for parameter in learning:
            parameter.requires_grad_()
        assert_as_uncached(model, kind)
    assert caching.hits == 0


@BOTH
def test_lora_on_the_tower_whether_trained_frozen_disabled_or_merged(kind):
    model = frozen(kind)
    caching = cache_features(model)  # before PEFT has wrapped it
    model = with_adapter(model)
    assert_as_uncached(model, kind)
    assert caching.encoded == 0
    with model.disable_adapter():
        assert_as_uncached(model, kind)
    pieces = caching.encoded
    assert_as_uncached(model.requires_grad_(False), kind)
    model.merge_adapter()
    assert_as_uncached(model, kind)
    assert caching.encoded == 3 * pieces > 0


@BOTH
def test_an_engine_lends_only_features_of_the_same_tower_and_adapter(kind):
    model = with_adapter(make_picture_model(kind)).requires_grad_(False)
    engine = open_engine(kind, model)[0]
    engine.generate_group(chat(picture()), **SAMPLING)
    caching = cache_features(model, engine)
    assert_as_uncached(model, kind)
    assert caching.encoded == 0
    with model.disable_adapter():
        assert_as_uncached(model, kind)
    engine.update_weights(with_adapter(make_picture_model(kind, seed=1)))
    engine.generate_group(chat(picture(1)), **SAMPLING)
    model.requires_grad_(False)
    assert_near(logits(model, kind, 1), logits(copy.deepcopy(model), kind, 1))
    engine.close()
    assert_near(logits(model, kind, 2), logits(copy.deepcopy(model), kind, 2))
    assert caching.encoded == 3 * caching.hits


def test_a_narrower_engine_lends_its_features_only_under_autocast():
    model = frozen("qwen3_vl")
    engine = open_engine("qwen3_vl", model, dtype="bfloat16", compute_dtype="bfloat16")[0]
    engine.generate_group(chat(picture()), **SAMPLING)
    caching = cache_features(model, engine)
    with torch.autocast("cpu"):
        logits(model, "qwen3_vl")
    assert (caching.encoded, caching.hits) == (0, 1)
    assert_as_uncached(model, "qwen3_vl")
    assert (caching.encoded, caching.hits) == (1, 1)


def test_passes_that_need_the_tower_itself_get_it():
    model = frozen("smolvlm")
    caching = cache_features(model)
    inputs = processed(shared_processor("smolvlm"), chat(picture()))
    assert model.get_image_features(inputs["pixel_values"], output_hidden_states=True).hidden_states
    model(
        **inputs | {"pixel_values": (pixels := inputs["pixel_values"].clone().requires_grad_())}
    ).logits.sum().backward()
    assert pixels.grad.any()
    model.model.vision_model.encoder.layers[0].self_attn.dropout = 0.5
    assert not logits(model.train(), "smolvlm").equal(logits(model, "smolvlm"))
    dora = with_adapter(model.eval(), target_modules=["fc1"], use_dora=True).requires_grad_(False)
    assert_as_uncached(dora, "smolvlm")
    assert caching.encoded == 0


@BOTH
def test_generate_takes_the_cache_too(kind):
    model, inputs = frozen(kind), processed(shared_processor(kind), chat(picture()))
    expected = model.generate(**inputs, max_new_tokens=3, do_sample=False)
    caching = cache_features(model)
    assert model.generate(**inputs, max_new_tokens=3, do_sample=False).equal(expected)
    assert caching.encoded


def test_the_cache_is_bounded_and_goes_with_its_model():
    model = frozen("qwen3_vl")
    caching = cache_features(model, nbytes=15 * 3 * 48 * 4)  # one picture's features
    for seed in (0, 0, 1, 0):
        logits(model, "qwen3_vl", seed)
    assert (caching.encoded, caching.hits) == (3, 1)
    tower = weakref.ref(model.model.visual)
    del model, caching
    gc.collect()
    assert tower() is None


def test_bad_arguments():
    for problem, arguments in [
        ("llama has no vision tower", [make_model()]),
        ("model must be", ["smolvlm"]),
        ("engine must be", [frozen("smolvlm"), 2**30]),
        ("nbytes", [frozen("smolvlm"), None, -1]),
    ]:
        with pytest.raises((ValueError, TypeError), match=problem):
            cache_features(*arguments)
