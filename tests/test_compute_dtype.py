"""compute_dtype="bfloat16": products that round their inputs, on each instruction set."""

import copy
from dataclasses import replace

import pytest
import torch
from fp8_oracle import cosine
from test_fp8 import WAYS_TO_UPDATE, check_update, sample
from test_int8 import check_the_one_rule, errors_against
from test_kernels import filled_matrix, randn
from tiny import make_model, random_ids

from rollout_engine import ArgumentError, EngineConfig, NumericalError, RolloutEngine, to_tensors
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.sum_tree import SumTree, add_in_tree
from rollout_engine.training import episode_logprobs, exact_logprobs

ROUNDING = {"compute_dtype": "bfloat16"}


@pytest.fixture
def cpu(isa):
    return CpuKernels(3, rounds_inputs=True)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (32, 64), (77, 61), (400, 1100)])
def test_a_product_is_that_of_the_rounded_inputs_in_any_batch(cpu, gated, outputs, inputs):
    weight = (randn(outputs * (1 + gated), inputs) / inputs**0.5).bfloat16()
    bias, x = randn(len(weight), seed=1), randn(150, inputs, seed=2)
    matrix = filled_matrix(cpu, weight, bias, gated)
    y, expected = cpu.linear(x, matrix), x.bfloat16().double() @ weight.double().T + bias
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    torch.testing.assert_close(y, expected.float(), atol=2e-5, rtol=1e-5)
    for rows in [*range(1, 19), 31, 32, 33, 48, 49, 64, 65]:
        assert cpu.linear(x[5 : 5 + rows], matrix).equal(y[5 : 5 + rows])


def test_inputs_and_weights_round_as_torch_does(cpu):
    values = randn(70, 64) * torch.logspace(-20, 20, 64)
    values[0] = 1 + torch.arange(64) * 2.0**-8  # every second one is a tie
    identity = filled_matrix(cpu, torch.eye(64).bfloat16())
    assert cpu.linear(values, identity).equal(values.bfloat16().float())
    table = cpu.new_matrix(MatrixSpec.of([70], 64, torch.bfloat16))
    for start, end in ((45, 70), (0, 3), (3, 45)):
        table.write_rows(start, values[start:end])
    assert cpu.embed(torch.arange(70, dtype=torch.int32), table).equal(values.bfloat16().float())


@pytest.mark.parametrize("rows", [1, 40])
def test_ranks_have_the_bits_of_one(cpu, rows):
    tree = SumTree.with_leaves(6, 470, 1)
    weight, x = randn(40, 470).bfloat16(), randn(rows, 470, seed=1)

    def product(part):
        matrix = cpu.new_matrix(MatrixSpec.of([40], 470, weight.dtype, tree=part))
        matrix.write_rows(0, weight[:, part.terms])
        return cpu.linear_parts(x[:, part.terms].contiguous(), matrix)

    parts = [product(tree.shard(rank, 3)) for rank in range(3)]
    nodes = [node for part in parts for node in part.nodes]
    assert add_in_tree(nodes, parts[0].fanouts).equal(product(tree))
    torch.testing.assert_close(
        product(tree), x.bfloat16().float() @ weight.float().T, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_log_probabilities_follow_transformers_with_rounded_inputs(backend, kind):
    model = make_model(kind, tie_word_embeddings=kind == "qwen2")
    unrounded = copy.deepcopy(model).bfloat16().float()
    unrounded.model.rotary_emb = model.model.rotary_emb
    oracle = copy.deepcopy(unrounded)
    for layer in (m for m in oracle.modules() if isinstance(m, torch.nn.Linear)):
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    engine = RolloutEngine.from_model(model, backend=backend, **ROUNDING)
    assert (engine.config.dtype, engine.config.kv_dtype) == ("bfloat16", "float32")
    errors = errors_against(engine)
    assert errors(oracle).median() < 2e-4 < 2e-3 < errors(unrounded).median()


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_the_one_rule(isa, kind):
    check_the_one_rule(make_model(kind), **ROUNDING)


def test_two_ranks_have_the_bits_of_one():
    model = make_model()
    with RolloutEngine.from_model(model, tensor_parallel_size=2, **ROUNDING) as ranks:
        assert sample(ranks) == sample(RolloutEngine.from_model(model, **ROUNDING))


@pytest.mark.parametrize("how", WAYS_TO_UPDATE)
def test_an_update_in_fp32_does_not_widen_the_engine(how):
    trained = make_model(seed=1)
    engine = RolloutEngine.from_model(make_model().bfloat16(), **ROUNDING)
    check_update(engine, trained, how, sample(RolloutEngine.from_model(trained, **ROUNDING)))


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_exact_mode_has_the_bits_and_nearly_transformers_gradient(isa, kind):
    model = make_model(kind, tie_word_embeddings=kind == "qwen2")
    for parameter in model.parameters():
        parameter.data *= 0.3 if parameter.ndim > 1 else 1  # or attention is all or nothing
    engine = RolloutEngine.from_model(model, **ROUNDING)
    batch = engine.generate_group(random_ids(20), n=3, max_new_tokens=8, seed=0).to_tensors()
    logprobs = exact_logprobs(model, batch)
    assert logprobs.equal(batch.tempered_logprobs)
    assert exact_logprobs(model, batch.input_ids, **ROUNDING)[:, -8:].equal(logprobs)
    theirs = model(batch.input_ids).logits[:, -9:-1].log_softmax(-1)
    theirs = theirs.gather(2, batch.completion_ids[..., None])
    gradients = (torch.autograd.grad(x.sum(), list(model.parameters())) for x in (logprobs, theirs))
    assert cosine(*gradients) > 0.999


def test_types_that_are_passed_replace_those_of_the_batch():
    model = make_model()
    engine = RolloutEngine.from_model(model, **ROUNDING)
    batch = engine.generate_group(random_ids(20), max_new_tokens=8, seed=0).to_tensors()
    unrounded = replace(batch, compute_dtype="auto")
    for types in ({"dtype": "float32"}, {"compute_dtype": "auto"}):
        scores = exact_logprobs(model, batch, **types)
        assert scores.equal(exact_logprobs(model, unrounded, **types))
        assert not scores.equal(batch.tempered_logprobs)


def test_a_batch_whose_groups_differ_in_it_is_refused(model):
    engines = (RolloutEngine.from_model(model, **o) for o in (ROUNDING, {"dtype": "bfloat16"}))
    batch = to_tensors([engine.generate_group([1, 2], max_new_tokens=2) for engine in engines])
    with pytest.raises(ArgumentError, match="differ in compute_dtype"):
        exact_logprobs(model, batch)
    assert exact_logprobs(model, batch, **ROUNDING)[0].equal(batch.tempered_logprobs[0])


@torch.no_grad()
def test_an_episode_is_replayed_with_its_rounding(model, tokenizer):
    """A replay has torch's attention, whose last bits tip a rounding in some of the episodes."""
    engine = RolloutEngine.from_model(model, tokenizer, **ROUNDING)
    prompts = [random_ids(5, seed) for seed in range(12)]
    episodes = engine.generate_episodes(prompts, max_new_tokens=4, preamble="", seed=0)

    def median_gap(**types):
        gaps = []
        for [episode] in episodes:
            batch = episode.to_tensors()
            replayed = episode_logprobs(model, episode, **types)
            gaps.append((replayed - batch.tempered_logprobs)[batch.completion_mask.bool()])
        return torch.cat(gaps).abs().median()

    assert median_gap() < 0.1 * median_gap(compute_dtype="auto")


def test_a_bad_weight_is_an_error_and_not_a_number(isa):
    model = make_model()
    model.model.layers[1].self_attn.v_proj.weight.data[3, 4] = torch.inf
    with pytest.raises(NumericalError):
        sample(RolloutEngine.from_model(model, **ROUNDING))


def test_refusals():
    for dtype in ("float32", "float16", "fp8", "int8"):
        with pytest.raises(ArgumentError, match=f"compute_dtype.* dtype is '{dtype}'"):
            EngineConfig(dtype=dtype, compute_dtype=torch.bfloat16)
    with pytest.raises(ArgumentError, match="compute_dtype must be one of 'auto', 'bfloat16'"):
        EngineConfig(compute_dtype="float16")
