"""Static figures of a layer's kernels: `python -m bench.kernel_figures [--arch 90] [MODEL ...]`.

They come from the compiled code and its launches. Nothing runs, so they are not speeds.
"""

import argparse
from typing import cast

import numpy as np
import torch

from bench.machine_code import SHARED_BYTES, Compiler, Launch
from bench.shapes import SHAPES
from rollout_engine.cache.layout import StateMetadata, pages_for
from rollout_engine.distributed.collectives import Collectives
from rollout_engine.kernels.cuda.cache import CacheOptions
from rollout_engine.kernels.cuda.kernels import CudaKernels
from rollout_engine.kernels.cuda.lora import CudaLoraPool
from rollout_engine.kernels.lora import Factors
from rollout_engine.kernels.quantised import INT8
from rollout_engine.layers.attention import SelfAttention
from rollout_engine.layers.block import PreNormBlock
from rollout_engine.models.decoder import Decoder
from rollout_engine.models.spec import ModelSpec
from rollout_engine.selftest.attention_checks import sequence_layout

_CONTEXT = 8192


class OneLayer:
    def __init__(
        self, compiler: Compiler, spec: ModelSpec, dtype: torch.dtype, batch_invariant: bool = True
    ) -> None:
        """FP8 weights come with an FP8 cache."""
        self._compiler = compiler
        options = CacheOptions(torch.bfloat16 if dtype == INT8 else dtype, 16384, batch_invariant)
        self.kernels = CudaKernels(compiler, dtype, options)
        # The compiler leaves collectives out, so the peers are never called.
        peers = Collectives(spec.part_of.rank, spec.part_of.ranks) if spec.part_of else None
        self.model = Decoder(spec, self.kernels, dtype, tied=not peers, peers=peers)
        if spec.qkv_bias:
            attention = cast(PreNormBlock, self.model.layers[0]).attention
            cast(SelfAttention, attention).qkv.write_bias(0, torch.zeros(1))
        rotary = spec.rotary_tables(_CONTEXT)
        self.cache = self.kernels.new_cache(spec.cache_shape, pages_for(_CONTEXT), rotary)
        shape = spec.recurrent_shape
        self.states = self.kernels.new_states(shape, 1) if shape else None
        self.lora: CudaLoraPool | None = None

    def add_adapter(self, rank: int) -> None:
        """On every matrix, for all the rows of later steps."""
        parameters = self.model.parameters
        self.lora = self.kernels.new_lora_pool(parameters.lora_sites, _CONTEXT)
        factors = {
            site.weights[0][0]: Factors(
                torch.zeros(rank, site.spec.inputs), torch.zeros(site.spec.parts[0], rank), 1
            )
            for site in parameters.lora_sites
        }
        self.lora.write(0, factors)

    def step(self, rows: int) -> list[Launch]:
        """Of the rows that end a sequence of at least 2,048 tokens, with the head last."""
        first, end = len(self._compiler.launches), max(rows, 2048)
        layout = sequence_layout(range(pages_for(_CONTEXT)), end - rows, end)
        self.cache.plan(layout)
        if self.states:
            run = np.array([[0, rows, 0]], np.int32)
            self.states.plan(StateMetadata(layout.positions, np.zeros(rows, np.int32), run))
        if self.lora:
            self.lora.plan(np.zeros(rows, np.int32))
        tokens, routes = torch.zeros(rows, dtype=torch.int32), self.model.new_routes(rows)
        hidden = self.model.forward(tokens, self.cache, routes, states=self.states, lora=self.lora)
        self.model.logits(hidden[:256])
        return self._compiler.launches[first:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(SHAPES))
    parser.add_argument("--arch", type=int, default=90, choices=SHARED_BYTES)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 256, 8192])
    parser.add_argument("--lora-rank", type=int, help="of an adapter on every matrix")
    args = parser.parse_args()
    if unknown := set(args.models) - set(SHAPES):
        parser.error(f"no shapes for {', '.join(sorted(unknown))}; there are {', '.join(SHAPES)}")
    compiler = Compiler(args.arch)
    for name in args.models or ["qwen3-8b", "qwen2.5-1.5b"]:
        layer = OneLayer(compiler, SHAPES[name], torch.bfloat16)
        if args.lora_rank:
            layer.add_adapter(args.lora_rank)
        for rows in args.rows:
            print(f"\n{name}, {rows} rows, sm_{args.arch}")
            print(f"{'kernel':<20}programs  waves  registers  spilled  shared  inner loop")
            for launch in layer.step(rows):
                print(_line(launch, args.arch, compiler.multiprocessors))


def _line(launch: Launch, arch: int, multiprocessors: int) -> str:
    binary = launch.binary
    waves = launch.programs / (binary.resident(arch) * multiprocessors)
    line = f"{binary.kernel:<20}{launch.programs:>8}{waves:>7.2f}{binary.registers:>11}"
    line += f"{binary.spilled:>9}{binary.shared >> 10:>7}K"
    if (loop := binary.loop) and {"WIDTH", "QUERIES"} & set(launch.constants):
        sizes = ("ROWS", "WIDTH", "STEP") if "ROWS" in launch.constants else ("QUERIES", "KEYS")
        tile = "x".join(str(launch.constants.get(size)) for size in sizes)
        line += f"  {tile}: {loop.instructions} instructions, {loop.barriers} barriers, "
        line += f"{loop.multiplies} {binary.multiplies[0].split('.')[0]}{', TMA' * binary.tma}"
    return line


if __name__ == "__main__":
    main()
