"""The whole engine on the Triton kernels in the interpreter: results, graphs, and set-up."""

import gc
import inspect
import os
import re
import subprocess
import sys
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import TOLERANCE, core_of, drain, make_model, random_ids, without_versions

from bench.shapes import SHAPES
from rollout_engine import (
    ArgumentError,
    CheckpointError,
    EngineConfig,
    NumericalError,
    RolloutEngine,
)
from rollout_engine.cache.layout import StateMetadata
from rollout_engine.kernels.cuda.sampler import Sampler
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.lora import Factors
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.registry import model_spec
from rollout_engine.models.spec import Experts
from rollout_engine.selftest.attention_checks import sequence_layout
from rollout_engine.selftest.models import shape_config
from rollout_engine.worker import backends, cuda_runner, cuda_sampling
from rollout_engine.worker.cuda_graphs import GRAPH_ROWS, bucket
from rollout_engine.worker.cuda_kernels import cuda_kernels
from rollout_engine.worker.working_memory import step_bytes

pytestmark = pytest.mark.usefixtures("one_token_a_step")

SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


def interpreted(model, *tokenizer, **options):
    return RolloutEngine.from_model(model, *tokenizer, backend="cuda", device="cpu", **options)


@pytest.fixture(scope="module")
def one_layer():
    return make_model(num_hidden_layers=1, num_key_value_heads=1)


@pytest.mark.parametrize(
    ("kind", "overrides", "keywords"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"top_k": 20, "top_logprobs": 3}),
        ("qwen3", {"vocab_size": 300, **SLIDING}, {"min_new_tokens": 2, "frequency_penalty": 2}),
        ("qwen3_moe", {"num_hidden_layers": 1, "num_experts": 4, "norm_topk_prob": True}, {}),
    ],
)
def test_it_draws_the_tokens_of_the_other_back_ends(tokenizer, kind, overrides, keywords):
    model = make_model(kind, eos_token_id=256, **overrides)
    call = {"n": 2, "max_new_tokens": 4, "temperature": 3, "seed": 5, **keywords}
    options = {"routed_experts": kind == "qwen3_moe"}
    got = interpreted(model, tokenizer, **options).generate_group(random_ids(18), **call)
    for backend in ("cpu", "reference"):
        engine = RolloutEngine.from_model(model, tokenizer, backend=backend, **options)
        for ours, theirs in zip(got, engine.generate_group(got.prompt_ids, **call), strict=True):
            assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
            np.testing.assert_array_equal(ours.routed_experts, theirs.routed_experts)
            for name in ("logprobs", "raw_logprobs", "tempered_logprobs"):
                assert getattr(ours, name) == pytest.approx(getattr(theirs, name), abs=TOLERANCE)
            for top, expected in zip(
                ours.top_logprobs or (), theirs.top_logprobs or (), strict=True
            ):
                assert list(top) == list(expected) and top == pytest.approx(expected, abs=TOLERANCE)


def test_the_one_rule_across_splits():
    """The prompt ends just before a split does, so siblings cross it on their own pages."""
    model = make_model(num_hidden_layers=1, num_key_value_heads=1, max_position_embeddings=600)
    engine, prompt = interpreted(model, dtype="float16", max_step_tokens=128), random_ids(510)
    keywords = {"max_new_tokens": 5, "seed": 0}
    group = engine.generate_group(prompt, n=3, **keywords)
    assert engine.generate_group(prompt, first_index=2, **keywords)[0] == group[2]
    assert engine.score(prompt, group[1].token_ids) == group[1].tempered_logprobs
    # More rows than are ever spread: one tile folds all three splits itself.
    longer = engine.score(prompt, group[1].token_ids + random_ids(50))
    assert longer[:5] == group[1].tempered_logprobs


def test_buckets_are_few_and_pad_little():
    sizes = {rows: bucket(rows) for rows in range(1, GRAPH_ROWS + 1)}
    assert all(rows <= size <= max(rows + 15, rows * 1.25) for rows, size in sizes.items())
    assert all(size - rows < 256 for rows, size in sizes.items())
    assert all(sizes[size] == size for size in sizes.values())
    assert len(set(sizes.values())) == 36


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: counts.update([name]) or method(*a))

    count(Interpreter, "capture")
    count(Interpreter, "wait")
    count(type(Interpreter().mark()), "synchronize")
    count(Upload, "copy")
    return counts


def test_a_bucket_is_captured_once_and_a_step_waits_once(one_layer, calls):
    engine = interpreted(one_layer)
    calls.clear()
    engine.generate_group([1, 2, 3], n=4, max_new_tokens=3, repetition_penalty=1.1)
    assert calls == {"capture": 2, "copy": 6, "synchronize": 3}  # the forward pass, and sampling
    engine.update_weights(one_layer)
    assert calls["wait"] == 1 + len(list(one_layer.parameters()))  # it drains first
    engine.sleep()
    engine.wake()
    calls.clear()
    engine.generate_group([1, 2, 3, 4], n=3, max_new_tokens=2, repetition_penalty=1.1)
    assert calls == {"copy": 4, "synchronize": 2}


def test_a_step_that_is_planned_ahead_takes_its_tokens_on_the_device(one_layer):
    call = {"n": 2, "max_new_tokens": [3, 5], "repetition_penalty": 1.5, "seed": 0}
    serial, overlapped = (interpreted(one_layer, async_scheduling=on) for on in (False, True))
    prompts = [random_ids(14), [4]]
    assert overlapped.generate_groups(prompts, **call) == serial.generate_groups(prompts, **call)


def test_graphs_follow_a_buffer_that_grows_and_large_steps_do_without(
    one_layer, calls, monkeypatch
):
    def run(**options):
        engine = interpreted(one_layer, **options)
        call = {"n": 2, "max_new_tokens": 2, "seed": 0}
        return [engine.generate_group(random_ids(length), **call) for length in (5, 17)]

    expected = run(cuda_graphs=False)
    assert not calls["capture"]
    monkeypatch.setattr(cuda_runner, "_UPLOAD_WORDS", 0)  # each longer prompt makes it grow
    monkeypatch.setattr(cuda_runner, "GRAPH_ROWS", 4)
    monkeypatch.setattr(cuda_sampling, "LOGIT_ROWS", 1)
    assert run() == expected
    assert calls["capture"] == 2 + 1  # sampling has a buffer of its own


def test_draws_never_move_what_a_graph_reads(one_layer, calls, monkeypatch):
    """Only the first tensor-parallel rank has draws, and it must not capture alone."""
    monkeypatch.setattr(cuda_runner, "_UPLOAD_WORDS", 200)
    monkeypatch.setattr(cuda_sampling, "_upload_words", lambda vocabulary: 0)
    engine = interpreted(one_layer)
    for biased in (1, 200):
        engine.generate_group([1], max_new_tokens=1, logit_bias=dict.fromkeys(range(biased), 1))
    assert calls["capture"] == 1 + 2  # only the graph of sampling is captured again


def test_a_constrained_run_stays_in_graphs_and_drafts_change_nothing(tokenizer, monkeypatch):
    model = make_model(num_hidden_layers=1, num_key_value_heads=1, eos_token_id=256)
    call = {"n": 2, "max_new_tokens": 8, "temperature": 2, "seed": 0, "entropy": True}
    call |= {"regex": "[a-z]=[0-9]", "logit_bias": {tokenizer.vocab["7"]: 3}}
    plain = interpreted(model, tokenizer, cuda_graphs=False).generate_group([1, 2], **call)
    on_cpu = RolloutEngine.from_model(model, tokenizer).generate_group([1, 2], **call)
    for ours, theirs in zip(plain, on_cpu, strict=True):
        assert re.fullmatch(call["regex"], ours.text) and ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=TOLERANCE)
        assert ours.entropies == pytest.approx(theirs.entropies, abs=TOLERANCE)

    monkeypatch.setattr(Sampler, "unpack", lambda *_: pytest.fail("a step ran without a graph"))
    engine = interpreted(model, tokenizer, speculation="always", async_scheduling=True)
    assert engine.generate_group([1, 2], **call) == plain
    assert engine.stats().accepted_tokens


def test_more_bitmasks_than_graphs_have_room_for_move_no_buffer(one_layer, calls, monkeypatch):
    def run(engine, allowed):
        tickets = [engine.submit([1], max_new_tokens=1, allowed_token_ids=[id]) for id in allowed]
        groups = drain(engine)
        assert [groups[ticket][0].token_ids[0] for ticket in tickets] == allowed

    monkeypatch.setattr(cuda_sampling, "_GRAPH_DRAWS", 1)
    monkeypatch.setattr(cuda_sampling, "LOGIT_ROWS", 1)
    engine = interpreted(one_layer)
    calls.clear()
    for allowed in ([5], [6, 7], [9]):
        run(engine, allowed)
    assert calls["capture"] == 2 + 1 and not calls["wait"]


def test_top_scores_that_take_several_parts_are_the_rollouts(one_layer, monkeypatch):
    monkeypatch.setattr(cuda_sampling, "LOGIT_ROWS", 1)
    engine = interpreted(one_layer)
    [rollout] = engine.generate_group([1, 2], max_new_tokens=2, top_logprobs=1024, seed=0)
    assert engine.score_top([1, 2], rollout.token_ids, 1024) == rollout.top_logprobs
    assert len(rollout.top_logprobs[0]) == one_layer.config.vocab_size


def test_graphs_captured_on_padding_serve_every_later_step(one_layer, calls):
    call = {"n": 2, "max_new_tokens": 3, "seed": 0}
    engine = interpreted(one_layer, max_step_tokens=3, swap_tokens=16)
    core_of(engine).model.executor.runner.warm_up()
    assert calls["capture"] == 3 + 3 * 3  # each size has three graphs for sampling
    eager = interpreted(one_layer, cuda_graphs=False)
    assert engine.generate_group([1, 2, 3, 4], **call) == eager.generate_group([1, 2, 3, 4], **call)
    for keywords in ({"min_p": 0.1, "n": 3}, {"presence_penalty": 2, "top_k": 9}):
        own = call | keywords | {"max_new_tokens": 2}
        assert engine.generate_group([1], **own) == eager.generate_group([1], **own)
    assert calls["capture"] == 12


def specialisation(argument):
    """What Triton compiles a kernel for, of an argument that is not a constant."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return (argument == 1, argument % 16 == 0) if type(argument) is int else type(argument)


@pytest.fixture
def binaries(monkeypatch):
    """Notes the binary that each launch would need on a GPU. Nothing runs, and results are 0."""
    needed = set()

    def launch(target, kernel, grid, *arguments, **meta):
        parameters = inspect.signature(kernel.fn).parameters
        general = kernel.kwargs.get("do_not_specialize") or ()
        named = dict(zip(parameters, arguments, strict=False)) | meta
        key = {
            name: specialisation(value)
            if name in parameters and "constexpr" not in str(parameters[name].annotation)
            else value
            for name, value in named.items()
            if name not in general
        }
        needed.add(f"{kernel.fn.__name__} {key}")

    monkeypatch.setattr(Interpreter, "launch", launch)
    monkeypatch.setattr(Interpreter, "empty", lambda _, shape, t: torch.zeros(shape, dtype=t))
    return needed


@pytest.mark.parametrize(
    ("kind", "options"), [("qwen3", {}), ("qwen3", {"cuda_graphs": False}), ("qwen3_moe", {})]
)
def test_no_kernel_compiles_after_the_warm_up(binaries, kind, options):
    model = make_model(kind, num_hidden_layers=1, max_position_embeddings=9000)
    engine = interpreted(model, dtype="bfloat16", max_step_tokens=8500, **options)
    core_of(engine).model.executor.runner.warm_up()
    warm = set(binaries)
    call = {"max_new_tokens": 2, "ignore_eos": True}
    for rows in (1, 3, 17, 50, 100, 200, 300, 700, 1500, 3001, 4100, 6000, 8300):
        engine.clear_cache()
        engine.generate_group([1] * rows, n=min(rows, 256), **call)
    engine.generate_group([1], n=3, top_k=3, top_p=0.5, presence_penalty=1, top_logprobs=2, **call)
    engine.generate_group([1], allowed_token_ids=[0], logit_bias={0: 1}, entropy=True, **call)
    assert binaries - warm == set()


def test_closing_frees_the_graphs_without_a_collection(one_layer):
    engine = interpreted(one_layer)
    engine.generate_group([1], max_new_tokens=1)
    worker = core_of(engine).model.executor
    [graph] = (weakref.ref(replay) for replay in worker.runner._graphs._graphs.values())
    gc.disable()
    try:
        engine.close()
        assert graph() is None
    finally:
        gc.enable()


def test_swapped_rollouts_keep_their_bits(one_layer):
    prompts, call = [random_ids(15, seed) for seed in range(2)], {"max_new_tokens": 4, "seed": 0}
    tight = interpreted(one_layer, kv_cache_tokens=32, swap_tokens=64, chunk_tokens=1)
    expected = interpreted(one_layer).generate_groups(prompts, **call)
    assert tight.generate_groups(prompts, **call) == expected
    assert tight.stats().swapped_tokens


def test_nan_fails_the_call_and_leaves_nothing_behind(one_layer):
    engine, call = interpreted(one_layer), {"n": 2, "max_new_tokens": 2, "seed": 0}
    expected = without_versions(engine.generate_group([1, 2, 3], **call))
    engine.update_weights({k: v * torch.nan for k, v in one_layer.state_dict().items()})
    with pytest.raises(NumericalError):
        engine.generate_group(random_ids(7), **call)
    with torch.inference_mode(), torch.autocast("cpu"):
        engine.update_weights(one_layer)
        ticket = engine.submit([1, 2, 3], **call)
        engine.step()
    assert without_versions(drain(engine)[ticket]) == expected


def test_the_cache_has_the_models_type_unless_asked(one_layer):
    assert interpreted(one_layer, dtype="bfloat16").config.kv_dtype == "bfloat16"
    engine = interpreted(one_layer, kv_dtype="float16")
    assert (engine.config.backend, engine.config.device, engine.config.kv_dtype) == (
        "cuda",
        "cpu",
        "float16",
    )
    scores, exact = (
        e.score([1, 2, 3], [4, 5]) for e in (engine, RolloutEngine.from_model(one_layer))
    )
    assert scores != pytest.approx(exact, abs=1e-5) and scores == pytest.approx(exact, abs=0.003)


@pytest.fixture
def pool_bytes(monkeypatch):
    """Of an engine on a device of 8 GiB."""
    model = make_model(max_position_embeddings=2**16)

    def pool_bytes(free_gib, **options):
        monkeypatch.setattr(
            Interpreter, "free_and_total_bytes", lambda _: (int(free_gib * 2**30), 8 << 30)
        )
        return interpreted(model, **options).config.kv_cache_tokens * 2 * 2 * 2 * 10 * 4

    return pool_bytes


def test_the_pool_is_sized_from_free_memory(pool_bytes):
    assert pool_bytes(8) == pytest.approx(4 << 30, rel=1e-4)
    assert pool_bytes(8, memory_fraction=0.25) == pytest.approx(2 << 30, rel=1e-4)
    assert 0.9 * 2**30 < pool_bytes(2) < 2**30  # a step needs the rest
    with pytest.raises(ArgumentError, match=r"kv_cache_tokens is 5000000.*at most"):
        pool_bytes(2, kv_cache_tokens=5_000_000)
    with pytest.raises(ArgumentError, match=r"0.5 GiB free, but the weights"):
        pool_bytes(0.5)


def test_device_fraction_bounds_all_that_the_engine_takes(pool_bytes):
    # It is the only bound, and leaves what an engine has that may take all of 7 GiB.
    assert pool_bytes(8, device_fraction=7 / 8) == pool_bytes(7, memory_fraction=1) > 5 << 30
    assert pool_bytes(7, device_fraction=7 / 8) == pool_bytes(8, device_fraction=7 / 8) < 6 << 30
    assert pool_bytes(8, device_fraction=7 / 8, memory_fraction=0.5) == pool_bytes(8)
    staging = pool_bytes(8, device_fraction=0.5) - pool_bytes(8, device_fraction=0.5, swap_tokens=1)
    assert staging == pytest.approx(64 << 20, rel=1e-3)
    with pytest.raises(ArgumentError, match=r"is 6\.0 GiB, but cpu has only 5\.0 of its 8\.0 GiB"):
        pool_bytes(5, device_fraction=0.75)
    with pytest.raises(ArgumentError, match=r"is 0\.8 GiB, but .* working memory take 1\.0 GiB"):
        pool_bytes(8, device_fraction=0.1)
    assert pool_bytes(5, device_fraction=0.75, kv_cache_tokens=16) == 16 * 320


def two_layers(name, experts):
    spec = model_spec(shape_config(name))
    shape = replace(spec.cache_shape, layers=2)
    return replace(spec, cache_shape=shape, experts=experts, model_type="qwen3_moe")


@pytest.mark.parametrize(
    "spec",
    [
        *(
            two_layers(name, experts)
            for name in ("qwen3-8b", "qwen3-0.6b")
            for experts in (None, Experts((0, 1), 16, 8, 768, True))
        ),
        *(
            pytest.param(SHAPES[name], id=name, marks=pytest.mark.exhaustive)
            for name in ("qwen3.5-4b", "qwen3-next-80b", "moonlight-16b", "gemma-3-4b")
        ),
    ],
)
@pytest.mark.parametrize("rank", [None, 256])
def test_a_forward_pass_stays_within_its_bound(binaries, monkeypatch, spec, rank):
    kernels = cuda_kernels(Interpreter(), EngineConfig(), torch.bfloat16, 4096)
    model = Decoder(spec, kernels, torch.bfloat16, True)
    cache, held = kernels.new_cache(spec.cache_shape, 256, spec.rotary_tables(16)), Counter()
    states = spec.recurrent_shape and kernels.new_states(spec.recurrent_shape, 1)
    lora = rank and kernels.new_lora_pool(sites := model.parameters.lora_sites, 4096)
    if lora:  # only the ranks count here
        factors = Factors(torch.empty(rank, 0), torch.empty(0, rank), 1)
        lora.capacities = lora.capacities_with({site.weights[0][0]: factors for site in sites})

    def empty(_, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        held["now"] += tensor.nbytes
        held["peak"] = max(held["peak"], held["now"])
        weakref.finalize(tensor.untyped_storage(), held.subtract, now=tensor.nbytes)
        return tensor

    monkeypatch.setattr(Interpreter, "empty", empty)
    for rows in (1, 128, 129, 4096):
        cache.plan(layout := sequence_layout(range(256), 0, rows))
        if states:
            states.plan(StateMetadata(layout.positions, 0 * layout.slots, np.array([[0, rows, 0]])))
        bound = step_bytes(spec, torch.bfloat16, 1, rows)
        if lora:
            lora.plan(np.zeros(rows, np.int32))
            bound += lora.scratch_bytes(lora.capacities, rows, spec.route_shape[1])
        held["peak"], tokens = 0, torch.zeros(rows, dtype=torch.int32)
        model.forward(tokens, cache, model.new_routes(rows), states=states, lora=lora)
        assert 0 < held["peak"] <= bound


def test_a_shape_that_the_kernels_lack_is_refused():
    with pytest.raises(CheckpointError, match="head_dim of 256"):
        interpreted(make_model(head_dim=258))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("cuda", "cuda:1")),
        ({"device": "cuda:0"}, ("cuda", "cuda:0")),
        ({"device": "cpu"}, ("cpu", "cpu")),
        ({"backend": "reference"}, ("reference", "cpu")),
        ({"device": "cuda:2"}, "the last GPU is cuda:1"),
        ({"device": "cuda", "backend": "cpu"}, "runs on the CPU"),
    ],
)
def test_the_choice_with_two_gpus(monkeypatch, options, expected):
    monkeypatch.setattr(backends, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    config = replace(backends.EngineConfig(), **options)
    if isinstance(expected, str):
        with pytest.raises(ArgumentError, match=expected):
            backends.choose_backend(config)
    else:
        assert backends.choose_backend(config) == expected


@pytest.mark.parametrize(
    ("prelude", "message"),
    [("", "TRITON_INTERPRET=1"), ("sys.modules['triton'] = None", "install rollout-engine[cuda]")],
)
def test_what_the_back_end_lacks_is_named(tiny_folder, prelude, message):
    code = f"import sys\n{prelude}\nfrom rollout_engine.cli.main import main\nsys.exit(main())"
    flags = ["generate", "--model", tiny_folder, "--prompt", "a", "--backend", "cuda"]
    variables = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(
        [sys.executable, "-c", code, *flags], env=variables, capture_output=True, text=True
    )
    assert run.returncode == 1 and message in run.stderr


@pytest.mark.parametrize("option", ["dtype", "kv_dtype"])
def test_a_gpu_without_fp8_is_refused_by_name(one_layer, monkeypatch, option):
    monkeypatch.setattr(Interpreter, "capability", (8, 0))
    with pytest.raises(ValueError, match=f"^{option} is 'fp8'.*8.9.*{option}='bfloat16'"):
        interpreted(one_layer, **{option: "fp8"})


def test_an_old_triton_is_named(one_layer, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.0.0")
    with pytest.raises(ArgumentError, match=r"Triton 3\.6 or later, not 3\.0\.0"):
        interpreted(one_layer)
