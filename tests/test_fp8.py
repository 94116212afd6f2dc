"""FP8 in the engine: the format, the kernels, the cache, updates and published checkpoints."""

import copy
import json

import pytest
import torch
from fp8_oracle import oracle_model, round_blocks
from safetensors.torch import load_file, save_file
from tiny import core_of, make_model, oracle_logits, picked, random_ids, without_versions
from transformers import AutoModelForCausalLM

from rollout_engine import (
    CheckpointError,
    NumericalError,
    RolloutEngine,
    WeightError,
    _native,
)
from rollout_engine.kernels import fp8
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import BLOCKS, FP8, GROUPS, TOKEN_GROUPS, Quantised
from rollout_engine.selftest import attention_checks, fp8_checks
from rollout_engine.selftest.subject import Subject, randn
from rollout_engine.training.fp8_arithmetic import HostArithmetic

CPU = Subject("cpu", "cpu")
WIDE = {"hidden_size": 132, "intermediate_size": 270}
ALL_CODES = torch.arange(256, dtype=torch.uint8).view(FP8)


def sample(engine):
    return without_versions(engine.generate_group(random_ids(20), n=2, max_new_tokens=8, seed=0))


def test_the_definition_rounds_as_torch_does():
    values = fp8_checks.codes_and_ties()
    quantised = fp8.quantise(values, GROUPS)
    assert quantised.codes.view(torch.uint8).equal(values.to(FP8).view(torch.uint8))
    assert len(quantised.codes.view(torch.uint8).unique()) == 254  # all but the two NaNs


@pytest.mark.parametrize("tiling", [GROUPS, BLOCKS, TOKEN_GROUPS])
def test_the_definition_block_by_block(tiling):
    x = randn(130, 260) * torch.logspace(-20, 20, 260)
    x[:128, :128] = 0
    quantised = fp8.quantise(x, tiling)
    assert quantised.dequantise().equal(round_blocks(x, *tiling))
    assert quantised.scales.dtype == torch.float32 and (quantised.scales > 0).all()


@pytest.mark.parametrize("check", ["quantiser", "linear", "training_products"])
def test_native_kernels(isa, check):
    assert isinstance(getattr(fp8_checks, check)(CPU), dict)  # a check raises if it fails


def test_every_code_widens_exactly(isa):
    finite = ALL_CODES.view(torch.uint8).masked_fill(ALL_CODES.float().isnan(), 0).view(FP8)
    quantised = Quantised(finite.view(2, 128), torch.ones(2, 1), GROUPS)
    assert HostArithmetic(1).dequantise(quantised).flatten().equal(finite.float())
    cpu = CpuKernels(1)
    matrix = cpu.new_matrix(MatrixSpec.of([256], 1, FP8))
    matrix.write_rows(0, Quantised(finite.view(256, 1), torch.ones(2, 1), BLOCKS))
    for rows in (1, 5, 30):
        assert cpu.linear(torch.full((rows, 1), 448.0), matrix)[-1].equal(448 * finite.float())

    activations, identity = (
        fp8_checks.codes_and_ties(),
        cpu.new_matrix(MatrixSpec.of([128], 128, FP8)),
    )
    identity.write_rows(0, Quantised(torch.eye(128).to(FP8), torch.ones(1, 1), BLOCKS))
    assert cpu.linear(activations, identity).equal(activations.to(FP8).float())


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float16, FP8])
@pytest.mark.parametrize("shape", [(6, 2, 10), (9, 3, 64), (2, 1, 200)])
def test_attention_on_a_narrow_cache(isa, kv_dtype, shape):
    figures = attention_checks.however_cut(
        CPU, torch.float32, CacheShape(1, *shape), 150, 140, kv_dtype
    )
    assert figures["error"] < 3e-5


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_as_torch_does(isa, kv_dtype):
    """A row that sees only itself returns its own value."""
    numbers = torch.arange(-(2**15), 2**15).short().view(kv_dtype).float()
    numbers = numbers[numbers.isfinite() & (numbers.abs() > 1e-30)].sort().values
    ties = numbers[:-1] / 2 + numbers[1:] / 2
    values = torch.cat([numbers, ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])
    values = torch.cat([values, values.new_zeros(-len(values) % 256)]).view(-1, 256)
    layer = attention_checks.OneLayer(CpuKernels(1, kv_dtype), CacheShape(1, 1, 1, 256), window=1)
    layout = attention_checks.sequence_layout(range(128), 0, len(values))
    got = layer.attend(torch.cat([torch.zeros(len(values), 512), values], dim=1), layout)
    assert got.equal(values.to(kv_dtype).float())


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_log_probabilities_follow_an_independent_oracle(backend, kind):
    """Most tokens agree closely. At the others, a last bit tipped some activation's rounding."""
    model = make_model(kind, **WIDE, tie_word_embeddings=kind == "qwen2")
    engine = RolloutEngine.from_model(model, dtype="fp8", backend=backend)
    assert (engine.config.dtype, engine.config.kv_dtype) == ("fp8", "float32")
    prompts = [random_ids(2, seed) for seed in range(12)]
    errors = {}
    for name, oracle in (("fp8", oracle_model(model)), ("plain", model)):
        errors[name] = []
        for group in engine.generate_groups(prompts, max_new_tokens=3, seed=0):
            ids = group[0].token_ids
            expected = picked(oracle_logits(oracle, group.prompt_ids, ids).log_softmax(-1), ids)
            errors[name] += [abs(a - b) for a, b in zip(expected, group[0].logprobs, strict=True)]
    assert torch.tensor(errors["fp8"]).quantile(0.75) < 2e-4
    assert torch.tensor(errors["plain"]).median() > 1e-2


def test_a_narrow_cache_holds_more_and_errs_by_its_precision(model):
    prompt, completion = random_ids(20), random_ids(60, seed=1)
    scores, tokens = {}, {}
    for kv_dtype in ("float32", "float16", "bfloat16", "fp8"):
        engine = RolloutEngine.from_model(model, kv_dtype=kv_dtype, memory_fraction=1e-4)
        assert engine.config.kv_dtype == kv_dtype
        scores[kv_dtype] = torch.tensor(engine.score(prompt, completion))
        tokens[kv_dtype] = engine.config.kv_cache_tokens
    errors = [float((s - scores["float32"]).abs().mean()) for s in scores.values()]
    assert 0 < errors[1] < 0.003 < errors[2] < 0.02 < errors[3] < 0.2
    assert tokens["fp8"] > tokens["bfloat16"] > 1.9 * tokens["float32"]


def test_quantised_layers_take_half_the_memory():
    cpu = CpuKernels(1)
    narrow, wide = (
        cpu.new_matrix(MatrixSpec.of([1536, 1536], 576, dtype, gated=True))
        for dtype in (FP8, torch.bfloat16)
    )
    assert 2 * narrow.native.storage_bytes == wide.native.storage_bytes
    assert narrow.scales.table.shape == (24, 5)


WAYS_TO_UPDATE = ["module", "bfloat16", "staged", "in place", "asleep"]


def check_update(engine, trained, how, expected):
    assert sample(engine) != expected
    engine.sleep(2 if how == "asleep" else 1)
    sources = {"module": trained, "bfloat16": copy.deepcopy(trained).bfloat16()}
    engine.update_weights(sources.get(how, trained.named_parameters()), staged=how != "in place")
    engine.wake()
    assert sample(engine) == expected


@pytest.mark.parametrize("how", WAYS_TO_UPDATE)
def test_an_update_recomputes_the_scales(how):
    trained = make_model("qwen2", seed=1, **WIDE)
    trained.model.layers[0].mlp.up_proj.weight.data[:128] *= 1000
    engine = RolloutEngine.from_model(make_model("qwen2", **WIDE), dtype=FP8)
    expected = sample(RolloutEngine.from_model(trained, dtype="fp8"))
    check_update(engine, trained, how, expected)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("option", ["dtype", "kv_dtype"])
def test_bad_weights_are_an_error_and_not_a_number(isa, bad, option):
    model = make_model()
    model.model.layers[1].self_attn.v_proj.weight.data[3, 4] = bad
    with pytest.raises(NumericalError):
        sample(RolloutEngine.from_model(model, **{option: "fp8"}))


QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
QWEN["weight_block_size"] = [128, 128]
SCHEME = {"weights": {"type": "float", "strategy": "block", "block_structure": [128, 128]}}
SCHEME["input_activations"] = {"strategy": "group", "group_size": 128, "dynamic": True}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"group_0": SCHEME}}


def publish(model, folder, config=QWEN, suffix="_scale_inv", edit=lambda tensors: None):
    """As Qwen3's FP8 checkpoints are, with scales in bf16. They are not those we would choose."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        quantised = fp8.quantise(tensors[name], BLOCKS)
        tensors[name] = (quantised.codes.float() * 0.7).to(FP8)
        tensors[name + suffix] = (quantised.scales / 0.7).bfloat16()
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return tensors


@pytest.fixture(scope="module")
def blocky():
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}
    return make_model("qwen3", dtype=torch.bfloat16, num_hidden_layers=1, **sizes)


@pytest.mark.parametrize(("config", "suffix"), [(QWEN, "_scale_inv"), (COMPRESSED, "_scale")])
def test_a_published_checkpoint_keeps_its_codes(blocky, tmp_path, config, suffix):
    tensors = publish(blocky, tmp_path, config, suffix)
    engine = RolloutEngine.from_pretrained(tmp_path, backend="reference")
    assert engine.config.dtype == "fp8"
    down = core_of(engine).model.executor.model.layers[0].mlp._down
    name = "model.layers.0.mlp.down_proj.weight"
    assert down.weight.view(torch.uint8).equal(tensors[name].view(torch.uint8))
    assert down.scales.table.equal(tensors[name + suffix].float())

    engine = RolloutEngine.from_pretrained(tmp_path)
    expected = sample(engine)
    for source, staged in ((tensors, True), (tensors.items(), True), (tensors.items(), False)):
        engine.sleep(2)
        engine.update_weights(source, staged=staged)
        engine.wake()
        assert sample(engine) == expected
    assert engine.config.dtype == "fp8"


def test_a_published_checkpoint_reads_as_in_transformers(blocky, tmp_path):
    quantizers = pytest.importorskip("transformers.integrations.finegrained_fp8")
    if not hasattr(quantizers, "Fp8Dequantize"):
        pytest.skip("this transformers cannot read FP8 without a GPU")
    publish(blocky, tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    prompt, ids = random_ids(9), random_ids(30, seed=1)
    expected = torch.tensor(picked(oracle_logits(theirs, prompt, ids).log_softmax(-1), ids))
    widened = RolloutEngine.from_pretrained(tmp_path, dtype="float32").score(prompt, ids)
    torch.testing.assert_close(torch.tensor(widened), expected, atol=2e-4, rtol=0)
    quantised = torch.tensor(RolloutEngine.from_pretrained(tmp_path).score(prompt, ids))
    assert 0 < (quantised - expected).abs().mean() < 0.1 * expected.std()


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("config", "edit", "named"),
    [
        (QWEN | {"weight_block_size": None}, len, "weight_block_size=None"),
        (QWEN | {"weight_block_size": [64, 64]}, len, "weight_block_size"),
        (QWEN | {"activation_scheme": "static"}, len, "activation_scheme='static'"),
        (COMPRESSED | {"kv_cache_scheme": {"num_bits": 8}}, len, "kv_cache_scheme"),
        (COMPRESSED | {"config_groups": {"a": {"weights": {}}}}, len, "block_structure"),
        (QWEN, lambda t: t.pop(f"{UP}_scale_inv"), "without its scales"),
        (QWEN, lambda t: t.update({f"{UP}_scale_inv": torch.ones(1, 1)}), r"need \(3, 2\)"),
        (QWEN, lambda t: t.update({UP: t[UP].bfloat16()}), "no matrix .* in FP8"),
        (
            QWEN,
            lambda t: t.update({UP: t[UP].bfloat16()}) or t.pop(f"{UP}_scale_inv"),
            "pass dtype",
        ),
    ],
)
def test_other_quantised_checkpoints_are_refused(blocky, tmp_path, config, edit, named):
    publish(blocky, tmp_path, config, edit=edit)
    with pytest.raises((CheckpointError, WeightError), match=named):
        RolloutEngine.from_pretrained(tmp_path)


def test_a_published_nan_code_is_an_error(blocky, tmp_path):
    publish(blocky, tmp_path, edit=lambda t: t[UP].view(torch.uint8)[5, 5].fill_(0xFF))
    with pytest.raises(NumericalError):
        sample(RolloutEngine.from_pretrained(tmp_path))


def test_the_extension_checks_scales():
    cpu = CpuKernels(1)
    matrix = cpu.new_matrix(MatrixSpec.of([3], 200, FP8))
    table, rows = matrix.scales.table.numpy(), matrix.scales.rows.numpy()
    for arguments in ((table[:, :1].copy(), rows), (table, rows[:2]), (table, rows + 1)):
        with pytest.raises(ValueError, match="scales"):
            matrix.native.bind_scales(*arguments)
    with pytest.raises(ValueError, match="no embedding table"):
        cpu.embed(torch.zeros(1, dtype=torch.int32), matrix)
    values, codes = torch.zeros(3, 200).numpy(), torch.zeros(3, 200, dtype=torch.uint8).numpy()
    with pytest.raises(ValueError, match="do not fit"):
        _native.quantise(_native.Device("portable", 1), values, codes, table, *GROUPS)
