"""LoRA adapters in the whole engine on the Triton kernels. tests/on_gpu runs some of these too."""

import copy
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from lora_models import adapted
from test_cuda_engine import binaries, calls  # noqa: F401
from test_exact_lora import on_experts_and_routers
from tiny import TOLERANCE, core_of, largest_error, make_model, random_ids

from rollout_engine import EngineStateError, RolloutEngine
from rollout_engine.kernels.cuda import lora_adapter
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.formats import MatrixSpec, named_dtype
from rollout_engine.kernels.lora import Factors, LoraSite
from rollout_engine.selftest.subject import Subject, randn
from rollout_engine.worker import cuda_runner

pytestmark = pytest.mark.usefixtures("one_token_a_step")
exhaustive = pytest.mark.exhaustive

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"  # only on_gpu/ sees a GPU
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"hidden_size": 64, "intermediate_size": 96}
EXPERTS = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PROMPT, CALL = random_ids(5), {"max_new_tokens": 2, "seed": 0}


def on_cuda(model, *processor, **options):
    return RolloutEngine.from_model(model, *processor, backend="cuda", device=DEVICE, **options)


def dense(**settings):
    return adapted(sizes=SIZES, **settings)


def family(kind, sizes):
    """The base, and adapters that differ in rank and in modules. One has several tiles of ranks."""
    wide = on_experts_and_routers if kind == "qwen3_moe" else adapted
    return {
        "small": adapted(kind, sizes=sizes, seed=1, r=1, target_modules=["v_proj", "o_proj"]),
        None: make_model(kind, **sizes),
        "wide": wide(kind, sizes=sizes, seed=2, r=40),
    }


def serving(models, **options):
    engine = on_cuda(models[None], **options)
    for name in filter(None, models):
        engine.load_adapter(name, models[name])
    return engine


def numbers_of(group):
    return [replace(rollout, versions=[]) for rollout in group]


def sample(engine, *names):
    groups = engine.generate_groups([PROMPT] * len(names), adapter=list(names), **CALL)
    return list(map(numbers_of, groups))


def alone(model, **options):
    with on_cuda(model, cuda_graphs=False, **options) as engine:
        return numbers_of(engine.generate_group(PROMPT, **CALL))


KINDS = {
    "qwen2": SIZES,
    "qwen3_moe": EXPERTS,
    "gemma3_text": SIZES | {"layer_types": ["sliding_attention"]},
    "qwen3_5_text": SIZES
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
}
CASES = [
    *((kind, "float32") for kind in KINDS),
    *(("qwen2", dtype) for dtype in ("bfloat16", "float16", "fp8", "int8")),
    *(("qwen3_moe", dtype) for dtype in ("bfloat16", "fp8")),
]


@pytest.mark.parametrize(
    ("kind", "dtype"), [CASES[0], *(pytest.param(*case, marks=exhaustive) for case in CASES[1:])]
)
def test_adapters_in_one_batch_give_what_peft_gives_and_the_bits_that_each_has_alone(kind, dtype):
    if dtype == "fp8" and not Subject("cuda", DEVICE).has_fp8:
        pytest.skip("this GPU has no FP8")
    models = family(kind, KINDS[kind] | ({"head_dim": 32} if dtype == "int8" else {}))
    with serving(models, dtype=dtype, async_scheduling=True) as engine:
        groups = engine.generate_groups([PROMPT] * len(models), adapter=list(models), **CALL)
    for group, model in zip(groups, models.values(), strict=True):
        assert numbers_of(group) == alone(model, dtype=dtype)
        assert dtype != "float32" or largest_error(model, group) < TOLERANCE
    assert len({tuple(group[0].logprobs) for group in groups}) == len(models)


@exhaustive
def test_more_adapters_than_a_tile_has_rows_keep_their_bits():
    settings = {"target_modules": ["k_proj", "up_proj"]}
    models = {str(seed): dense(seed=seed, r=1 + seed, **settings) for seed in range(35)}
    with serving(models | {None: make_model("qwen2", **SIZES)}) as engine:
        call = CALL | {"max_new_tokens": 1}
        groups = engine.generate_groups([[7]] * len(models), adapter=list(models), **call)
        for name in ("0", "31", "34"):
            engine.clear_cache()
            assert engine.generate_group([7], adapter=name, **call)[0] == groups[int(name)][0]
    assert max(map(largest_error, models.values(), groups)) < TOLERANCE


@pytest.mark.parametrize(
    ("dtype", "most"),
    [("bfloat16", 0.005), ("float16", 0.001), ("int8", 0.005), ("fp8", 0.04)],
)
@pytest.mark.parametrize("size", [1e-20, pytest.param(1, marks=exhaustive)])
def test_the_error_of_an_adapters_term_does_not_depend_on_its_size(dtype, most, size):
    """In FP8, nearly all of it comes from the quantised inputs."""
    if dtype == "fp8" and not Subject("cuda", DEVICE).has_fp8:
        pytest.skip("this GPU has no FP8")
    kernels = Subject("cuda", DEVICE).cuda_kernels(named_dtype(dtype))
    matrix = kernels.new_matrix(spec := MatrixSpec.of([128], 256, named_dtype(dtype)))
    pool = kernels.new_lora_pool([LoraSite(spec, [matrix], [["only"]])], 32)
    x, a, b = randn(32, 256), randn(16, 256, seed=1) * size**0.5, randn(128, 16, seed=2) * size**0.5
    pool.write(0, {"only": Factors(a, b, 2.0)})
    pool.plan(np.zeros(32, np.int32))
    shrunk = pool.shrink(x.to(DEVICE), matrix)
    term = pool.expand(torch.zeros(32, 128, device=DEVICE), shrunk, matrix).cpu()
    expected = 2 * x.double() @ a.double().T @ b.double().T
    assert (term - expected).norm() / expected.norm() < most


@exhaustive
def test_graphs_serve_adapters_that_are_loaded_replaced_widened_and_put_to_sleep(monkeypatch):
    monkeypatch.setattr(lora_adapter, "_PIECE_BYTES", 1)  # so that each factor has its own address
    base, first, second, wide = make_model("qwen2", **SIZES), dense(), dense(seed=1), dense(r=33)
    expected = {model: alone(model) for model in (base, first, second, wide)}
    with on_cuda(base, max_step_tokens=4) as engine:
        core_of(engine).model.executor._runner.warm_up()
        engine.load_adapter("a", first)
        assert sample(engine, "a", None) == [expected[first], expected[base]]
        engine.load_adapter("a", source := copy.deepcopy(second))
        for parameter in source.parameters():
            parameter.data.fill_(torch.nan)
        assert sample(engine, "a") == [expected[second]]
        engine.sleep(2)
        engine.load_adapter("b", wide)
        engine.update_weights(base)
        engine.wake()
        assert sample(engine, "b", "a") == [expected[wide], expected[second]]
        engine.unload_adapter("a")
        engine.load_adapter("c", first)
        assert sample(engine, "c", None) == [expected[first], expected[base]]


def warm(model, *processor, **options):
    """As a GPU's engine is when it has been made."""
    engine = on_cuda(model, *processor, **{"max_step_tokens": 2} | options)
    core_of(engine).model.executor._runner.warm_up()
    return engine


def test_only_a_wider_adapter_is_captured_again_and_a_step_still_waits_once(binaries, calls):  # noqa: F811
    engine = warm(make_model("qwen2", **SIZES))

    def counted(function, *arguments, **keywords):
        calls.clear()
        function(*arguments, **keywords)
        return dict(calls)

    def steps(adapter):
        return counted(engine.generate_group, [1], n=2, adapter=adapter, **CALL)

    without = steps(None)
    assert without == {"copy": 4, "synchronize": 2}
    for rank, captures in ((4, 2), (32, 0), (33, 2), (1, 0)):
        assert counted(engine.load_adapter, "a", dense(r=rank)).get("capture", 0) == captures
        assert steps("a") == steps(None) == without

    engine.sleep()
    assert "capture" not in counted(engine.load_adapter, "a", dense(r=65))
    engine.wake()
    assert steps("a")["capture"] == 2 and steps("a") == without


def test_a_pool_does_not_wait_for_the_device(binaries, calls):  # noqa: F811
    """Exact mode fills one for every product of a trainer's pass."""
    kernels, spec = (
        Subject("cuda", "cpu").cuda_kernels(torch.float32),
        MatrixSpec.of([8], 8, torch.float32),
    )
    pool = kernels.new_lora_pool([LoraSite(spec, [kernels.new_matrix(spec)], [["only"]])], 1)
    pool.write(0, {"only": Factors(torch.ones(1, 8), torch.ones(8, 1), 1.0)})
    pool.plan(np.zeros(1, np.int32))
    assert calls == {"copy": 1}


@pytest.mark.parametrize("kind", ["qwen2", pytest.param("qwen3_moe", marks=exhaustive)])
def test_no_kernel_compiles_after_an_adapter_is_loaded(binaries, kind):  # noqa: F811
    models = family(kind, KINDS[kind] | {"max_position_embeddings": 9000})
    engine = warm(models[None], dtype="bfloat16", max_step_tokens=8500)
    engine.load_adapter("wide", models["wide"])
    compiled = set(binaries)
    engine.load_adapter("next", models["wide"])
    for rows in (1, 17, 100, 300, 1500, 3001, 4100):
        call = {"n": min(rows, 64), "adapter": ["wide", "next"], "max_new_tokens": 2}
        engine.clear_cache()
        engine.generate_groups([[1] * rows, [2]], **call)
    assert binaries - compiled == set()


def run_out_of_memory(monkeypatch, owner, name, after):
    right, left = getattr(owner, name), iter(range(after))

    def limited(*arguments):
        if next(left, None) is None:
            raise torch.OutOfMemoryError
        return right(*arguments)

    monkeypatch.setattr(owner, name, limited)


@pytest.mark.parametrize(
    ("owner", "name", "after", "message"),
    [
        pytest.param(Interpreter, "empty", 3, "an adapter of", marks=exhaustive),
        (cuda_runner.CudaModelRunner, "_forward", 2, "steps with adapters"),
    ],
    ids=["while copying", "while capturing"],
)
def test_a_replacement_that_finds_the_device_full_leaves_the_old_adapter(
    monkeypatch, owner, name, after, message
):
    engine = on_cuda(dense(), max_step_tokens=2)
    core_of(engine).model.executor._runner._warms_up = True
    expected, wide = engine.score([1], [2]), dense(r=40)
    with monkeypatch.context() as patch:
        run_out_of_memory(patch, owner, name, after)
        with pytest.raises(EngineStateError, match=f"too little for {message}.*unload an adapter"):
            engine.update_weights(factors_of(wide), peft_config=wide.peft_config)
    engine.clear_cache()
    assert engine.score([1], [2]) == expected and engine.version == 0


def factors_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if "lora_" in name}


def test_adapters_take_only_what_the_cache_and_the_steps_leave(monkeypatch):
    monkeypatch.setattr(Interpreter, "free_and_total_bytes", lambda _: (2 << 30, 2 << 30))
    sizes = SIZES | {"max_position_embeddings": 2**16}
    base, large = make_model("qwen2", **sizes), adapted(sizes=sizes, r=100)
    engine = on_cuda(base, memory_fraction=1, max_step_tokens=16)
    for name in ("a", "b", "b"):  # a replacement does not count twice
        engine.load_adapter(name, large)
    with pytest.raises(EngineStateError, match=r"needs 0\.4 MiB.*leave 0\.2 MiB.*memory_fraction"):
        engine.load_adapter("c", large)
    assert engine.adapters == ["a", "b"]
    engine.unload_adapter("a")
    engine.load_adapter("c", large)

    roomy = on_cuda(base, memory_fraction=0.25, max_step_tokens=16)
    for name in "abc":
        roomy.load_adapter(name, large)


def test_an_adapters_memory_is_freed_without_a_collection(monkeypatch):
    buffers, empty = [], Interpreter.empty

    def watched(*arguments):
        buffers.append(weakref.ref(buffer := empty(*arguments)))
        return buffer

    def held():
        return sum(buffer() is not None for buffer in buffers)

    engine, adapter = on_cuda(make_model("qwen2", **SIZES)), dense()
    monkeypatch.setattr(Interpreter, "empty", watched)
    gc.disable()
    try:
        engine.load_adapter("a", adapter)
        of_one = held()
        engine.load_adapter("a", adapter)
        assert held() == of_one > 0
        engine.unload_adapter("a")
        assert not held()
        engine.load_adapter("a", adapter)
        engine.close()
        assert not held()
    finally:
        gc.enable()


@exhaustive
@pytest.mark.parametrize(
    ("kind", "sizes", "dtype"),
    [
        ("qwen2", SIZES, "bfloat16"),
        ("qwen2", SIZES | {"head_dim": 128, "intermediate_size": 300}, "fp8"),
        ("qwen3_moe", EXPERTS, "float16"),
    ],
)
def test_the_number_of_ranks_changes_no_bit(kind, sizes, dtype):
    if DEVICE != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    models, results = family(kind, sizes), []
    for ranks in (1, 2):
        with serving(models, dtype=dtype, tensor_parallel_size=ranks) as engine:
            results.append(sample(engine, *models))
    assert results[0] == results[1]


@exhaustive
def test_a_rank_without_room_refuses_for_all(monkeypatch):
    with on_cuda(dense(), tensor_parallel_size=2) as engine:
        expected, other = sample(engine, "default"), dense(seed=1, r=40)
        with monkeypatch.context() as patch:  # which reaches only the first rank
            run_out_of_memory(patch, Interpreter, "empty", after=0)
            with pytest.raises(EngineStateError, match="too little for an adapter"):
                engine.load_adapter("default", other)
        engine.clear_cache()
        assert sample(engine, "default") == expected
        engine.load_adapter("default", other)
        assert sample(engine, "default") == [alone(other)]
