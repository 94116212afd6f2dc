"""The tower follows the trainer's weights, and encodes a picture only when it must."""

import pytest
import torch
from lora_models import with_adapter
from peft import get_peft_model_state_dict
from pictures import (
    NO_PLACEHOLDERS,
    QWEN,
    SMOL,
    chat,
    error_against,
    make_picture_model,
    open_engine,
    picture,
    processed,
    shared_model,
    shared_processor,
)
from published import edit_tensors
from tiny import TOLERANCE, core_of, drain
from transformers import AutoModelForImageTextToText, AutoProcessor

from rollout_engine import GroupError, PromptError, RolloutEngine, WeightError
from rollout_engine.vision.encoder import TowerEncoder

SAMPLING = {"n": 4, "max_new_tokens": 4, "seed": 0, "logit_bias": NO_PLACEHOLDERS}
PROMPT = chat(picture(), "What is it?")


def error_of(engine, model, kind, **keywords):
    group = engine.generate_group(PROMPT, **SAMPLING, **keywords)
    return error_against(model, processed(shared_processor(kind), PROMPT), group)


def is_tower(name):
    return any(part in name for part in ("visual", "vision_model", "connector"))


@pytest.mark.parametrize("kind", [*SMOL, *QWEN])
def test_a_saved_folder_brings_its_tower_and_its_processor(kind, tmp_path):
    shared_model(kind).save_pretrained(tmp_path)
    shared_processor(kind).save_pretrained(tmp_path)
    group = RolloutEngine.from_pretrained(tmp_path).generate_group(PROMPT, **SAMPLING)
    inputs = processed(AutoProcessor.from_pretrained(tmp_path), PROMPT)
    assert error_against(shared_model(kind), inputs, group) < TOLERANCE


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl"])
@pytest.mark.parametrize("staged", [True, False])
def test_a_frozen_tower_encodes_once_and_a_trained_one_again(kind, staged):
    model = make_picture_model(kind)
    engine = open_engine(kind, model)[0]
    engine.generate_groups([PROMPT, chat("Again: ", picture())], **SAMPLING)
    assert (engine.stats().encoded_media, engine.stats().feature_cache_hits) == (1, 1)

    model.lm_head.weight.data *= 1.1
    engine.sleep(level=2)
    engine.update_weights(model.state_dict(), staged=staged)
    engine.wake()
    assert error_of(engine, model, kind) < TOLERANCE
    text_alone = {name: t for name, t in model.state_dict().items() if not is_tower(name)}
    engine.update_weights(text_alone, staged=staged)
    assert error_of(engine, model, kind) < TOLERANCE and engine.stats().encoded_media == 1

    trained = make_picture_model(kind, seed=1)
    engine.update_weights(trained.state_dict(), staged=staged)
    assert error_of(engine, trained, kind) < TOLERANCE and engine.stats().encoded_media == 2
    engine.clear_cache()
    assert error_of(engine, trained, kind) < TOLERANCE and engine.stats().encoded_media == 3


@pytest.mark.parametrize("staged", [True, False])
def test_a_part_of_a_tower_is_refused(staged):
    engine, model, _ = open_engine("qwen3_vl")
    state = make_picture_model("qwen3_vl", seed=1).state_dict()
    del state["model.visual.pos_embed.weight"]
    with pytest.raises(WeightError, match="pos_embed"):
        engine.update_weights(state, staged=staged)
    if staged:
        assert error_of(engine, model, "qwen3_vl") < TOLERANCE


def test_a_checkpoint_without_its_tower_never_gives_made_up_features(tmp_path):
    shared_model("qwen3_vl").save_pretrained(tmp_path)
    shared_processor("qwen3_vl").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if not is_tower(n)})
    with pytest.raises(PromptError, match="no vision tower"):
        RolloutEngine.from_pretrained(tmp_path).generate_group(PROMPT)


def test_the_feature_cache_is_bounded():
    engine = open_engine("qwen3_vl", feature_cache_bytes=20_000)[0]  # a picture takes 8,640
    cache = core_of(engine).model.executor.tower.cache
    for number, (seed, encoded) in enumerate([(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]):
        engine.generate_group(chat(str(number), picture(seed)), max_new_tokens=1)
        assert engine.stats().encoded_media == encoded and cache.nbytes <= 20_000


@pytest.mark.parametrize("kind", ["smolvlm", "qwen2_5_vl", "qwen3_vl"])
def test_adapters_on_the_tower(kind):
    first, second = (with_adapter(make_picture_model(kind), seed, size=0.05) for seed in (0, 1))
    assert any(is_tower(name) for name in get_peft_model_state_dict(first))
    engine = open_engine(kind, first)[0]
    engine.load_adapter("second", second)
    names = ["default", "second", None]
    groups = engine.generate_groups([PROMPT] * 3, adapter=names, **SAMPLING)
    inputs = processed(shared_processor(kind), PROMPT)
    for model, group in zip((first, second, shared_model(kind)), groups, strict=True):
        assert error_against(model, inputs, group) < TOLERANCE
    engine.update_weights(
        get_peft_model_state_dict(second), peft_config=second.peft_config["default"]
    )
    assert error_of(engine, second, kind) < TOLERANCE and engine.stats().encoded_media == 3


def test_an_adapter_of_the_language_model_keeps_the_features():
    modules = r".*language_model.*\.(q|down)_proj"
    policy = with_adapter(make_picture_model("qwen3_vl"), target_modules=modules)
    engine = open_engine("qwen3_vl", policy)[0]
    assert error_of(engine, policy, "qwen3_vl") < TOLERANCE
    assert error_of(engine, shared_model("qwen3_vl"), "qwen3_vl", adapter=None) < TOLERANCE
    assert engine.stats().encoded_media == 1


def test_a_tower_in_bfloat16_follows_a_trainer_in_float32():
    narrow = make_picture_model("smolvlm").to(torch.bfloat16)
    engine = open_engine("smolvlm", narrow)[0]
    trained = make_picture_model("smolvlm", seed=1)
    engine.update_weights(trained)
    assert error_of(engine, trained, "smolvlm") < TOLERANCE


def test_a_picture_that_cannot_be_encoded_fails_only_its_own_group(monkeypatch):
    engine = open_engine("qwen3_vl", async_scheduling=True)[0]
    expected = engine.generate_group(PROMPT, **SAMPLING)
    engine.clear_cache()
    encode_piece = TowerEncoder.encode_piece

    def with_little_room(encoder, piece, *others):
        if len(piece.pixel_values) > 100:
            raise torch.OutOfMemoryError("no room")
        return encode_piece(encoder, piece, *others)

    monkeypatch.setattr(TowerEncoder, "encode_piece", with_little_room)
    small = engine.submit(PROMPT, **SAMPLING)
    large = engine.submit(chat(picture(1, (64, 64))), data="large", **SAMPLING)
    with pytest.raises(GroupError, match="image could not be encoded: no room") as error:
        drain(engine)
    assert (error.value.ticket, error.value.data) == (large, "large")
    assert drain(engine)[small].rollouts == expected.rollouts


def test_an_adapters_folder_may_bring_its_own_processor(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    shared_model("smolvlm").save_pretrained(base)
    shared_processor("smolvlm").save_pretrained(base)
    policy = with_adapter(AutoModelForImageTextToText.from_pretrained(base), size=0.05)
    processor = AutoProcessor.from_pretrained(base)
    processor.image_processor.do_image_splitting = False
    policy.save_pretrained(adapter)
    processor.save_pretrained(adapter)
    group = RolloutEngine.from_pretrained(adapter).generate_group(PROMPT, **SAMPLING)
    assert error_against(policy, processed(processor, PROMPT), group) < TOLERANCE
