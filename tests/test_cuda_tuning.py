"""The first run's probes pass right kernels and name wrong ones. Its tuner changes no bit."""

import pickle
import weakref
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from test_cuda_flashinfer import wrappers_made  # noqa: F401
from tiny import make_model

from rollout_engine import EngineConfig, KernelError
from rollout_engine.cache.layout import StateMetadata
from rollout_engine.distributed.sharding import Shard
from rollout_engine.kernels.cuda import cache as cuda_cache
from rollout_engine.kernels.cuda import fp8 as cuda_fp8
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.lora import CudaLoraPool
from rollout_engine.kernels.cuda.states import CudaStates
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.cuda.training import CudaTrainingKernels
from rollout_engine.kernels.formats import Epilogue
from rollout_engine.kernels.fp8 import quantise
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.quantised import FP8, GROUPS, SIDE
from rollout_engine.kernels.sum_tree import PartialSums
from rollout_engine.layers.feed_forward import Experts
from rollout_engine.layers.rotary import Rope
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.registry import model_spec
from rollout_engine.models.spec import ModelSpec
from rollout_engine.selftest.attention_checks import ints, sequence_layout
from rollout_engine.worker.cuda_kernels import cuda_kernels
from rollout_engine.worker.tuning import suite, tuner
from rollout_engine.worker.tuning.probe import Probe, Sizes, batch_of
from rollout_engine.worker.tuning.probe_target import ProbeTarget
from rollout_engine.worker.tuning.product_probes import ProductProbe
from rollout_engine.worker.tuning.random_matrix import RandomMatrix
from rollout_engine.worker.tuning.suite import Suite
from rollout_engine.worker.tuning.tolerances import Expected

BF16 = torch.bfloat16
ROPE = Rope(1 / 1000 ** (torch.arange(8) / 8), 1.0, 0)
SIZES = (40, 32, 64, CacheShape(2, 4, 1, 16), (None, None), 64, ROPE, 1e-6)
DENSE = ModelSpec(*SIZES, head_norm=True, qkv_bias=True, output_bias=True, mlp_bias=False)
MIXED = replace(DENSE, model_type="qwen3_moe", experts=Experts((1,), 4, 2, 16, True))


@pytest.fixture(autouse=True)
def tiny_batches(monkeypatch):
    sizes = Sizes(distinct_rows=2, batches=(3,), context=19, sequences=2)
    monkeypatch.setattr(Sizes, "for_device", lambda device: sizes)


@pytest.fixture
def run_probes(monkeypatch):
    """Tunes with only the probes that have one of some words in their name."""

    def run(words, spec=MIXED, dtype=BF16, of=Suite.ENGINE, **options):
        def some(*arguments):
            probes = suite.probes_for(*arguments)
            return {name: make for name, make in probes.items() if any(w in name for w in words)}

        monkeypatch.setattr(tuner, "probes_for", some)
        return tuner.tune(Interpreter(), EngineConfig(**options), spec, dtype, of)

    return run


def test_every_kernel_passes_and_leaves_a_trainer_as_it_was(monkeypatch, capsys):
    buffers, empty = [], ProbeTarget.empty

    def watched(*arguments):
        buffer = empty(*arguments)
        buffers.append(weakref.ref(buffer))
        return buffer

    monkeypatch.setattr(ProbeTarget, "empty", watched)
    state, target = torch.get_rng_state(), Interpreter()
    torch.set_default_dtype(BF16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            tuning = tuner.tune(target, EngineConfig(), MIXED, torch.float16)
    finally:
        torch.set_default_dtype(torch.float32)

    assert {"attention", "the sampler", "the mixture of experts"} < set(tuning.errors)
    assert 0.1 < max(tuning.errors.values()) <= 0.5  # rounding to fp16 uses half of a tolerance
    assert tuning.cases and all(sum(t.kept for t in ts) == 1 for ts in tuning.cases.values())
    assert torch.get_rng_state().equal(state) and not target.choices
    assert buffers and not any(buffer() is not None for buffer in buffers)
    printed = capsys.readouterr()
    assert not printed.out and "Checking and tuning" in printed.err and "100%" in printed.err


def test_the_probes_of_fp8_pass(run_probes):
    words = ["quantis", "gate and up", "mixture", "attention"]
    errors = run_probes(words, dtype=FP8, kv_dtype="fp8").errors
    assert len(errors) >= 5 and max(errors.values()) <= 0.55


def test_the_probes_of_int8_pass(run_probes):
    spec = replace(MIXED, experts=Experts((1,), 4, 2, 32, True))
    errors = run_probes(["quantis", "product", "mixture"], spec, dtype=torch.int8).errors
    assert len(errors) >= 7 and max(errors.values()) <= 0.55


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "words"),
    [
        (BF16, None, [""]),
        (FP8, "fp8", ["mode's gate", "attention"]),
        (torch.float32, "float16", ["attention"]),
    ],
)
def test_the_probes_of_exact_mode_pass(run_probes, dtype, kv_dtype, words):
    spec = replace(MIXED, windows=(None, 5))
    errors = run_probes(words, spec, dtype, of=Suite.EXACT_MODE, kv_dtype=kv_dtype).errors
    assert "attention's gradient in a window" in errors and max(errors.values()) <= 0.55


MROPE = replace(DENSE, cache_shape=replace(DENSE.cache_shape, mrope_axes=(0, 1, 2, 0, 1, 2, 0, 0)))


def test_the_probe_of_mrope_passes_and_sees_a_kernel_that_ignores_the_axes(run_probes, monkeypatch):
    assert not run_probes(["M-RoPE"], DENSE).errors
    assert 0 < run_probes(["M-RoPE"], MROPE).errors["M-RoPE"] <= 0.55
    spoil(monkeypatch, cuda_cache, "store_keys_and_values", lambda f, *a: f(*a[:-1], None))
    with pytest.raises(KernelError, match=f"M-RoPE.*{WRONG}"):
        run_probes(["M-RoPE"], MROPE)


@pytest.mark.parametrize(
    ("dtype", "rank", "words", "options"),
    [
        (BF16, None, "gate and up", {}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in (
                *((t, None, "", {}) for t in (BF16, torch.float16, torch.float32, FP8, torch.int8)),
                (BF16, 1, "", {}),
                (BF16, None, "", {"batch_invariant": False}),
            )
        ),
    ],
)
def test_the_probes_of_lora_pass(run_probes, dtype, rank, words, options):
    spec = replace(MIXED, experts=Experts((1,), 4, 2, 32, True))
    if rank:
        spec = Shard(ModelConfig(spec, dtype, False), rank, 2).model_config.spec
    errors = run_probes([words], spec, dtype, Suite.LORA, **options).errors
    assert len(errors) == (1 if words else 6) and 0 < max(errors.values()) <= 0.55, errors


def test_the_probes_of_a_later_rank_pass(run_probes):
    spec = Shard(ModelConfig(MIXED, BF16, False), 1, 2).model_config.spec
    errors = run_probes(["output product", "head", "mixture"], spec).errors
    assert len(errors) == 3 and max(errors.values()) <= 0.5


@pytest.mark.parametrize("rank", [None, 1])
def test_the_probes_have_the_matrices_of_the_model(monkeypatch, rank):
    spec = (
        MIXED if rank is None else Shard(ModelConfig(MIXED, BF16, False), rank, 2).model_config.spec
    )
    made, new_matrix = set(), CudaKernels.new_matrix

    def recorded(*arguments, **keywords):
        matrix = new_matrix(*arguments, **keywords)
        made.add((matrix.weight.shape, matrix.weight.dtype, matrix.gated, matrix.tree))
        return matrix

    monkeypatch.setattr(CudaKernels, "new_matrix", recorded)
    Decoder(spec, cuda_kernels(Interpreter(), EngineConfig(), BF16, 1), BF16, tied=False)
    of_the_model = made.copy()
    made.clear()
    for make in suite.probes_for(Interpreter(), EngineConfig(), spec, BF16, Suite.ENGINE).values():
        make()
    assert made == of_the_model


FAMILIES = ("qwen3_5_text", "qwen3_next", "glm4_moe", "deepseek_v3", "gemma3_text")


def spec_of(kind, **overrides):
    return model_spec(make_model(kind, **overrides).config)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_probes_launch_every_kernel_of_a_family_at_its_sizes(monkeypatch, kind):
    def record(target, kernel, grid, *arguments, **meta):
        widths = [a.shape[-1] for a in arguments if isinstance(a, torch.Tensor) and a.ndim > 1]
        if kernel.__name__ not in ("_store", "_attend", "_attend_latents"):  # their pools differ
            launched.add((kernel.__name__, *widths, meta.get("GELU")))

    monkeypatch.setattr(Interpreter, "launch", record)
    spec, launched = spec_of(kind), set()
    kernels = cuda_kernels(Interpreter(), EngineConfig(), BF16, 3)
    model, layout = Decoder(spec, kernels, BF16, tied=False), sequence_layout([0], 0, 2)
    cache = kernels.new_cache(spec.cache_shape, 1, spec.rotary_tables(2))
    cache.plan(layout)
    if states := spec.recurrent_shape and kernels.new_states(spec.recurrent_shape, 1):
        states.plan(StateMetadata(layout.positions, ints([0, 0]), ints([0, 2, 0])[None]))
    model.logits(model.forward(torch.zeros(2).int(), cache, model.new_routes(2), states=states))
    of_the_model, launched = launched, set()
    for name, make in suite.probes_for(
        Interpreter(), EngineConfig(), spec, BF16, Suite.ENGINE
    ).items():
        for batch in make().batches() if name != "the sampler" else ():
            batch.run()
    assert len(of_the_model) > 8 and not of_the_model - launched


WHOLE_RUNS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 16,
    "linear_value_head_dim": 128,
    "linear_num_value_heads": 2,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        *((kind, BF16, {}) for kind in FAMILIES),
        *(
            (kind, BF16, {"of": Suite.EXACT_MODE})
            for kind in ("qwen3_next", "deepseek_v3", "gemma3_text")
        ),
        *((kind, BF16, {"batch_invariant": False}) for kind in ("qwen3_next", "gemma3_text")),
        *(("qwen3_5_text", dtype, {}) for dtype in (torch.float32, FP8, torch.int8)),
        ("deepseek_v3", FP8, {}),
    ],
)
def test_the_probes_of_a_family_pass(run_probes, kind, dtype, options):
    spec = spec_of(kind, **WHOLE_RUNS if kind == "qwen3_5_text" and dtype != BF16 else {})
    errors = run_probes([""], spec, dtype, **options).errors
    assert max(errors.values()) <= 0.55, errors


def spoil(monkeypatch, owner, name, change):
    """`change` gets the right function, then its arguments."""
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: change(partial(right, **k), *a))


def without_the_last_input(right, kernels, x, matrix):
    return right(kernels, x * (torch.arange(x.shape[1]) < x.shape[1] - 1), matrix)


def in_bf16(right, *arguments):
    sums = right(*arguments)
    return replace(sums, nodes=sums.nodes.bfloat16().float())


def one_bit_off_in_three_rows(right, kernels, x, matrix):
    sums = right(kernels, x, matrix)
    return replace(sums, nodes=sums.nodes * (1 + 2.0**-22 * (len(x) == 3)))


def from_right_to_left(right, kernels, x, *rest):
    flat = isinstance(x, PartialSums) and len(x.nodes) > 2
    return right(kernels, sum(x.nodes.flip(0)) if flat else x, *rest)


def off_without_a_change(right, kernels, x, residual, weight, eps):
    return right(kernels, x, residual, weight, eps) * (1 + 2.0**-7 * (x is None))


def in_a_window(right, cache, layer, qkv, window, norm):
    return right(cache, layer, qkv, 18, norm)


def storing_only_a_prefill(right, target, shape, qkv, rows, rotary, pages, *rest):
    count = len(qkv.nodes[0] if isinstance(qkv, PartialSums) else qkv)
    return right(target, shape, qkv, rows, rotary, pages if count == 19 else pages.clone(), *rest)


def with_other_noise(right, kernels, logits, draws, *rest):
    rows = draws.rows.copy()
    rows["key"] += 1
    return right(kernels, logits, replace(draws, rows=rows), *rest)


def swapping_shares(right, kernels, x, chosen, weights, *rest):
    return right(kernels, x, chosen, weights.flip(1), *rest)


def failing_to_compile(right, *arguments):
    raise triton.OutOfResources(2, 1, "shared memory")


WRONG, VARYING = "differs from the reference", "not batch-invariant"
FAULTS = [
    ("the QKV product", CudaKernels, "linear_parts", without_the_last_input, WRONG),
    ("the down product", CudaKernels, "linear_parts", in_bf16, WRONG),
    ("the head's product", CudaKernels, "linear_parts", one_bit_off_in_three_rows, VARYING),
    ("the gate and up product", CudaKernels, "linear_operand", failing_to_compile, "OutOfRes"),
    ("the embedding", CudaKernels, "embed", lambda f, k, i, *a: f(k, i // 2, *a), WRONG),
    ("the first norm", CudaKernels, "norm_operand", lambda f, *a: f(*a[:-1], 0.0), WRONG),
    ("the norm of the output sums", CudaKernels, "add_rms_norm", from_right_to_left, VARYING),
    ("the norm of the output sums", CudaKernels, "add_rms_norm", off_without_a_change, "torch"),
    ("the router", CudaKernels, "route", lambda f, k, s, _, *a: f(k, s, False, *a), WRONG),
    ("the mixture of experts", CudaKernels, "mix", swapping_shares, WRONG),
    ("attention", cuda_cache.CudaCache, "attention", in_a_window, WRONG),
    ("attention", cuda_cache, "store_keys_and_values", storing_only_a_prefill, VARYING),
    ("attention", cuda_cache.CudaCache, "copy_pages", lambda *_: None, VARYING),
    ("attention", cuda_cache.CudaCache, "move_keys", lambda *_: None, f"{WRONG}.* moved keys"),
    ("the sampler", CudaKernels, "sample", with_other_noise, WRONG),
    ("the quantiser", cuda_fp8, "quantise", lambda f, t, x: f(t, x, tiling=GROUPS), WRONG),
]


@pytest.mark.parametrize(("probe", "owner", "name", "change", "fault"), FAULTS)
def test_a_planted_fault_is_named(monkeypatch, run_probes, probe, owner, name, change, fault):
    spoil(monkeypatch, owner, name, change)
    with pytest.raises(KernelError, match=fault) as caught:
        run_probes([probe], dtype=FP8 if "quantiser" in probe else BF16)
    assert caught.value.probe == probe


def without_the_bias(right, kernels, scores, normalise, chosen, sigmoid):
    return right(kernels, scores, normalise, chosen, sigmoid._replace(bias=0 * sigmoid.bias))


def forgetting_faster(right, states, layer, qkvz, ba, weights):
    return right(states, layer, qkvz, ba, weights._replace(a_log=weights.a_log + 0.5))


def with_silu(right, kernels, spec):
    return right(kernels, replace(spec, epilogue=Epilogue.SWIGLU))


NEXT, DEEPSEEK, GEMMA = "qwen3_next", "deepseek_v3", "gemma3_text"
FAMILY_FAULTS = [
    (NEXT, "the gated delta rule", CudaStates, "gated_delta_rule", forgetting_faster),
    (NEXT, "the gated delta rule", CudaStates, "copy_states", lambda *_: None),
    (NEXT, "the gate of", CudaKernels, "gate_operand", lambda f, k, x, gate: f(k, x, -gate)),
    (NEXT, "of the shared expert", CudaKernels, "add_shared_expert", lambda f, *a: f(*a[:3], None)),
    (DEEPSEEK, "the gathering", CudaKernels, "gather_columns", lambda f, k, x, c: f(k, x, c // 2)),
    (
        DEEPSEEK,
        "each head's",
        CudaKernels,
        "linear_per_head",
        lambda f, k, x, m: f(k, x.flip(1), m),
    ),
    (DEEPSEEK, "the router", CudaKernels, "route", without_the_bias),
    (GEMMA, "the fp32 norm", CudaKernels, "rms_norm", lambda f, *a: f(*a[:3], 1e-3)),
    (GEMMA, "the embedding", CudaKernels, "embed", lambda f, *a: f(*a[:3])),
    (GEMMA, "the gate and up", CudaKernels, "new_matrix", with_silu),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "words", "owner", "name", "change"), FAMILY_FAULTS)
def test_a_planted_fault_in_a_familys_own_kernel_is_named(
    monkeypatch, run_probes, kind, words, owner, name, change
):
    spec = spec_of(kind, **{"linear_num_value_heads": 2} if kind == NEXT else {})
    spoil(monkeypatch, owner, name, change)
    with pytest.raises(KernelError, match=f"{WRONG}|{VARYING}") as caught:
        run_probes([words], spec)
    assert words in caught.value.probe


def gating_rounded_sums(right, kernels, halves, epilogue):
    return right(kernels, halves.bfloat16().float(), epilogue)


def in_one_tree(right, kernels, shape, rotary, mask):
    ends = mask.subtree_ends * 0 + len(mask.subtree_ends)
    return right(kernels, shape, rotary, mask._replace(subtree_ends=ends))


EXACT_FAULTS = [
    ("exact mode's QKV product", "linear", lambda f, *a: f(*a) * (1 + 2.0**-22), "in exact mode"),
    ("exact mode's gate and up product", "swiglu", gating_rounded_sums, "in exact mode"),
    ("the gate and up gradient", "swiglu_backward", lambda f, *a: f(*a) * 1.001, WRONG),
    ("the norm's gradient", "rms_norm_backward", lambda f, *a: f(*a[:3], 0.01, a[4]), WRONG),
    ("attention's gradient", "plan_attention_backward", in_one_tree, WRONG),
]


@pytest.mark.parametrize(("probe", "name", "change", "fault"), EXACT_FAULTS)
def test_a_planted_fault_in_exact_mode_is_named(
    monkeypatch, run_probes, probe, name, change, fault
):
    spoil(monkeypatch, CudaTrainingKernels, name, change)
    with pytest.raises(KernelError, match=fault) as caught:
        run_probes([probe], of=Suite.EXACT_MODE)
    assert caught.value.probe == probe


def without_the_last_rank(right, pool, factors):
    return right(pool, {n: f._replace(a=f.a[:-1], b=f.b[:, :-1]) for n, f in factors.items()})


def one_bit_off(right, *arguments):
    return right(*arguments) * (1 + 2.0**-22)


LORA_FAULTS = [
    ("LoRA on the QKV product", "copy_to_device", without_the_last_rank, WRONG),
    ("LoRA on the QKV product", "expand", one_bit_off, "a step without adapters"),
    *(
        pytest.param("LoRA on experts", *case, marks=pytest.mark.exhaustive)
        for case in (
            ("copy_to_device", without_the_last_rank, WRONG),
            ("plan", lambda f, pool, slots: f(pool, slots[::-1]), WRONG),
        )
    ),
]


@pytest.mark.parametrize(("probe", "name", "change", "fault"), LORA_FAULTS)
def test_a_planted_fault_in_lora_is_named(monkeypatch, run_probes, probe, name, change, fault):
    spoil(monkeypatch, CudaLoraPool, name, change)
    with pytest.raises(KernelError, match=fault) as caught:
        run_probes([probe], of=Suite.LORA)
    assert caught.value.probe == probe


def test_the_error_says_what_to_do_and_crosses_processes(monkeypatch, run_probes):
    spoil(monkeypatch, CudaKernels, "linear_parts", without_the_last_input)
    with pytest.raises(KernelError) as caught:
        run_probes(["QKV product"])
    text = str(pickle.loads(pickle.dumps(caught.value)))
    assert text.startswith("the QKV product (kernels: _linear) failed its check on cpu: it differs")
    for advice in ("selftest --out report.json", "rollout-engine info", "device='cpu'"):
        assert advice in text


def test_without_the_one_rule_only_the_reference_counts(monkeypatch, run_probes):
    def off_in_three_rows(factor, right, kernels, x, matrix):
        return right(kernels, x, matrix) * (factor if len(x) == 3 else 1)

    probe = partial(run_probes, ["QKV product"], dtype=torch.float32, batch_invariant=False)
    spoil(monkeypatch, CudaKernels, "linear_parts", partial(off_in_three_rows, 1 + 2.0**-20))
    assert probe().errors
    spoil(monkeypatch, CudaKernels, "linear_parts", partial(off_in_three_rows, 1.1))
    with pytest.raises(KernelError, match=f"{WRONG}.* a batch of 3"):
        probe()


def test_flashinfer_is_probed_where_it_would_serve(run_probes, wrappers_made):  # noqa: F811
    rope = replace(ROPE, frequencies=ROPE.frequencies.repeat(4))
    spec = replace(DENSE, cache_shape=CacheShape(2, 2, 1, 64), rope=rope)
    assert not run_probes(["FlashInfer"], spec).errors
    assert run_probes(["FlashInfer"], spec, batch_invariant=False).errors
    assert set(wrappers_made) == {"paged", "cascade"}


def test_running_out_of_memory_is_no_fault_of_a_kernel(monkeypatch, run_probes):
    def full(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(ProductProbe, "batches", full)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        run_probes(["QKV product"])


def on_tensor_cores(x, weight, step, bits):
    """Each instruction aligns its terms and the sum with the largest, and keeps `bits` of them."""
    total = x.new_zeros(len(x), len(weight), 1)
    for left, right in zip(x.split(step, 1), weight.split(step, 1), strict=True):
        terms = torch.cat([total, left[:, None] * right], dim=2)
        unit = 2 ** (terms.abs().amax(2, keepdim=True).log2().floor() - bits)
        total = ((terms / unit).floor() * unit).sum(2, keepdim=True)
        unit = 2 ** (total.abs().clamp(min=1e-30).log2().floor() - bits)
        total = (total / unit).floor() * unit
    return total[..., 0]


@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP8])
def test_a_model_of_truncating_tensor_cores_is_within_the_tolerance(dtype):
    """It is harsh: it has no guard bit, and every loss has one sign."""
    x = torch.randn(16, 4096, generator=torch.Generator().manual_seed(0)).to(BF16)
    matrix = RandomMatrix([64], 4096, dtype, x.device)
    [(_, _, weight)] = matrix._runs()
    if dtype == FP8:
        codes = quantise(x, GROUPS)
        blocks = (q.codes.double().split(SIDE, 1) for q in (codes, weight))
        sums = [on_tensor_cores(*pair, 32, 13) for pair in zip(*blocks, strict=True)]
        got = (torch.stack(sums, 2) * codes.scales[:, None] * weight.scales).sum(2)
    else:
        got = on_tensor_cores(x.double(), weight.double(), 16, 23)
    assert 0.02 < matrix.product(x).share_of_tolerance(got.float()) < 0.5


@triton.jit
def _scale(x, y, FACTOR: tl.constexpr):
    tl.store(y + tl.program_id(0), tl.load(x + tl.program_id(0)) * FACTOR)


@dataclass(frozen=True)
class Config:
    seconds: float
    fault: str = ""


class FakeTimer:
    """A launch takes as long as its configuration says."""

    repeats = 2

    def __init__(self):
        self.next = self.total = 0.0

    def run(self, work):
        work()
        self.total += self.next

    def take_seconds(self):
        total, self.total = self.total, 0.0
        return total


class Tripling(Probe):
    def __init__(self, target, timer, configs):
        super().__init__(target, Sizes(2, (1, 3, 4), 0, 0))
        self.target, self.timer, self.configs, self.x = target, timer, configs, self.randn(2, 1)

    def batches(self):
        for rows in self.selections():
            yield batch_of(rows, partial(self.run, self.x[rows]))

    def run(self, x):
        size = "small" if len(x) <= 2 else "large"
        config = self.target.choose(f"scale {size}", self.configs[size])
        self.timer.next, y = config.seconds, self.target.empty(x.shape, x.dtype)
        if config.fault == "does not fit":
            raise triton.OutOfResources(2, 1, "shared memory")
        if config.fault == "breaks the GPU" and not self.target.only_compiles:
            self.target.wait = lambda: 1 / 0
        factor = 3.000001 if config.fault == f"other bits in {len(x)}" else 3.0
        self.target.launch(_scale, (len(x) - (config.fault == "skips a row"),), x, y, factor)
        return y

    def expected(self, rows):
        return [Expected((self.x[rows] * 3).double())]


def tune_tripling(monkeypatch, small, large):
    timer, configs = FakeTimer(), {"small": small, "large": large}
    monkeypatch.setattr(tuner, "timer_for", lambda device: timer)
    return tuner.Tuner(Interpreter(), batch_invariant=True).run(
        lambda target: {"tripling": partial(Tripling, target, timer, configs)}
    )


def test_each_case_keeps_its_fastest_candidate_with_the_canonical_bits(monkeypatch):
    faults = [Config(1, fault) for fault in ("other bits in 4", "skips a row", "does not fit")]
    small, large = [Config(5), Config(4.99), Config(9)], [Config(5), *faults, Config(4), Config(3)]
    tuning = tune_tripling(monkeypatch, small, large)
    assert tuning.choices == {"scale large": repr(Config(3))}
    assert [trial.kept for trial in tuning.cases["scale small"]] == [True, False, False]

    canonical, other_bits, skipping, unfit, _, best = tuning.cases["scale large"]
    assert (canonical.seconds, best.seconds) == pytest.approx((5, 3))
    assert best.bits == canonical.bits != other_bits.bits
    assert other_bits.dropped == "its bits differ in a batch of 4" and other_bits.seconds is None
    assert "differ" in skipping.dropped and "OutOfResources" in unfit.dropped

    target = Interpreter()
    target.choices = tuning.choices
    assert target.choose("scale large", large) == Config(3)
    assert target.choose("scale small", small) == target.choose("scale large", small) == Config(5)


def test_a_wrong_canonical_candidate_is_not_replaced(monkeypatch):
    with pytest.raises(KernelError, match=f"kernels: _scale.*{VARYING}"):
        tune_tripling(monkeypatch, [Config(1)], [Config(5, "other bits in 3"), Config(1)])


def test_a_candidate_that_breaks_the_gpu_is_named(monkeypatch):
    with pytest.raises(KernelError, match=r"breaks the GPU.* for scale large left the GPU unusa"):
        tune_tripling(monkeypatch, [Config(1)], [Config(5), Config(1, "breaks the GPU")])
