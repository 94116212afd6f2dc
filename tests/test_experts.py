"""Qwen3-MoE against transformers, its two layouts of experts, and the record of routes."""

import copy
import re

import numpy as np
import pytest
import torch
from fp8_oracle import cosine, round_blocks
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import (
    TOLERANCE,
    drain,
    interrupted,
    largest_error,
    make_model,
    oracle_logits,
    picked,
    random_ids,
    without_versions,
)

from rollout_engine import (
    ArgumentError,
    CheckpointError,
    NumericalError,
    RolloutEngine,
    StateFileError,
    WeightError,
)
from rollout_engine.kernels.fp8 import quantise
from rollout_engine.kernels.quantised import BLOCKS
from rollout_engine.training import convert_to_fp8, exact_logprobs

pytestmark = pytest.mark.usefixtures("one_token_a_step")

PROMPT = random_ids(37)
CALL = {"n": 3, "max_new_tokens": 20, "seed": 0}


@pytest.fixture(scope="module")
def mixed():
    return make_model("qwen3_moe", norm_topk_prob=True)


@pytest.fixture(scope="module")
def trained():
    return make_model("qwen3_moe", seed=1, norm_topk_prob=True)


def apart(model, folder):
    """A tensor for each expert, as transformers saves them."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    assert "model.layers.0.mlp.experts.6.up_proj.weight" in tensors
    return tensors


def packed(tensors):
    """As transformers 5 holds them."""
    result = {name: t for name, t in tensors.items() if ".experts." not in name}
    for name in tensors:
        if match := re.fullmatch(r"(.*experts)\.0\.down_proj\.weight(.*)", name):
            prefix, suffix = match.groups()
            gate, up, down = (  # by way of fp32, as torch 2.4 cannot join FP8
                torch.stack(
                    [tensors[f"{prefix}.{e}.{m}_proj.weight{suffix}"].float() for e in range(7)]
                )
                for m in ("gate", "up", "down")
            )
            result[f"{prefix}.gate_up_proj{suffix}"] = torch.cat([gate, up], dim=1).to(
                tensors[name]
            )
            result[f"{prefix}.down_proj{suffix}"] = down.to(tensors[name])
    return result


@torch.no_grad()
def oracle_routes(model, ids):
    scores = model(torch.tensor([ids]), output_router_logits=True).router_logits
    return torch.stack([layer.topk(3).indices for layer in scores], dim=1).numpy()


@pytest.mark.parametrize(
    "overrides",
    [
        {"norm_topk_prob": True, "attention_bias": True},
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        {"num_experts_per_tok": 7, "use_sliding_window": True, "sliding_window": 9},
        {"num_experts_per_tok": 1, "dtype": torch.bfloat16, "tie_word_embeddings": True},
    ],
)
def test_against_transformers(backend, overrides):
    model = make_model("qwen3_moe", **overrides)
    engine = RolloutEngine.from_model(model, backend=backend)
    assert largest_error(model, engine.generate_group(PROMPT, **CALL)) < TOLERANCE


@pytest.mark.parametrize("dtype", ["float32", "fp8"])
@pytest.mark.parametrize("layout", [dict, packed])
def test_both_layouts_load_and_update(tmp_path, mixed, trained, layout, dtype):
    tensors = layout(apart(trained, tmp_path))
    save_file(tensors, tmp_path / "model.safetensors")
    expected = RolloutEngine.from_model(trained, dtype=dtype).generate_group(PROMPT, **CALL)
    loaded = RolloutEngine.from_pretrained(tmp_path, dtype=dtype)
    assert loaded.generate_group(PROMPT, **CALL) == expected
    for source, staged in ((tensors, True), (tensors.items(), True), (tensors.items(), False)):
        engine = RolloutEngine.from_model(mixed, dtype=dtype)
        engine.update_weights(source, staged=staged)
        assert without_versions(engine.generate_group(PROMPT, **CALL)) == without_versions(expected)


@pytest.mark.parametrize("layout", [dict, packed])
def test_experts_that_come_in_fp8(tmp_path, mixed, trained, layout):
    tensors = apart(trained, tmp_path)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = quantise(tensors[name].bfloat16(), BLOCKS)
        tensors |= {name: weight.codes, f"{name}_scale_inv": weight.scales}
    engine = RolloutEngine.from_model(mixed, dtype="fp8")
    engine.update_weights(layout(tensors).items(), 0)
    expected = RolloutEngine.from_model(trained, dtype="fp8").generate_group(PROMPT, **CALL)
    assert engine.generate_group(PROMPT, **CALL) == expected


def test_lora_on_every_linear_layer_is_merged_and_learns_in_exact_mode():
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    base = make_model("qwen3_moe")
    engine, model = RolloutEngine.from_model(base), get_peft_model(base, config)
    engine.update_weights(model)
    assert largest_error(model, engine.generate_group(PROMPT, **CALL)) < TOLERANCE
    ids, factors = torch.tensor([PROMPT]), [p for p in model.parameters() if p.requires_grad]
    assert any("experts" in name and "lora" in name for name, _ in model.named_parameters())
    ours = torch.autograd.grad(-exact_logprobs(model, ids).mean(), factors)
    theirs = torch.autograd.grad(model(ids, labels=ids).loss, factors, materialize_grads=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE)


def test_bad_experts_are_refused(tmp_path, mixed):
    engine, separate = RolloutEngine.from_model(mixed), apart(mixed, tmp_path)
    tensors, name = packed(separate), "model.layers.0.mlp.experts.down_proj"
    for changes, message in [
        ({name: tensors[name][:6]}, r"missing tensors \(1\): .*experts\.6\.down_proj"),
        ({name: tensors[name].mT}, r"has shape \(37, 60\)"),
        ({name: tensors[name][0]}, "packed experts are"),
        (separate, "comes twice"),
    ]:
        with pytest.raises(WeightError, match=message):
            engine.update_weights(tensors | changes)
    with pytest.raises(CheckpointError, match=r"num_experts_per_tok \(8\)"):
        RolloutEngine.from_model(make_model("qwen3_moe", num_experts_per_tok=8))
    with pytest.raises(ArgumentError, match="has no experts"):
        RolloutEngine.from_model(make_model(), routed_experts=True)


def test_nan_in_a_router_is_an_error(backend):
    model = make_model("qwen3_moe", norm_topk_prob=True)
    model.model.layers[1].mlp.gate.weight.data[6] = torch.nan
    with pytest.raises(NumericalError):
        RolloutEngine.from_model(model, backend=backend).generate_group(PROMPT, **CALL)


def test_fp8_against_plain_arithmetic_and_a_converted_trainer(tmp_path):
    sizes = {"hidden_size": 132, "moe_intermediate_size": 140, "num_hidden_layers": 1}
    model = make_model("qwen3_moe", **sizes)
    tensors = {name: t.bfloat16().float() for name, t in apart(model, tmp_path).items()}
    converted, x = convert_to_fp8(copy.deepcopy(model)), torch.linspace(-2, 3, 132).sin()[None]

    def product(x, expert, module):
        weight = tensors[f"model.layers.0.mlp.experts.{expert}.{module}_proj.weight"]
        return round_blocks(x, 1, 128) @ round_blocks(weight, 128, 128).T

    best = (x @ tensors["model.layers.0.mlp.gate.weight"].T).softmax(1)[0].topk(3)
    expected = sum(
        share * product(torch.nn.SiLU()(product(x, e, "gate")) * product(x, e, "up"), e, "down")
        for share, e in zip(best.values, best.indices.tolist(), strict=True)
    )
    got = converted.model.layers[0].mlp(x[None])[0]
    torch.testing.assert_close(got.view(1, -1), expected, rtol=0, atol=1e-4)

    group = RolloutEngine.from_model(model, dtype="fp8").generate_group(PROMPT, **CALL)
    ids, ours = group[0].token_ids, torch.tensor(group[0].raw_logprobs)
    theirs = torch.tensor(picked(oracle_logits(converted, PROMPT, ids).log_softmax(-1), ids))
    assert (ours - theirs).abs().median() < TOLERANCE < 0.05 < largest_error(model, group)

    batch = torch.tensor([PROMPT])
    gradients = [
        torch.autograd.grad(m(batch, labels=batch).loss, [*m.parameters()], materialize_grads=True)
        for m in (model, converted)
    ]
    assert cosine(*gradients) > 0.5


@pytest.mark.parametrize("normalise", [False, True])
def test_exact_mode_has_the_gradients_of_transformers(normalise):
    model, ids = make_model("qwen3_moe", norm_topk_prob=normalise), torch.tensor([PROMPT])
    ours, theirs = (
        torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        for loss in (-exact_logprobs(model, ids).mean(), model(ids, labels=ids).loss)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE)


def test_routes_are_those_of_transformers_however_a_token_was_computed(backend, mixed):
    tight = {"kv_cache_tokens": 112, "swap_tokens": 64, "chunk_tokens": 1, "max_step_tokens": 24}
    engine = RolloutEngine.from_model(
        mixed, backend=backend, routed_experts=True, speculation="always", **tight
    )
    for prefix in ([], [], [5, 6]):
        for rollout in engine.generate_group(PROMPT, prefix=prefix, **CALL | {"n": 5}):
            expected = oracle_routes(mixed, PROMPT + prefix + rollout.token_ids[:-1])
            np.testing.assert_array_equal(rollout.routed_experts, expected)
    stats = engine.stats()
    assert stats.cached_tokens and stats.swapped_tokens and stats.accepted_tokens


@pytest.mark.parametrize("through_a_file", [False, True])
def test_recomputation_never_overwrites_the_record(tmp_path, mixed, trained, through_a_file):
    engine = RolloutEngine.from_model(mixed, routed_experts=True)
    assert not engine.collect([PROMPT], groups=1, segment_tokens=8, **CALL)
    if through_a_file:
        engine.save_state(tmp_path / "state")
        engine = RolloutEngine.from_model(mixed, routed_experts=True)
        engine.load_state(tmp_path / "state")
    engine.update_weights(trained)
    for rollout in engine.drain()[0]:
        assert rollout.versions == [0] * 8 + [1] * 12
        old, new = (oracle_routes(m, PROMPT + rollout.token_ids[:-1]) for m in (mixed, trained))
        cut = len(PROMPT) + 7
        assert (old[:cut] != new[:cut]).any()
        np.testing.assert_array_equal(rollout.routed_experts, [*old[:cut], *new[cut:]])


def test_a_state_without_the_record_is_refused(tmp_path, mixed):
    engine = RolloutEngine.from_model(mixed)
    engine.collect([PROMPT], groups=1, segment_tokens=8, **CALL)
    engine.save_state(tmp_path / "state")
    with pytest.raises(StateFileError, match="routed_experts"):
        RolloutEngine.from_model(mixed, routed_experts=True).load_state(tmp_path / "state")


def test_ctrl_c_never_parts_a_token_from_its_route(mixed):
    engine = RolloutEngine.from_model(mixed, routed_experts=True)
    call = {"n": 2, "max_new_tokens": 2, "seed": 0}
    expected = engine.generate_group(PROMPT[:3], **call)

    def at_the_last_step():
        engine.submit(PROMPT[:3], **call)
        engine.step()

    at_the_last_step()
    lines = interrupted(engine.step)
    for line in range(1, lines - 30, 5):
        at_the_last_step()
        with pytest.raises(KeyboardInterrupt):
            interrupted(engine.step, line)
        [group] = drain(engine).values()
        for got, whole in zip(group, expected, strict=True):
            np.testing.assert_array_equal(got.routed_experts, whole.routed_experts)
