"""Every kernel compiles for real GPUs, within their shared memory and without spills."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from compile_kernels import MODELS, SHARED_BYTES

import rollout_engine

PACKAGE = Path(rollout_engine.__file__).parent
REAL = [f"{model}:bfloat16" for model in MODELS]
REAL += ["qwen3-8b:float16", "qwen2.5-0.5b:float16"]
UNUSUAL = ["odd:bfloat16", "widest:float32", "widest:bfloat16"]
FP8 = ["qwen3-8b:fp8", "smollm2-135m:fp8", "qwen3-30b-a3b:fp8"]
CASES = {
    80: REAL,
    90: REAL + FP8,
    89: ["qwen3-8b:bfloat16", *UNUSUAL, "qwen3-8b:fp8", "qwen3-30b-a3b:fp8"],
}


@cache
def built(arch):
    variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(arch)]
    lines = subprocess.check_output([*command, *CASES[arch]], env=variables).splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("arch", CASES)
def test_every_kernel_fits_in_shared_memory(arch):
    sources = "".join(path.read_text() for path in (PACKAGE / "kernels/cuda").glob("*.py"))
    expected = set(re.findall(r"launch\(\s*(_\w+)", sources)) - (
        {"_quantise"} if arch == 80 else set()
    )
    assert {kernel["kernel"] for kernel in built(arch)} == expected
    assert not [kernel for kernel in built(arch) if kernel["shared"] > SHARED_BYTES[arch]]


@pytest.mark.parametrize("arch", [80, 90])
def test_real_models_spill_no_register(arch):
    assert not [kernel for kernel in built(arch) if kernel["spilled"]]


@pytest.mark.parametrize(("arch", "product"), [(80, "mma"), (90, "wgmma")])
def test_every_batch_takes_the_same_tensor_core_instruction(arch, product):
    instructions = defaultdict(set)
    for kernel in built(arch):
        if kernel["kernel"] in ("_linear", "_attend"):
            assert kernel["pipelined"], kernel
            instructions[kernel["kernel"]].add(tuple(kernel["multiplies"]))
    assert instructions == {"_linear": {(product,)}, "_attend": {("mma",)}}


@pytest.mark.parametrize("arch", [89, 90])
def test_fp8_products_take_fp8_tensor_core_instructions(arch):
    products = [k for k in built(arch) if k["kernel"] == "_linear" and k["scaled"]]
    assert len(products) >= 8 and all(kernel["fp8_multiplies"] for kernel in products)
