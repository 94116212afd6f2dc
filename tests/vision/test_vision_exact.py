"""Exact mode with pictures and clips: the engine's bits, and transformers' gradients."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lora_models import with_adapter
from pictures import (
    IMAGE,
    NO_PLACEHOLDERS,
    QWEN,
    chat,
    clip,
    make_picture_model,
    open_engine,
    picture,
    shared_model,
)
from tiny import make_model

from rollout_engine import ArgumentError, vision_inputs
from rollout_engine.models.decoder import Decoder
from rollout_engine.training import exact_forward, exact_logprobs
from rollout_engine.vision.encoder import TowerEncoder

exhaustive = pytest.mark.exhaustive
SAMPLING = {"n": 2, "max_new_tokens": 5, "seed": 0, "logit_bias": NO_PLACEHOLDERS}
MAIN = ["smolvlm", "qwen2_5_vl", "qwen3_vl"]
KINDS = [
    *MAIN,
    "qwen3_5",
    *(pytest.param(k, marks=exhaustive) for k in ("idefics3", "qwen3_vl_moe")),
]


def prompts(kind):
    """The first two differ only in their pixels. The clip is slow, so M-RoPE runs ahead."""
    film = {"type": "video", "video": clip(frames=4), "fps": 0.1}
    return [
        chat(picture(0), "What is it?"),
        chat(picture(1), "What is it?"),
        chat("No picture."),
        chat(picture(0), "and", picture(2, (20, 50))),
        *[chat("See ", film, *[picture(1)] * (kind in QWEN))] * (kind != "idefics3"),
    ]


def sampled(kind, model=None, **options):
    engine = open_engine(kind, model, **options)[0]
    return engine.generate_groups(prompts(kind), **SAMPLING).to_tensors()


def from_tensors(model, batch, inputs=None, **options):
    """As a trainer that has only transformers' inputs would score it."""
    width = batch.completion_ids.shape[1]
    loss_mask = torch.zeros_like(batch.input_ids[:, 1:])
    loss_mask[:, -width:] = batch.completion_mask
    options |= {"loss_mask": loss_mask, "vision_inputs": inputs or vision_inputs(batch)}
    return exact_logprobs(model, batch.input_ids, batch.attention_mask, **options)[:, -width:]


def by_transformers(model, batch):
    """A row at a time and without padding, which a recurrent layer would see."""
    rows = []
    for row, (ids, real) in enumerate(
        zip(batch.input_ids, batch.attention_mask.bool(), strict=True)
    ):
        inputs = vision_inputs(batch.select([row]))
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = inputs["mm_token_type_ids"][:, real]
        logits = model(ids[None, real], **inputs, use_cache=False).logits[0, :-1]
        own = logits.log_softmax(-1).gather(1, ids[real][1:, None])[:, 0]
        rows.append(torch.zeros(len(ids)).masked_scatter(real & (real.cumsum(0) > 1), own))
    return torch.stack(rows)[:, -batch.completion_ids.shape[1] :] * batch.completion_mask


def gradients(model, logprobs):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    weights = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0))
    return dict(zip(trained, torch.autograd.grad(logprobs, trained.values(), weights), strict=True))


def assert_transformers_gradients(model, batch):
    ours, theirs = (gradients(model, f(model, batch)) for f in (exact_logprobs, by_transformers))
    assert any(g.any() for name, g in ours.items() if "visual" in name or "connector" in name)
    # Softmax ignores a key's bias, whose gradient is therefore all rounding.
    floor = 1e-6 * max(expected.norm() for expected in theirs.values())
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= 4e-4 * expected.norm() + floor, name


def counting(monkeypatch, owner, method):
    calls, own = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *a, **k: calls.append(a) or own(*a, **k))
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_the_bits_are_the_engine_s_and_the_gradients_transformers(kind):
    model, batch = shared_model(kind), sampled(kind)
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)
    assert from_tensors(model, batch).equal(batch.tempered_logprobs)
    assert_transformers_gradients(model, batch)


@pytest.mark.parametrize(
    "kind", ["smolvlm", "qwen3_vl", pytest.param("qwen2_5_vl", marks=exhaustive)]
)
def test_lora_on_the_tower_with_checkpointing(kind):
    model = with_adapter(make_picture_model(kind))
    model.gradient_checkpointing_enable()
    engine = open_engine(kind, model)[0]
    batch = engine.generate_groups(prompts(kind)[1:4], **SAMPLING).to_tensors()
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)
    assert_transformers_gradients(model, batch)
    base = engine.generate_groups(prompts(kind)[:1], adapter=None, **SAMPLING).to_tensors()
    with model.disable_adapter():
        assert exact_logprobs(model, base).equal(base.tempered_logprobs)


@pytest.mark.parametrize(
    ("kind", "master", "options"),
    [
        ("qwen3_vl", torch.float32, {"dtype": "bfloat16", "compute_dtype": "bfloat16"}),
        *(
            pytest.param(kind, master, options, marks=exhaustive)
            for kind in (*MAIN, "qwen3_5", "qwen3_vl_moe")
            for master, options in [
                (torch.bfloat16, {}),
                (torch.bfloat16, {"dtype": "bfloat16", "compute_dtype": "bfloat16"}),
                (torch.float32, {"dtype": "fp8", "kv_dtype": "fp8"}),
            ]
        ),
    ],
)
def test_the_tower_computes_in_the_engine_s_type(kind, master, options):
    model = make_picture_model(kind).to(master)
    batch = sampled(kind, model, **options)
    for learns in (True, False):
        with torch.autocast("cpu"):
            logprobs = exact_logprobs(model.requires_grad_(learns), batch)
        assert logprobs.equal(batch.tempered_logprobs)


@exhaustive
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_on_the_triton_kernels(kind):
    model = make_picture_model(kind, num_hidden_layers=2)
    engine = open_engine(kind, model, backend="cuda", speculation="off")[0]
    batch = engine.generate_group(chat(picture(0)), **SAMPLING | {"max_new_tokens": 2}).to_tensors()
    logprobs = exact_logprobs(model, batch, backend="cuda")
    assert logprobs.equal(batch.tempered_logprobs)
    ours, theirs = gradients(model, logprobs), gradients(model, by_transformers(model, batch))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=4e-4)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl"])
def test_conversations_whose_tools_return_pictures(kind):
    def zoom(messages):
        return chat(picture(10 * len(messages.turns) + messages.rollout_index), role="tool")

    engine, model, _ = open_engine(kind)
    groups = engine.generate_conversations(prompts(kind)[1:3], zoom, max_turns=3, **SAMPLING)
    batch = groups.to_tensors()
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)
    assert from_tensors(model, batch).equal(batch.tempered_logprobs)
    with pytest.raises(ArgumentError, match="sequence 0 has a placeholder"):
        exact_logprobs(model, batch, media=[group.media for group in groups for _ in group])


@pytest.mark.parametrize("kind", ["smolvlm", "qwen2_5_vl"])
def test_packed_sequences(kind):
    model, batch = shared_model(kind), sampled(kind)
    real, inputs = batch.attention_mask.bool(), vision_inputs(batch)
    inputs.pop("mm_token_type_ids", None)
    expected = exact_logprobs(model, batch.input_ids, real, media=batch.media)
    assert expected[:, -5:].equal(batch.tempered_logprobs)
    ids, positions = batch.input_ids[real][None], (real.cumsum(1) - 1)[real][None]
    for pictures in ({"media": batch.media}, {"vision_inputs": inputs}):
        packed = exact_logprobs(model, ids, position_ids=positions, **pictures)
        assert packed[positions[:, 1:] > 0].equal(expected[real[:, 1:] & real[:, :-1]])


@pytest.mark.parametrize("score", [exact_logprobs, from_tensors])
def test_a_group_s_prompt_and_picture_are_computed_once(score, monkeypatch):
    engine, model, _ = open_engine("qwen3_vl")
    group = engine.generate_group(chat(picture()), **SAMPLING | {"n": 4})
    encoded = counting(monkeypatch, TowerEncoder, "encode_piece")
    passes = counting(monkeypatch, Decoder, "forward")
    score(model, group.to_tensors())
    tails = {tuple(each.token_ids[:end]) for each in group for end in range(1, 5)}
    assert (len(encoded), len(passes[0][1])) == (1, len(group.prompt_ids) + len(tails))


def test_a_frozen_tower_encodes_a_picture_once_until_its_weights_change(monkeypatch):
    model = make_picture_model("qwen3_vl")
    model.model.visual.requires_grad_(False)
    batch = sampled("qwen3_vl", model)
    encoded = counting(monkeypatch, TowerEncoder, "encode_piece")
    with torch.inference_mode():
        exact_logprobs(model, batch)
    logprobs = from_tensors(model, batch)
    logprobs.sum().backward()
    assert logprobs.equal(batch.tempered_logprobs) and len(encoded) == 4
    model.model.visual.merger.norm.bias.data[3] += 0.5
    batch = sampled("qwen3_vl", model)
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)


def test_a_sampled_placeholder_is_text():
    engine, model, _ = open_engine("qwen3_vl")
    sampling = SAMPLING | {"logit_bias": {IMAGE: 7}}
    batch = engine.generate_groups(prompts("qwen3_vl")[1:3], **sampling).to_tensors()
    assert (batch.completion_ids[:, :-1] == IMAGE).any(1).all()
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)
    for types in ({}, {"mm_token_type_ids": None}):
        inputs = vision_inputs(batch) | types
        assert from_tensors(model, batch, inputs).equal(batch.tempered_logprobs)


def test_the_router_s_loss_counts_a_picture_s_tokens():
    engine, model, _ = open_engine("qwen3_vl_moe")
    batch = engine.generate_group(chat(picture()), **SAMPLING).to_tensors()
    inputs = vision_inputs(batch) | {"attention_mask": batch.attention_mask}
    expected = model(batch.input_ids, **inputs, output_router_logits=True).aux_loss
    torch.testing.assert_close(exact_forward(model, batch, router_loss=True).router_loss, expected)


def test_a_model_whose_tower_was_deleted_still_scores_text():
    model, ids = make_picture_model("qwen3_5"), torch.tensor([[1, 2, 3]])
    expected = exact_logprobs(model, ids)
    del model.model.visual
    assert exact_logprobs(model, ids).equal(expected)


def test_placeholders_without_their_media_are_refused():
    model, batch = shared_model("qwen2_5_vl"), sampled("qwen2_5_vl")
    ids, mask = batch.input_ids, batch.attention_mask
    for problem, arguments, keywords in [
        ("sequence 0 has a placeholder", [replace(batch, media=None)], {}),
        ("sequence 0 has a placeholder", [ids, mask], {}),
        ("sequence 0 has a placeholder", [ids, mask], {"loss_mask": mask[:, 1:]}),
        ("media has 10 values for 2 sequences", [ids[:2], mask[:2]], {"media": batch.media}),
        ("sequence 0 lacks the placeholders", [batch], {"media": batch.media[::-1]}),
        (r"media\[0\] must be", [batch], {"media": [picture()] * 10}),
        ("not both", [batch], {"media": batch.media, "vision_inputs": vision_inputs(batch)}),
    ]:
        with pytest.raises((ValueError, TypeError), match=problem):
            exact_logprobs(model, *arguments, **keywords)
    with pytest.raises(ArgumentError, match="another model's processor"):
        exact_logprobs(shared_model("smolvlm"), batch)
    with pytest.raises(ArgumentError, match="no tower"):
        exact_logprobs(make_model(vocab_size=262), batch)


def test_vision_inputs_that_do_not_fit_are_refused():
    model, batch = shared_model("qwen2_5_vl"), sampled("qwen2_5_vl")
    inputs = vision_inputs(batch)
    grids, types = inputs["image_grid_thw"], inputs["mm_token_type_ids"]
    for problem, changes in [
        ("has 'image_sizes'", {"image_sizes": grids}),
        ("image_grid_thw must be", {"image_grid_thw": None}),
        ("image_grid_thw counts", {"image_grid_thw": grids[1:]}),
        ("do not fit the pixel values", {"image_grid_thw": grids.roll(3, 0)}),
        ("video placeholders .* fills 0", {"pixel_values_videos": None, "video_grid_thw": None}),
        ("needs second_per_grid_ts", {"second_per_grid_ts": None}),
        ("beyond the context", {"second_per_grid_ts": [1e6, 1e6]}),
        ("marks a token that is not", {"mm_token_type_ids": types + 1}),
        ("requires a gradient", {"pixel_values": inputs["pixel_values"].clone().requires_grad_()}),
    ]:
        with pytest.raises((ValueError, TypeError), match=problem):
            from_tensors(model, batch, inputs | changes)


@exhaustive
def test_ddp_and_fsdp_on_two_ranks(tmp_path):
    script = Path(__file__).with_name("two_ranks_pictures.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, script, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], env=environment, cwd=tmp_path) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
