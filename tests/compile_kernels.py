"""Compiles every kernel that real models launch: `python compile_kernels.py ARCH MODEL:DTYPE...`.

The back end's own code makes the launches, and Triton's own JIT specialises them, so these are the
binaries that a GPU would get. It prints JSON Lines, and needs TRITON_INTERPRET unset.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from rollout_engine.kernels.cuda.cache import CacheOptions
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.rope import store_keys_and_values
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.dtypes import named_dtype
from rollout_engine.kernels.fp8 import FP8
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.sampling import DRAW, Draws, Samples
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.rope import Rope
from rollout_engine.models.spec import Experts, ModelSpec
from rollout_engine.selftest.attention_checks import ints, sequence_layout
from rollout_engine.training.flows import Fp8Flow
from rollout_engine.training.fp8_arithmetic import TritonArithmetic

# What a block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
# Vocabulary, hidden, intermediate, heads, key heads, head size; then QK-norm and QKV bias.
MODELS = {
    "qwen3-8b": (151936, 4096, 12288, 32, 8, 128, True, False),
    "qwen2.5-0.5b": (151936, 896, 4864, 14, 2, 64, False, True),
    "qwen3-1.7b": (151936, 2048, 6144, 16, 8, 128, True, False),
    "qwen2.5-7b": (152064, 3584, 18944, 28, 4, 128, False, True),
    "llama-3.2-1b": (128256, 2048, 8192, 32, 8, 64, False, False),
    "llama-2-7b": (32000, 4096, 11008, 32, 32, 128, False, False),
    "llama-3-70b": (128256, 8192, 28672, 64, 8, 128, False, False),
    "smollm2-135m": (49152, 576, 1536, 9, 3, 64, False, False),
    "qwen3-30b-a3b": (151936, 2048, 6144, 32, 4, 128, True, False),
}
EXPERTS = {"qwen3-30b-a3b": Experts((0,), 128, 8, 768, True)}
UNUSUAL = {
    "odd": (301, 60, 77, 6, 2, 10, True, True),
    "widest": (1000, 256, 256, 32, 1, 256, True, False),
}


class Compiler(Interpreter):
    def __init__(self, arch):
        super().__init__()
        self.shared_bytes, self.seen, self.case = SHARED_BYTES[arch], set(), {}
        self.capability = divmod(arch, 10)
        self.multiprocessors = 132 if arch == 90 else 108
        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        triton.runtime.driver.set_active(driver)

    def submit(self, work):
        """cuBLAS's calls."""

    def launch(self, kernel, grid, *arguments, **meta):
        built = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **meta)
        if built.hash not in self.seen:
            self.seen.add(built.hash)
            launch = {"meta": meta, "scaled": getattr(arguments[0], "dtype", None) == FP8}
            print(json.dumps(self.case | describe(built) | launch), flush=True)


def describe(built):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = built.asm["ptx"]
    return {
        "kernel": built.name,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": built.metadata.shared,
        "multiplies": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))),
        "fp8_multiplies": bool(re.search(r"mma.*\.e4m3\.e4m3", ptx)),
        "pipelined": "cp.async" in ptx,
    }


def launch_all(compiler, name, dtype):
    vocabulary, hidden, inner, heads, kv_heads, head_dim, head_norm, bias = (MODELS | UNUSUAL)[name]
    shape, rope = CacheShape(1, heads, kv_heads, head_dim), Rope(torch.ones(head_dim // 2), 1, 0)
    sizes = (vocabulary, hidden, inner, shape, (None,), 512, rope, 1e-6)
    spec = ModelSpec(*sizes, head_norm, qkv_bias=bias, output_bias=False, mlp_bias=False)
    spec = replace(spec, experts=EXPERTS.get(name))
    options = CacheOptions(dtype, partials=16384)  # so FP8 weights come with an FP8 cache
    for invariant, batches in (
        (True, (1, 32, 64, 128, 300, *[2500] * (name in EXPERTS))),
        (False, (1,)),
    ):
        kernels = CudaKernels(compiler, dtype, replace(options, batch_invariant=invariant))
        model, cache = (
            Decoder(spec, kernels, dtype, True),
            kernels.new_cache(shape, 160, rope.table(2560)),
        )
        if bias:
            model.layers[0].qkv.write_bias(0, torch.zeros(1))
        for rows in batches:
            cache.plan(sequence_layout(range(160), 0, rows))
            tokens = torch.zeros(rows, dtype=torch.int32)
            model.logits(model.forward(tokens, cache, model.new_routes(rows)))

    cache.move_keys(ints([0, 16, 1])[None])
    if dtype == FP8:
        flow = Fp8Flow(TritonArithmetic(compiler))
        x, weight, dy = (
            torch.empty(size, dtype=torch.bfloat16)
            for size in [(301, hidden), (inner, hidden), (301, inner)]
        )
        flow.result(flow.save(x), weight), flow.input_gradient(dy, weight)
        flow.weight_gradient(dy, flow.save(x))
        return
    qkv = torch.zeros(1, (heads + 2 * kv_heads) * head_dim, dtype=dtype)
    for_flashinfer = (rope.table(1), cache.pool[0], model.layers[0].head_norm, True)
    store_keys_and_values(compiler, qkv, torch.zeros(4, dtype=torch.int32), *for_flashinfer)
    draws = Draws(np.zeros(1, DRAW), ints([0])[None], ints([]))  # zeros ask for every pass
    kernels.sample(torch.zeros(1, vocabulary), draws, ints([1]), Samples.empty(draws))


if __name__ == "__main__":
    compiler = Compiler(int(sys.argv[1]))
    for case in sys.argv[2:]:
        name, dtype = case.split(":")
        compiler.case = {"model": name, "dtype": dtype}
        launch_all(compiler, name, named_dtype(dtype))
