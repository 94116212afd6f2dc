"""Every entry of the self-test, in the order in which they start."""

from collections.abc import Iterator
from functools import partial

from rollout_engine.host import usable_cores
from rollout_engine.selftest import (
    attention_speed,
    first_run,
    lora_speed,
    model_checks,
    product_speed,
    setup_checks,
    timing,
    tools,
)
from rollout_engine.selftest.catalogue import checks
from rollout_engine.selftest.entries import Entry, Measurement, Stage
from rollout_engine.selftest.sizes import Sizes, sizes_for
from rollout_engine.selftest.subject import Subject

# The first watches the device's free memory, and the second takes 8 GiB of it.
_ALONE = ("engine/sleep", "kernels/recurrence/offsets")
# Of a GPU's memory: what each worker takes, and what the checks at real shapes take beyond that.
_WORKER_BYTES, _REAL_SHAPES_BYTES = 3 << 30, 24 << 30


def plan(subject: Subject) -> dict[str, Entry]:
    stages = (_setup, _bits, _kernel_speed, _model_speed, _tools)
    return {entry.name: entry for stage in stages for entry in stage(subject, sizes_for(subject))}


def processes_for(subject: Subject) -> int:
    """Triton's checks mostly compile or interpret, on one core. The CPU back end uses them all."""
    if subject.backend != "cuda":
        return 1
    fitting = (subject.gpu_bytes - _REAL_SHAPES_BYTES) // _WORKER_BYTES
    return max(1, min(usable_cores(), fitting)) if subject.on_gpu else usable_cores()


def _setup(subject: Subject, sizes: Sizes) -> Iterator[Entry]:
    entry = partial(Entry, stage=Stage.SETUP, alone=True)
    yield entry("speed/ceilings", run=setup_checks.ceilings)
    if subject.backend == "cuda":
        yield entry("setup/graphs", run=setup_checks.graph_replay)
        yield entry("setup/sleep", run=setup_checks.virtual_memory)
        shape = sizes.models[0]
        yield entry(f"speed/first-run/{shape}", run=partial(first_run.cold_and_warm, shape=shape))


def _bits(subject: Subject, sizes: Sizes) -> Iterator[Entry]:
    entry, catalogue = partial(Entry, stage=Stage.BITS), checks(subject)
    for shape in sizes.models:  # first, since they take longest
        yield entry(f"bits/{shape}", run=partial(model_checks.one_rule, shape=shape))
    dtypes = ["bfloat16", "float32", "float16", "int8"] + ["fp8"] * subject.has_fp8
    for dtype in dtypes if subject.backend == "cuda" else ():
        yield entry(f"speed/compile/{dtype}", run=partial(setup_checks.compile_engine, dtype=dtype))
    for name in sorted(catalogue, key=_ALONE.__contains__):
        yield entry(name, run=catalogue[name], alone=name in _ALONE)
    for shape in sizes.models if subject.backend == "cuda" else ():
        check = partial(model_checks.tensor_parallel, shape=shape)
        yield entry(f"bits/ranks/{shape}", run=check, alone=True)


def _kernel_speed(subject: Subject, sizes: Sizes) -> Iterator[Entry]:
    if subject.backend != "cuda":
        return
    for name, measure, shapes in (
        ("attention", attention_speed.attention, sizes.dense_models),
        ("products", product_speed.products, sizes.dense_models),
        ("lora", lora_speed.adapted_products, sizes.dense_models[:1]),
        ("candidates", first_run.candidates, sizes.models),
    ):
        for shape in shapes:
            run: Measurement = partial(measure, shape=shape)
            yield Entry(f"speed/{name}/{shape}", Stage.KERNELS, run, alone=True)


def _model_speed(subject: Subject, sizes: Sizes) -> Iterator[Entry]:
    entry = partial(Entry, stage=Stage.MODELS, alone=True, ends_process=True)
    for shape in sizes.models:
        yield entry(f"speed/model/{shape}", run=partial(timing.model_speed, shape=shape))
    if subject.has_fp8:
        shape = sizes.dense_models[0 if subject.gpu_bytes > 60e9 else -1]
        yield entry("speed/fp8", run=partial(timing.fp8_speed, shape=shape))


def _tools(subject: Subject, sizes: Sizes) -> Iterator[Entry]:
    if subject.backend != "cuda":
        return
    for shape in sizes.models:
        yield Entry(f"memcheck/{shape}", Stage.TOOLS, partial(tools.memcheck, shape=shape))
    shape = sizes.models[0]
    yield Entry(f"speed/ncu/{shape}", Stage.TOOLS, partial(tools.counters, shape=shape), alone=True)
