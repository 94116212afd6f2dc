"""The native LoRA pool: against the reference, and against itself in other batches and slots."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_sum_trees import RANKS, added_up

from rollout_engine.adapter_slots import NO_ADAPTER
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.cpu.training import CpuTrainingKernels
from rollout_engine.kernels.formats import Epilogue, MatrixSpec, named_dtype
from rollout_engine.kernels.lora import MAX_RANK, Factors, LoraSite
from rollout_engine.kernels.reference import ReferenceKernels
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.layers.context import ForwardContext
from rollout_engine.selftest.subject import randn

FORMATS = ["float32", "bfloat16", "rounded", "float16", "fp8", "int8"]
ROWS, INPUTS, EMPTY_SLOT = 70, 160, 4
# For each slot, the ranks that the parts take in turn. A part with 0 has no factors.
SLOT_RANKS = {0: (16, 16, 16), 1: (3, 0, 41), 7: (0, 1, 8)}
SLOTS = np.random.default_rng(0).choice([NO_ADAPTER, EMPTY_SLOT, 0, 0, 0, 1, 7], ROWS)
SLOTS = SLOTS.astype(np.int32)
BASE_ROWS = np.isin(SLOTS, [NO_ADAPTER, EMPTY_SLOT])


def cpu_for(weights, threads=2):
    return CpuKernels(threads, rounds_inputs=weights == "rounded")


def spec_of(parts, inputs, weights="float32", epilogue=Epilogue.NONE, tree=None):
    dtype = named_dtype(weights.replace("rounded", "bfloat16"))
    return replace(MatrixSpec.of(parts, inputs, dtype, tree=tree), epilogue=epilogue)


def new_site(kernels, spec, name="m", matrices=(0,)):
    made = [kernels.new_matrix(spec) for _ in matrices]
    for index, matrix in zip(matrices, made, strict=True):
        for part, rows in enumerate(spec.parts):
            weight = randn(rows, spec.inputs, seed=3 * index + part) / spec.inputs**0.5
            matrix.write_rows(sum(spec.parts[:part]), weight)
        matrix.write_bias(0, randn(sum(spec.parts)))
    names = [[f"{name}.{index}.{part}" for part in range(len(spec.parts))] for index in matrices]
    return LoraSite(spec, made, names)


def adapter(sites, ranks, seed=0):
    factors = {}
    for spec, _, weights, _ in sites:
        for names in weights:
            for name, outputs in zip(names, spec.parts, strict=True):
                index, part = map(int, name.split(".")[1:])
                if rank := ranks[(index + part) % len(ranks)]:
                    own = 100 * seed + 3 * index + part
                    a = randn(rank, spec.inputs, seed=own) / spec.inputs**0.5
                    factors[name] = Factors(a, randn(outputs, rank, seed=own + 50), 0.7 / rank**0.5)
    return factors


def new_pool(kernels, sites, slots=SLOTS, written=None):
    pool = kernels.new_lora_pool(sites, ROWS)
    for slot, ranks in SLOT_RANKS.items():
        pool.write(slot, adapter(written or sites, ranks, slot))
    pool.plan(slots)
    return pool


def multiply(kernels, pool, site, x):
    step, [matrix] = ForwardContext(kernels, None, iter(()), None, lora=pool), site.matrices
    return step.gated_linear(x, matrix) if site.spec.gated else step.linear(x, matrix)


def expert_sites(kernels, weights="float32", held=range(5)):
    gate_up = new_site(kernels, spec_of([64, 64], INPUTS, weights, Epilogue.SWIGLU), "in", held)
    return [gate_up, new_site(kernels, spec_of([INPUTS], 64, weights), "out", held)]


def routed(experts=5):
    chosen = torch.zeros(ROWS, 3, dtype=torch.int32)
    return randn(ROWS, INPUTS), chosen, CpuKernels(1).route(randn(ROWS, experts), True, chosen)


def mix(pool, sites, routing, tree):
    return pool.mix(*routing, sites[0].matrices, sites[1].matrices, tree)


@pytest.mark.parametrize(
    ("parts", "epilogue"),
    [
        ((1,), Epilogue.NONE),
        ((401, 7, 64), Epilogue.NONE),
        ((45, 45), Epilogue.SWIGLU),
        ((90,), Epilogue.GEGLU),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch_slot_and_pool(instruction_set, parts, epilogue):
    spec = spec_of(parts, 61, epilogue=epilogue, tree=SumTree.with_leaves(6, 61, 1))
    cpu, reference, x = CpuKernels(3), ReferenceKernels(), randn(ROWS, 61, seed=9)
    site, defined = new_site(cpu, spec), new_site(reference, spec)
    y = multiply(cpu, new_pool(cpu, [site]), site, x)
    expected = multiply(reference, new_pool(reference, [defined]), defined, x)
    torch.testing.assert_close(y, expected, atol=2e-5, rtol=1e-5)

    cpu = CpuKernels(1)
    site = new_site(cpu, spec)
    for slot, ranks in SLOT_RANKS.items():
        alone, rows = cpu.new_lora_pool([site], ROWS), np.flatnonzero(slot == SLOTS)
        alone.write(2, adapter([site], ranks, slot))
        for count in range(1, min(len(rows), 18)):
            alone.plan(np.full(count, 2, np.int32))
            assert multiply(cpu, alone, site, x[rows[:count]]).equal(y[rows[:count]])


@pytest.mark.parametrize("epilogue", list(Epilogue))
@pytest.mark.parametrize("weights", FORMATS)
def test_every_format_takes_unrounded_terms_with_exact_mode_s_bits(isa, weights, epilogue):
    cpu, x = cpu_for(weights), randn(ROWS, INPUTS, seed=9)
    site = new_site(cpu, spec_of([45, 45], INPUTS, weights, epilogue))
    y = multiply(cpu, new_pool(cpu, [site]), site, x)
    assert y[BASE_ROWS].equal(cpu.linear(x, site.matrices[0])[BASE_ROWS])

    training = CpuTrainingKernels(cpu)
    borrowed = new_site(training, spec_of([45, 45], INPUTS, weights))
    pool, [matrix] = new_pool(cpu, [borrowed]), borrowed.matrices
    sums = pool.expand(training.linear(x, matrix), pool.shrink(x, matrix), matrix)
    assert y.equal(training.swiglu(sums, epilogue) if site.spec.gated else sums)

    defined = new_pool(ReferenceKernels(), [borrowed])
    expected = defined.expand(training.linear(x, matrix), defined.shrink(x, matrix), matrix)
    torch.testing.assert_close(sums, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("halves", [slice(2), slice(1), slice(1, 2)])
def test_experts(instruction_set, halves):
    routing, tree, results = routed(), SumTree(5), []
    for kernels in (ReferenceKernels(), CpuKernels(3)):
        sites = expert_sites(kernels)
        pool = new_pool(kernels, sites, written=sites[halves])
        results.append(mix(pool, sites, routing, tree))
    torch.testing.assert_close(results[1], results[0], atol=2e-5, rtol=1e-5)
    for rows in (slice(0, 1), slice(3, 6), slice(10, 40)):
        pool.plan(SLOTS[rows])
        assert mix(pool, sites, [each[rows] for each in routing], tree).equal(results[1][rows])


@pytest.mark.parametrize("weights", FORMATS)
def test_experts_one_after_another_have_the_mixture_s_bits(instruction_set, weights):
    cpu, tree, routing = cpu_for(weights), SumTree.with_leaves(2, 5, 1), routed()
    sites, training, (x, chosen, shares) = (
        expert_sites(cpu, weights),
        CpuTrainingKernels(cpu),
        routing,
    )
    y = mix(new_pool(cpu, sites), sites, routing, tree)
    assert y[BASE_ROWS].equal(mix(cpu, sites, routing, tree)[BASE_ROWS])

    def linear(x, rows, spec, name, expert):
        site = new_site(training, replace(spec, epilogue=Epilogue.NONE), name, [expert])
        pool, [matrix] = new_pool(cpu, [site], SLOTS[rows.numpy()]), site.matrices
        return pool.expand(training.linear(x, matrix), pool.shrink(x, matrix), matrix)

    results = torch.zeros(*chosen.shape, INPUTS)
    for expert in range(5):
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        inner = training.swiglu(linear(x[rows], rows, sites[0].spec, "in", expert))
        results[rows, places] = linear(inner, rows, sites[1].spec, "out", expert)
    assert cpu.add_expert_results(results, shares, chosen, tree).equal(y)


def test_ranks_shrink_to_the_bits_of_one(instruction_set):
    cpu, whole, x = CpuKernels(2), SumTree.with_leaves(12, 301, 5), randn(ROWS, 301)
    unsplit = new_site(cpu, spec_of([20, 9], 301))

    def shrink(tree):
        own = slice(tree.terms.start, tree.terms.stop)
        site = new_site(cpu, spec_of([20, 9], len(tree.terms), tree=tree))
        pool = cpu.new_lora_pool([site], ROWS)
        for slot, ranks in SLOT_RANKS.items():
            factors = adapter([unsplit], ranks, slot).items()
            pool.write(slot, {name: f._replace(a=f.a[:, own]) for name, f in factors})
        pool.plan(SLOTS)
        return pool.shrink(x[:, own], site.matrices[0])

    expected = shrink(whole)
    assert not expected.equal(shrink(SumTree(301)))  # so the order shows
    assert not expected[BASE_ROWS].any()
    for ranks in RANKS:
        assert added_up([shrink(whole.shard(r, ranks)) for r in range(ranks)]).equal(expected)


def test_ranks_mix_to_the_bits_of_one():
    cpu, whole, routing = CpuKernels(2), SumTree.with_leaves(6, 13, 1), routed(13)
    everyone = expert_sites(cpu, held=range(13))

    def share(tree):
        sites = expert_sites(cpu, held=tree.terms)
        return mix(new_pool(cpu, sites, written=everyone), sites, routing, tree)

    for ranks in (2, 3):
        assert added_up([share(whole.shard(r, ranks)) for r in range(ranks)]).equal(share(whole))


def test_a_program_outlives_adapters_until_a_rank_grows():
    cpu, (x, chosen, shares) = CpuKernels(2), routed()
    gated, down = expert_sites(cpu, held=[9])
    experts = expert_sites(cpu)
    sites = [gated, down, *experts]
    pool = new_pool(cpu, sites)

    def function(x):
        x = multiply(cpu, pool, down, multiply(cpu, pool, gated, x))
        return mix(pool, experts, (x, chosen[: len(x)], shares[: len(x)]), SumTree(5))

    program, seen = cpu.capture(function, x), []
    for slot, ranks in [(0, SLOT_RANKS[0]), (0, (2, 5)), (EMPTY_SLOT, (3,)), (1, (0,))]:
        assert not pool.write(slot, adapter(sites, ranks, seed=5))
        for rows in (ROWS, 11):
            pool.plan(SLOTS[:rows])
            assert np.array_equal(program(x[:rows].numpy()), function(x[:rows]))
        pool.plan(SLOTS)
        seen.append(function(x).numpy().tobytes())
    assert len(set(seen)) == len(seen)
    with pytest.raises(ValueError, match="another number of rows"):
        program(x[:3].numpy())
    assert pool.write(0, adapter(sites, (42,)))
    with pytest.raises(ValueError, match="ranks have grown"):
        program(x.numpy())


def test_a_write_copies_and_is_whole_or_nothing():
    cpu, x = CpuKernels(2), randn(ROWS, INPUTS)
    site, other = (new_site(cpu, spec_of([20, 9], INPUTS), name) for name in "mn")
    pool = new_pool(cpu, [site, other], written=[site])
    assert pool.adapts(site.matrices[0]) and not pool.adapts(other.matrices[0])
    factors = adapter([site], SLOT_RANKS[0], seed=3)
    pool.write(0, factors)
    before = multiply(cpu, pool, site, x)
    for a, b, _ in factors.values():
        a.add_(1), b.add_(1)
    for a, b, message in [
        (randn(16, INPUTS + 1), randn(9, 16), "do not fit"),
        (randn(16, INPUTS), randn(20, 16), "do not fit"),
        (randn(16, INPUTS), randn(9, 15), "do not fit"),
        (randn(0, INPUTS), randn(9, 0), "rank must be"),
        (randn(MAX_RANK + 1, INPUTS), randn(9, MAX_RANK + 1), f"from 1 to {MAX_RANK}"),
    ]:
        with pytest.raises(ValueError, match=message):
            pool.write(0, adapter([other], (2,)) | factors | {"m.0.1": Factors(a, b, 1.0)})
    assert multiply(cpu, pool, site, x).equal(before) and not pool.adapts(other.matrices[0])
    pool.write(0, {})
    assert multiply(cpu, pool, site, x)[SLOTS == 0].equal(cpu.linear(x, *site.matrices)[SLOTS == 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_factors_come_in_any_type_and_layout_up_to_the_largest_rank(dtype):
    cpu, x = CpuKernels(2), randn(9, 40)
    site = new_site(cpu, spec_of([33], 40))
    a, b = (
        randn(*shape).to(dtype).requires_grad_().T for shape in [(40, MAX_RANK), (MAX_RANK, 33)]
    )
    pool = cpu.new_lora_pool([site], len(x))
    pool.write(0, {"m.0.0": Factors(a, b, 0.01)})
    pool.plan(np.zeros(len(x), np.int32))
    expected = cpu.linear(x, *site.matrices) + 0.01 * x.double() @ a.double().T @ b.double().T
    torch.testing.assert_close(multiply(cpu, pool, site, x), expected.float(), atol=2e-5, rtol=1e-5)


def test_an_adapter_s_nan_stays_in_its_own_rows():
    cpu, x = CpuKernels(2), randn(ROWS, INPUTS)
    site = new_site(cpu, spec_of([20, 9, 5], INPUTS))
    pool = new_pool(cpu, [site])
    before, factors = multiply(cpu, pool, site, x), adapter([site], (4,))
    pool.write(1, {name: f._replace(a=f.a * torch.nan) for name, f in factors.items()})
    y = multiply(cpu, pool, site, x)
    assert y[SLOTS == 1].isnan().all() and y[SLOTS != 1].equal(before[SLOTS != 1])
