"""Every kernel compiles for real GPUs, and its machine code has the form that speed and the one
rule need. These are static figures: they catch a kernel that got worse, and measure no speed."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
import triton
from compile_kernels import EXAMINED, SOME_CLASSES
from packaging.version import Version

import rollout_engine
from bench.machine_code import MULTIPROCESSORS, SHARED_BYTES, Loop, inner_loop, sum_layouts
from bench.shapes import SHAPES

PACKAGE, TESTS = Path(rollout_engine.__file__).parent, Path(__file__).parent
TARGETS = ("qwen3-8b", "qwen2.5-1.5b")
EXPERTS = "qwen3-30b-a3b"
RANKS = ["qwen3-8b:bfloat16:8", "qwen2.5-1.5b:bfloat16:6", f"{EXPERTS}:bfloat16:8"]
FP8 = ["qwen3-8b:fp8", f"{EXPERTS}:fp8"]
INT8 = ["qwen3-8b:int8", f"{EXPERTS}:int8"]
UNUSUAL = ["odd:bfloat16", "widest:float32", "widest:bfloat16"]
EXACT = ["qwen3-8b:bfloat16:exact", "qwen2.5-0.5b:float16:exact"]
# Beside Llama's layer, these have a recurrence, latent attention, a shared expert or GELU.
OTHER_LAYERS = (
    *("qwen3.5-4b", "qwen3-next-80b", "glm-4.5-air"),
    *("moonlight-16b", "deepseek-v3", "gemma-3-4b"),
)
CASES = {
    90: [
        *(
            f"{model}:bfloat16{':tuned' * (model in TARGETS)}"
            for model in SHAPES
            if model not in OTHER_LAYERS
        ),
        *("qwen2.5-0.5b:float16", "smollm2-135m:fp8", *FP8, *INT8, *RANKS),
        *(*EXACT, "qwen3-8b:fp8:exact"),
        *("qwen3-next-80b:bfloat16:new", "moonlight-16b:bfloat16:new"),
    ],
    80: [
        "qwen3-8b:bfloat16",
        "qwen2.5-0.5b:float16",
        f"{EXPERTS}:bfloat16",
        RANKS[0],
        INT8[0],
        *EXACT,
    ],
    89: ["qwen3-8b:bfloat16", *FP8, *UNUSUAL, *(f"{case}:exact" for case in UNUSUAL)],
    100: ["qwen3-8b:bfloat16", f"{EXPERTS}:bfloat16", FP8[0], EXACT[0]],
    120: ["qwen3-8b:bfloat16", EXACT[0]],
}
PRODUCTS = ("_linear", "_grouped_linear")


def on(arch, *values):
    """Compiling takes minutes, so every change is compiled only for Hopper."""
    return pytest.param(arch, *values, marks=[] if arch == 90 else [pytest.mark.exhaustive])


@cache
def built(arch, *cases):
    variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    variables["PYTHONPATH"] = os.pathsep.join([str(TESTS.parent), variables.get("PYTHONPATH", "")])
    command = [sys.executable, TESTS / "compile_kernels.py", str(arch), *(cases or CASES[arch])]
    return list(map(json.loads, subprocess.check_output(command, env=variables).splitlines()))


def launches(arch, *kernels, **wanted):
    """Those of real models' steps. A value in `wanted` may be a tuple of values."""
    found = [
        launch
        for launch in built(arch)
        if launch["kernel"] in kernels and launch["model"] in SHAPES and launch["rows"]
        if all(launch[k] in (v if isinstance(v, tuple) else (v,)) for k, v in wanted.items())
    ]
    assert found
    return found


@pytest.mark.parametrize("arch", [*map(on, CASES)])
def test_every_kernel_compiles_within_shared_memory(arch):
    assert not [launch for launch in built(arch) if launch["shared"] > SHARED_BYTES[arch]]
    assert all(launch["resident"] for launch in built(arch))


def test_no_kernel_is_left_out():
    sources = "".join(path.read_text() for path in (PACKAGE / "kernels/cuda").glob("*.py"))
    expected = set(re.findall(r"launch\(\s*(_\w+)", sources))
    assert {launch["kernel"] for launch in built(90)} == expected


@pytest.mark.parametrize("arch", [on(80), on(90)])
def test_spills_stay_out_of_the_inner_loops(arch):
    check_spills(built(arch))


def check_spills(launches):
    """Attention fills all 255 registers, and may move a few: under 1% of its instructions."""
    for launch in launches:
        if launch["model"] in SHAPES and launch["spilled"]:
            assert launch["loop"], launch
            allowed = launch["loop"]["instructions"] // 100 if launch["kernel"] == "_attend" else 0
            assert launch["loop"]["spills"] <= allowed, launch


@pytest.mark.parametrize(("arch", "family"), [on(80, "mma"), on(89, "mma"), on(90, "wgmma")])
def test_every_batch_takes_the_same_tensor_core_instruction(arch, family):
    """Experts take the plain products' instruction too, which exact mode relies on."""
    instructions = defaultdict(set)
    for launch in launches(arch, *PRODUCTS, "_attend"):
        assert launch["pipelined"], launch
        if launch["kernel"] in PRODUCTS:  # its tiles, and not only its scales, load ahead
            assert launch["shared"] >= (launch["ROWS"] + launch["WIDTH"]) * 128 * 2, launch
        [instruction] = launch["multiplies"]
        assert instruction.startswith(f"{family}."), launch
        instructions[re.search(r"e4m3|s8|bf16|\.f16", instruction)[0]].add(instruction)
    assert all(len(kinds) == 1 for kinds in instructions.values())
    assert ("e4m3" in instructions) == (arch > 80)


@pytest.mark.parametrize(("arch", "family"), [on(80, "mma"), on(90, "wgmma")])
def test_attentions_backward_pass_runs_on_the_tensor_cores_in_bfloat16(arch, family):
    backward = [launch for launch in built(arch) if launch["kernel"].endswith("_gradients")]
    assert {launch["kernel"] for launch in backward} == {"_query_gradients", "_key_gradients"}
    for launch in backward:
        [instruction] = launch["multiplies"]
        assert instruction.startswith(f"{family}.") and "bf16" in instruction, launch
        assert launch["pipelined"] and launch["resident"] >= 2, launch
        assert all(layout.endswith("warpsPerCTA=1") for layout in launch["sums"]), launch
        if launch["loop"]:
            assert launch["loop"]["instructions"] <= 680 and launch["loop"]["barriers"] <= 2, launch


@pytest.mark.exhaustive
def test_attentions_backward_pass_in_float32_stays_off_the_tensor_cores():
    exact = [x for x in built(89) if (x["way"], x["dtype"]) == ("exact", "float32")]
    assert exact and not any(launch["multiplies"] for launch in exact)


@pytest.mark.parametrize("arch", [*map(on, CASES)])
def test_variants_that_must_agree_lay_their_sums_out_alike(arch):
    """Across batches, tiles, candidates and ranks. The interpreter cannot see this order."""
    layouts = defaultdict(set)
    for launch in built(arch):
        if launch["rows"]:
            layouts[launch["model"], launch["dtype"], launch["kernel"]].add(tuple(launch["sums"]))
    assert not {kernel: kinds for kernel, kinds in layouts.items() if len(kinds) > 1}
    assert all(
        layouts["qwen3-8b", "bfloat16", name] != {()} for name in ("_add_rms_norm", "_store")
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arch", "case"),
    [
        # No GPU holds the whole of DeepSeek-V3.
        *((90, f"{m}:bfloat16{':8' * (m == 'deepseek-v3')}") for m in OTHER_LAYERS),
        *(
            (arch, case)
            for arch in (80, 100)
            for case in ("qwen3-next-80b:bfloat16", "deepseek-v3:bfloat16:8")
        ),
        *((89, f"qwen3.5-4b:{dtype}") for dtype in ("fp8", "float32")),
        *((90, case) for case in ("deepseek-v3:fp8:8", "gemma-3-4b:bfloat16:exact")),
    ],
)
def test_the_other_layers_fit_and_lay_their_sums_out_alike_in_every_batch(arch, case):
    layouts = defaultdict(set)
    for launch in built(arch, case):
        assert launch["shared"] <= SHARED_BYTES[arch] and launch["resident"], launch
        lengths = tuple(layout.split()[0] for layout in launch["sums"])
        layouts[launch["kernel"], lengths].add(tuple(launch["sums"]))
    assert not {kernel: kinds for kernel, kinds in layouts.items() if len(kinds) > 1}
    if arch in (80, 90):
        check_spills(built(arch, case))


LORA = {
    90: [
        *(f"{model}:bfloat16:lora" for model in (*TARGETS, EXPERTS)),
        *(f"{case}:lora" for case in (*FP8, INT8[0], "qwen2.5-0.5b:float16")),
        *("qwen3-8b:bfloat16:lora8", "qwen2.5-1.5b:bfloat16:lora6"),
    ],
    80: ["qwen3-8b:bfloat16:lora", f"{EXPERTS}:bfloat16:lora"],
    89: [*(f"{case}:lora" for case in FP8), "odd:bfloat16:lora", "widest:float32:lora"],
    100: ["qwen3-8b:bfloat16:lora"],
    120: ["qwen3-8b:bfloat16:lora"],
}


def check_lora(launches, arch):
    """A row's bits rest on one instruction, and on no sum across threads, in every batch."""
    own = [launch for launch in launches if launch["kernel"] in ("_shrink", "_expand")]
    assert {launch["kernel"] for launch in own} == {"_shrink", "_expand"}
    for launch in own:
        assert launch["shared"] <= SHARED_BYTES[arch] and launch["resident"], launch
        assert not launch["sums"], launch
        if launch["model"] in SHAPES:
            [instruction] = launch["multiplies"]
            assert instruction.startswith("mma.") and not launch["spilled"], launch
            assert launch["pipelined"] or launch["kernel"] == "_expand", launch


def test_loras_kernels_use_the_tensor_cores_and_spill_nothing():
    check_lora(built(90), 90)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", LORA)
def test_they_do_so_in_every_type_and_on_every_gpu(arch):
    check_lora(built(arch, *LORA[arch]), arch)
    assert all(launch["shared"] <= SHARED_BYTES[arch] for launch in built(arch, *LORA[arch]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize("model", ["qwen3-8b", "qwen3.5-4b"])
def test_mrope_spills_nothing_and_lays_the_heads_norm_out_as_the_plain_rope_does(arch, model):
    steps = built(arch, f"{model}:bfloat16", f"{model}:bfloat16:mrope")
    stores = [launch for launch in steps if launch["kernel"] == "_store"]
    assert {launch["way"] for launch in stores} == {None, "mrope"}
    assert len({tuple(launch["sums"]) for launch in stores}) == 1
    assert not any(launch["spilled"] for launch in stores)


def test_the_recurrence_keeps_its_matrix_in_registers_and_uses_the_tensor_cores():
    [launch] = launches(90, "_recur")
    assert not launch["spilled"] and launch["resident"] >= 2, launch
    assert any(each.startswith("wgmma.") for each in launch["multiplies"]), launch


@pytest.mark.exhaustive
def test_blackwells_assembler_contracts_only_in_the_tritons_that_are_refused_there():
    contracted = [launch["contracted"] for launch in launches(100, "_store", "_add_results")]
    assert any(contracted) == (Version(triton.__version__).release < (3, 9))


def test_a_softmax_sum_stays_inside_a_warp_in_both_tiles():
    attention = launches(90, "_attend", dtype="bfloat16")
    assert {launch["QUERIES"] for launch in attention} == {64, 128}
    for launch in attention:
        [layout] = launch["sums"]
        assert layout.endswith("warpsPerCTA=1"), launch


def test_hoppers_inner_loops_are_short_and_keep_the_tensor_cores_busy():
    for launch in launches(90, *PRODUCTS, dtype="bfloat16", model=EXAMINED, rows=SOME_CLASSES):
        loop = Loop(**launch["loop"])
        assert loop.multiplies >= launch["STEP"] // 16 and not loop.full_waits, launch
        if launch.get("TMA"):
            assert launch["tma"] and loop.instructions <= 190 and loop.barriers <= 5, launch
    for launch in launches(90, "_attend", dtype="bfloat16", model=EXAMINED, rows=SOME_CLASSES):
        loop = Loop(**launch["loop"])
        assert loop.instructions <= 560 and loop.barriers <= 3, launch


def test_products_fill_hopper_in_one_wave():
    """Programs are persistent, so one that had to wait for another would double the time."""
    for launch in launches(90, "_linear", dtype="bfloat16", model=TARGETS, way="tuned"):
        assert 32 <= launch["programs"] <= launch["resident"] * MULTIPROCESSORS[90], launch
    large = launches(90, "_linear", dtype="bfloat16", model="qwen3-8b", rows=8192)
    assert (256, 128) in {(launch["ROWS"], launch["WIDTH"]) for launch in large}
    assert all(launch["tma"] for launch in large)


@pytest.mark.parametrize(("model", "least"), [("qwen3-8b", 96), ("qwen2.5-1.5b", 64)])
def test_one_token_gives_every_product_enough_programs(model, least):
    single = launches(90, "_linear", dtype="bfloat16", model=model, way="tuned", rows=1)
    assert min(launch["programs"] for launch in single) >= least


def test_experts_share_a_multiprocessor_in_decode():
    decode = launches(90, "_grouped_linear", dtype="bfloat16", rows=256, way=None)
    assert min(launch["resident"] for launch in decode) >= 2


def test_a_loop_is_counted_without_its_optional_branch():
    lines = [
        *("MOV R0, RZ", "HGMMA.64x64x16 R0", "BAR.SYNC 0x0", "@P0 BRA 0x60"),
        *("STL [R1], R2", "BAR.SYNC 0x0", "LDL R2, [R1]", "@!P1 BRA 0x10", "EXIT"),
    ]
    sass = "".join(f"/*{16 * index:04x}*/  {line} ;\n" for index, line in enumerate(lines))
    assert inner_loop(sass) == Loop(5, barriers=1, spills=1, multiplies=1, full_waits=0)


def test_a_sum_across_warps_is_told_from_one_inside_a_warp():
    def ttgir(warps, operation="addf"):
        return (
            f"#mma = #ttg.nvidia_mma<{{versionMajor = 3, warpsPerCTA = {warps}}}>\n"
            f'%1 = "tt.reduce"(%0) <{{axis = 1 : i32}}> ({{ arith.{operation} }}) : '
            "(tensor<64x32xf32, #mma>) -> tensor<64xf32>"
        )

    assert sum_layouts(ttgir([4, 1])) == sum_layouts(ttgir([8, 1])) != sum_layouts(ttgir([2, 2]))
    assert not sum_layouts(ttgir([4, 1], "maxnumf"))
