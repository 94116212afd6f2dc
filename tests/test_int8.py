"""int8 in the engine: the format, the kernels, the one rule, updates and exact mode."""

import copy

import pytest
import torch
from fp8_oracle import cosine
from hypothesis import given, settings
from hypothesis import strategies as st
from test_fp8 import WAYS_TO_UPDATE, check_update, publish, sample
from tiny import SMOLLM2, make_model, oracle_logits, picked, random_ids

from rollout_engine import ArgumentError, NumericalError, RolloutEngine
from rollout_engine.adapters.settings import Settings
from rollout_engine.kernels import int8
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.quantised import INT8
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.registry import model_spec
from rollout_engine.selftest import expert_checks, int8_checks
from rollout_engine.selftest.subject import Subject, randn
from rollout_engine.training import exact_logprobs

CPU = Subject("cpu", "cpu")
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)])


def whole_runs(kind="qwen2", seed=0, **changes):
    """Its sizes are multiples of 32, and end inside a block of 128."""
    sizes = {"hidden_size": 160, "intermediate_size": 288, "num_attention_heads": 4, "head_dim": 48}
    if kind == "qwen3_moe":
        sizes["moe_intermediate_size"] = 96
    return make_model(kind, seed, **sizes | changes)


def rounded_by_hand(x, bounds_pairs):
    """The format from its description, with a matrix for the rotation."""
    sums = (x.double().unflatten(-1, (-1, 32)) @ HADAMARD.double()).flatten(-2).float()
    blocks = []
    for block in sums.split(128, dim=-1):
        held = [block, block[..., ::2] + block[..., 1::2]] if bounds_pairs else [block]
        factor = 127 / torch.cat(held, dim=-1).abs().amax(-1, keepdim=True)
        blocks.append((block * factor).round() / factor)
    return torch.cat(blocks, dim=-1) / 32**0.5


@pytest.mark.parametrize("quantise", [int8.quantise_weights, int8.quantise_activations])
def test_the_definition(quantise):
    x = randn(50, 288) * torch.logspace(-20, 20, 50)[:, None]
    expected = rounded_by_hand(x, quantise is int8.quantise_activations)
    assert torch.isclose(quantise(x).dequantise(), expected, 1e-5, 0).float().mean() > 0.999


@settings(max_examples=200)
@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=32, max_size=32))
def test_a_pair_of_activations_times_any_two_bytes_fits_16_bits(values):
    codes = int8.quantise_activations(torch.tensor([values])).codes.int().view(-1, 2)
    assert 255 * codes.clamp(min=0).sum(1).max() < 2**15
    assert 255 * codes.clamp(max=0).sum(1).min() >= -(2**15)


@pytest.mark.parametrize("check", [int8_checks.linear, int8_checks.extremes])
def test_native_kernels(isa, check):
    assert check(CPU)["error"] < 2e-5


def test_native_experts(isa):
    assert expert_checks.experts(CPU, INT8)["error"] < 0.05


def test_rows_may_be_written_in_any_pieces(isa):
    cpu, weight, x = CpuKernels(2), randn(70, 160), randn(5, 160, seed=1)
    whole, pieces = (cpu.new_matrix(MatrixSpec.of([70], 160, INT8)) for _ in range(2))
    whole.write_rows(0, weight)
    for start, end in ((45, 70), (0, 3), (3, 45)):
        pieces.write_rows(start, weight[start:end].bfloat16())
    assert cpu.linear(x, pieces).equal(cpu.linear(x, whole))


def errors_against(engine):
    """Returns what measures some short rollouts against a transformers model."""
    groups = engine.generate_groups([random_ids(2, s) for s in range(24)], max_new_tokens=2, seed=0)

    def errors(other):
        found = []
        for group in groups:
            ids = group[0].token_ids
            expected = picked(oracle_logits(other, group.prompt_ids, ids).log_softmax(-1), ids)
            found += [abs(a - b) for a, b in zip(expected, group[0].logprobs, strict=True)]
        return torch.tensor(found)

    return errors


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_log_probabilities_follow_an_independent_oracle(backend, kind):
    """Most tokens agree closely. At the others, a last bit tipped some activation's rounding."""
    model = whole_runs(kind, tie_word_embeddings=kind == "qwen2")
    oracle = copy.deepcopy(model).bfloat16().float()
    oracle.model.rotary_emb = model.model.rotary_emb
    for layer in (m for m in oracle.modules() if isinstance(m, torch.nn.Linear)):
        layer.weight = torch.nn.Parameter(rounded_by_hand(layer.weight.data, False))
        layer.register_forward_pre_hook(lambda _, inputs: rounded_by_hand(inputs[0], True))
    engine = RolloutEngine.from_model(model, dtype="int8", backend=backend)
    assert (engine.config.dtype, engine.config.kv_dtype) == ("int8", "float32")
    errors = errors_against(engine)
    assert errors(oracle).median() < 2e-4 < 5e-3 < errors(model).median()


def test_smollm2_errs_far_less_than_in_fp8():
    """The ratio is about 0.45, and moves by a tenth of that with the instruction set."""
    with RolloutEngine.from_pretrained(SMOLLM2) as engine:
        group = engine.generate_group("Once upon", n=8, max_new_tokens=64, ignore_eos=True, seed=0)
    errors, expected = {}, torch.tensor([rollout.logprobs for rollout in group])
    for dtype in ("int8", "fp8"):
        with RolloutEngine.from_pretrained(SMOLLM2, dtype=dtype) as engine:
            scores = [engine.score("Once upon", rollout.token_ids) for rollout in group]
        errors[dtype] = (torch.tensor(scores) - expected).abs().mean()
    assert 0 < errors["int8"] < 0.6 * errors["fp8"]


def check_the_one_rule(model, **types):
    prompts = [random_ids(9 + 20 * i, i) for i in range(3)]
    keywords = {"n": 5, "max_new_tokens": 20, "seed": 0}
    alone = {"max_running": 1, "threads": 1, "speculation": "off", "max_step_tokens": 8}
    crowded = {"speculation": "always", "kv_cache_tokens": 160, "chunk_tokens": 1}
    expected = RolloutEngine.from_model(model, **types, **alone).generate_groups(
        prompts, **keywords
    )
    engine = RolloutEngine.from_model(model, **types, **crowded)
    assert all(engine.generate_groups(prompts, **keywords) == expected for _ in range(2))
    assert engine.stats().accepted_tokens and engine.stats().preemptions


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_the_one_rule(isa, kind):
    check_the_one_rule(whole_runs(kind), dtype="int8")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("how", WAYS_TO_UPDATE)
def test_an_update_quantises_again(how, tied):
    trained = whole_runs(seed=1, tie_word_embeddings=tied)
    engine = RolloutEngine.from_model(whole_runs(tie_word_embeddings=tied), dtype=INT8)
    expected = sample(RolloutEngine.from_model(trained, dtype="int8"))
    check_update(engine, trained, how, expected)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_exact_mode_has_the_bits_and_nearly_transformers_gradient(kind):
    model = whole_runs(kind, tie_word_embeddings=kind == "qwen2")
    for parameter in model.parameters():
        parameter.data *= 0.3 if parameter.ndim > 1 else 1  # or attention is all or nothing
    engine = RolloutEngine.from_model(model, dtype="int8", kv_dtype="float16")
    batch = engine.generate_group(random_ids(20), n=3, max_new_tokens=8, seed=0).to_tensors()
    logprobs = exact_logprobs(model, batch)
    assert logprobs.equal(batch.tempered_logprobs)
    of_ids = exact_logprobs(model, batch.input_ids, dtype="int8", kv_dtype="float16")
    assert of_ids[:, -8:].equal(logprobs)
    theirs = model(batch.input_ids).logits[:, -9:-1].log_softmax(-1)
    theirs = theirs.gather(2, batch.completion_ids[..., None])
    gradients = (torch.autograd.grad(x.sum(), list(model.parameters())) for x in (logprobs, theirs))
    assert cosine(*gradients) > 0.99


def test_an_fp8_checkpoint_is_widened_and_quantised_again(tmp_path):
    publish(whole_runs(num_hidden_layers=1), tmp_path)
    prompt, ids = random_ids(9), random_ids(30, seed=1)
    ours, widened = (
        torch.tensor(RolloutEngine.from_pretrained(tmp_path, dtype=dtype).score(prompt, ids))
        for dtype in ("int8", "float32")
    )
    assert 0 < (ours - widened).abs().mean() < 0.1 * widened.std()


@pytest.mark.parametrize("tied", [False, True])
def test_the_memory_budget_counts_the_scales_and_the_heads_copy(tied):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "vocab_size": 512}
    spec = model_spec(whole_runs("llama", **sizes).config)
    matrices = Decoder(spec, CpuKernels(1), INT8, tied).parameters.matrices
    stored = sum(matrix.storage.nbytes for matrix in matrices)
    assert ModelConfig(spec, INT8, tied).nbytes == pytest.approx(stored, rel=0.005)


def test_a_bad_weight_is_an_error_and_not_a_number():
    model = whole_runs()
    model.model.layers[1].self_attn.v_proj.weight.data[3, 4] = torch.inf
    with pytest.raises(NumericalError):
        sample(RolloutEngine.from_model(model, dtype="int8"))


def test_refusals(model):
    with pytest.raises(ArgumentError, match=r"multiple of 32 inputs .* one with 60"):
        RolloutEngine.from_model(model, dtype="int8")
    with pytest.raises(ArgumentError, match="kv_dtype"):
        RolloutEngine.from_model(model, kv_dtype="int8")
    with pytest.raises(ArgumentError, match="'int8', which this trainer"):
        Settings({"dtype": "int8"}, {}).check_quantisation(True, "")
