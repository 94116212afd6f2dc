"""Compiles every kernel that models launch: `python compile_kernels.py ARCH MODEL:DTYPE[:WAY]...`.

WAY is a number of tensor-parallel ranks, "tuned" for every candidate configuration, "exact" for
what exact mode adds, "lora" for steps with an adapter ("lora8" on eight ranks), "mrope" for steps
with M-RoPE, or "new" for one launch of each kernel that no earlier case had. It prints a JSON line
for each launch, and needs TRITON_INTERPRET unset and the project's folder on the path.
"""

import json
import sys
from dataclasses import asdict, replace
from unittest import mock

import torch

from bench.kernel_figures import OneLayer
from bench.machine_code import Compiler
from bench.shapes import SHAPES, one_layer
from rollout_engine.distributed.sharding import Shard
from rollout_engine.kernels.cuda.draws import pack_banned
from rollout_engine.kernels.cuda.sampler import warm_up
from rollout_engine.kernels.cuda.training import CudaTrainingKernels
from rollout_engine.kernels.formats import MatrixSpec, named_dtype
from rollout_engine.kernels.quantised import FP8
from rollout_engine.models.config import ModelConfig
from rollout_engine.selftest.attention_checks import ints
from rollout_engine.selftest.training_checks import forest
from rollout_engine.training.fp8_arithmetic import TritonArithmetic
from rollout_engine.training.linear_products import Fp8Products

UNUSUAL = {
    "odd": replace(one_layer(301, 60, 77, 6, 2, 10), head_norm=True, qkv_bias=True),
    "widest": replace(one_layer(1000, 256, 256, 32, 1, 256), head_norm=True),
}
EXAMINED = ("qwen3-8b", "qwen2.5-1.5b", "qwen3-30b-a3b")  # their inner loops are counted
EVERY_CLASS, SOME_CLASSES = (1, 32, 64, 128, 256, 512, 1024, 2048, 8192), (1, 256, 8192)


def steps(compiler, spec, dtype, batches):
    layer = OneLayer(compiler, spec, dtype)
    for rows in batches:
        yield from ((rows, launch) for launch in layer.step(rows))


def adapted_steps(compiler, spec, dtype, batches):
    layer = OneLayer(compiler, spec, dtype)
    layer.add_adapter(rank=16)
    for rows in batches:
        yield from ((rows, launch) for launch in layer.step(rows))


def the_rest(compiler, spec, dtype):
    """What runs outside a plain forward pass."""
    first, layer = len(compiler.launches), OneLayer(compiler, spec, dtype, batch_invariant=False)
    layer.cache.move_keys(ints([0, 16, 1])[None])
    layer.cache.copy_pages(ints([0, 1])[None])
    if dtype == FP8:
        flow, hidden, inner = Fp8Products(TritonArithmetic(compiler)), spec.hidden_size, 1536
        sizes = [(301, hidden), (inner, hidden), (301, inner)]
        x, weight, dy = (torch.empty(size, dtype=torch.bfloat16) for size in sizes)
        flow.result(flow.save(x), weight), flow.input_gradient(dy, weight)
        flow.weight_gradient(dy, flow.save(x))
    else:
        layer.step(1)
        warm_up(compiler, spec.vocab_size, pack_banned(ints([1])))
    return [(None, launch) for launch in compiler.launches[first:]]


def exact_mode(compiler, spec, dtype):
    kernels = CudaTrainingKernels(OneLayer(compiler, spec, dtype).kernels)
    first, shape, mask = len(compiler.launches), spec.cache_shape, forest(40)
    rows, hidden, inner = len(mask.positions), spec.hidden_size, spec.active_features
    gate = kernels.new_matrix(MatrixSpec.of([inner], hidden, dtype))
    gate.write_rows(0, torch.empty(inner, hidden, dtype=kernels.forward.operand_dtype))
    kernels.linear(torch.empty(4096, hidden, dtype=kernels.forward.operand_dtype), gate)
    halves = torch.empty(1, 2 * inner)
    kernels.swiglu(halves, spec.epilogue)
    kernels.swiglu_backward(halves.to(kernels.backward_dtype), torch.empty(1, inner), spec.epilogue)
    for size in (hidden, shape.head_dim):
        kernels.rms_norm_backward(
            torch.empty(1, size), torch.empty(size), 1e-6, torch.empty(1, size)
        )
    backward = kernels.plan_attention_backward(
        shape, spec.rotary_tables(rows)[:, : shape.rotary_dim], mask
    )
    qkv = torch.empty(rows, shape.qkv_features)
    for window in (None, 50):
        backward(qkv, torch.empty(rows, shape.heads * shape.value_dim), window)
    return [(None, launch) for launch in compiler.launches[first:]]


def new_kernels(compiler, spec, dtype):
    def launch_if_new(kernel, *arguments, **meta):
        if all(each.binary.kernel != kernel.__name__ for each in compiler.launches):
            Compiler.launch(compiler, kernel, *arguments, **meta)

    with mock.patch.object(compiler, "launch", launch_if_new):
        return [*adapted_steps(compiler, spec, dtype, [256]), *exact_mode(compiler, spec, dtype)]


def last_shard(spec, dtype, ranks):
    return Shard(ModelConfig(spec, dtype, False), ranks - 1, ranks).model_config.spec


def launches(compiler, name, dtype, way):
    spec = (SHAPES | UNUSUAL)[name]
    if way == "new":
        yield from new_kernels(compiler, spec, dtype)
        return
    if way == "exact":
        yield from exact_mode(compiler, spec, dtype)
        return
    if way and way.startswith("lora"):
        if ranks := int(way.removeprefix("lora") or 0):
            spec = last_shard(spec, dtype, ranks)
        yield from adapted_steps(compiler, spec, dtype, SOME_CLASSES)
        return
    if way == "mrope":
        axes = (0, 1, 2) * spec.cache_shape.rotary_dim
        shape = replace(spec.cache_shape, mrope_axes=axes[: spec.cache_shape.rotary_dim // 2])
        yield from steps(compiler, replace(spec, cache_shape=shape), dtype, SOME_CLASSES)
        return
    if way == "tuned":
        for compiler.candidate in (2, 1, 0):
            yield from steps(compiler, spec, dtype, EVERY_CLASS)
    elif way:
        yield from steps(compiler, last_shard(spec, dtype, int(way)), dtype, SOME_CLASSES)
    else:
        yield from steps(compiler, spec, dtype, SOME_CLASSES)
    if name == "qwen3-8b" and dtype != torch.int8 and not (way or "").isdigit():
        yield from the_rest(compiler, spec, dtype)


if __name__ == "__main__":
    arch = int(sys.argv[1])
    compiler = Compiler(arch)
    for case in sys.argv[2:]:
        name, dtype, way = [*case.split(":"), None][:3]
        for rows, launch in launches(compiler, name, named_dtype(dtype), way):
            about = {"model": name, "dtype": dtype, "way": way, "rows": rows}
            binary = launch.binary
            figures = {k: v for k, v in vars(binary).items() if k not in ("cubin", "loop")}
            figures |= {"programs": launch.programs, "resident": binary.resident(arch)}
            if arch == 100 and binary.kernel in ("_store", "_add_results"):
                figures["contracted"] = binary.contracted
            examined = arch == 90 and name in EXAMINED and (rows in SOME_CLASSES or way == "exact")
            loop = binary.loop if examined or (binary.spilled and arch in (80, 90)) else None
            figures |= launch.constants | {"loop": loop and asdict(loop)}
            print(json.dumps(about | figures, default=str))
