"""What LoRA adapters add to the time of a layer's matrix products."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from rollout_engine.kernels.formats import MatrixSpec
from rollout_engine.kernels.lora import Factors, LoraPool, LoraSite
from rollout_engine.layers.context import ForwardContext
from rollout_engine.selftest.kernel_timer import Call, KernelTimer
from rollout_engine.selftest.models import shape_spec
from rollout_engine.selftest.product_speed import product_shapes
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Figures, Subject

_RANK, _ADAPTERS = 16, (1, 8)


def adapted_products(subject: Subject, shape: str) -> Iterator[Figures]:
    """The rows take the adapters in turn. `share_of_base_rate` is for all of a layer's products."""
    timer, sizes = KernelTimer(subject), sizes_for(subject)
    kernels, shapes = timer.kernels, product_shapes(shape_spec(shape))
    randn = partial(torch.randn, dtype=torch.bfloat16, device=kernels.device)
    del shapes["head"]  # which takes no adapter
    sites, factors = [], {}
    for name, each in shapes.items():
        spec = MatrixSpec.of(each.parts, each.inputs, torch.bfloat16, each.gated, each.tree)
        names = [f"{name} {part}" for part in range(len(each.parts))]
        sites.append(LoraSite(spec, [kernels.new_matrix(spec)], [names]))
        sites[-1].matrices[0].write_rows(0, randn(sum(each.parts), each.inputs) * each.inputs**-0.5)
        for module, outputs in zip(names, each.parts, strict=True):
            factors[module] = Factors(randn(_RANK, each.inputs), randn(outputs, _RANK), 1e-3)
    pool = kernels.new_lora_pool(sites, max(sizes.lora_rows))
    for slot in range(max(_ADAPTERS)):
        pool.write(slot, factors)

    def microseconds(rows: int, lora: LoraPool | None) -> float:
        """One product's weights push another's out of the L2 cache."""
        step = ForwardContext(kernels, None, iter(()), None, lora=lora)  # type: ignore[arg-type]
        calls: list[Call] = [
            partial(step.gated_linear if spec.gated else step.linear, randn(rows, spec.inputs), m)
            for spec, [m], _, _ in sites
        ]
        return round(timer.ours(calls) * len(calls), 2)

    figures: Figures = {"microseconds": {}, "share_of_base_rate": {}}
    for rows in sizes.lora_rows:
        base = figures["microseconds"][f"{rows} rows"] = microseconds(rows, None)
        for adapters in (count for count in _ADAPTERS if count <= rows):
            pool.plan(np.arange(rows, dtype=np.int32) % adapters)
            case = f"{rows} rows, {adapters} of rank {_RANK}"
            figures["microseconds"][case] = microseconds(rows, pool)
            figures["share_of_base_rate"][case] = base / figures["microseconds"][case]
        yield figures
