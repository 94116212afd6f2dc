"""The tiles that a product may take. None of them changes the order of a sum."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.language import padded
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.quantised import FP8, QUANTISED, SIDE

_ROW_BYTES = 128
_LARGEST_ROW_CLASS = 4096
_REGISTERS_FOR_SUMS = 192 * 256  # three quarters of a multiprocessor's


def step_of(dtype: torch.dtype) -> int:
    """The inputs that a short step of the inner loop takes: 128 bytes of each row."""
    return _ROW_BYTES // dtype.itemsize


def row_class(rows: int) -> int:
    """Batches of one class take the same tiles."""
    return min(padded(rows, least=16), _LARGEST_ROW_CLASS)


@dataclass(frozen=True)
class Config:
    rows: int  # of tokens, in a tile
    width: int  # rows of weights, in a tile
    step: int  # inputs in one pass of the inner loop
    warps: int
    stages: int
    programs: int  # that share a multiprocessor
    tma: bool


class _Gpu(NamedTuple):
    """All that the candidates depend on in a `Target`."""

    capability: tuple[int, int]
    has_tma: bool
    multiprocessors: int
    shared_bytes: int


@dataclass(frozen=True)
class Product:
    """All that the speed of a product depends on."""

    rows: int  # their class
    height: int  # the rows of weights
    inputs: int
    dtype: torch.dtype
    result: torch.dtype
    gated: bool
    alignment: int  # the power of two, up to 128, that divides the edges of all its leaves
    copies: int = 1  # of the tiles, for the nodes of a tree or for experts
    levels: int = 0  # of the tree that one program adds
    gathers: bool = False  # its rows come from a list, which TMA cannot follow

    def config(self, kernel: str, target: Target) -> Config:
        gpu = _Gpu(target.capability, target.has_tma, target.multiprocessors, target.shared_bytes)
        return target.choose(*_case_and_candidates(self, kernel, gpu))

    def _candidates(self, gpu: _Gpu) -> tuple[Config, ...]:
        return tuple(dict.fromkeys(self._config(gpu, *tile) for tile in self._tiles(gpu)))

    def _tiles(self, gpu: _Gpu) -> list[tuple[int, int, int, bool]]:
        """Rows, width, step, and whether to use TMA. The first should be the fastest."""
        rows, step = self.rows, step_of(self.dtype)
        tma = gpu.has_tma and self.alignment >= step and not self.gathers
        # A longer step has fewer barriers. If quantised, a step must be one block of the scales.
        long_step = max(self.alignment, step)
        if self.dtype == torch.float32:  # off the tensor cores
            return [(min(rows, 32), 64, step, False)]
        if self.result == FP8:  # a tile must hold a whole group of results
            width = SIDE * (2 if self.gated else 1)
            most_rows = 64 if self._stages(gpu, 64, width, step, programs=1) >= 3 else 32
            return [(min(rows, most_rows), width, step, tma)]
        if rows <= 64:  # bound by memory, where narrow tiles give the most programs
            return [(rows, 64, long_step, tma), (rows, 64, step, tma), (rows, 64, long_step, False)]

        # Beside the totals, a quantised product holds a block's sums, its scales, and the addresses
        # of any that it gathers. mma.sync holds its operands in registers too.
        sums = 1 + self.levels + (2 + self.gathers) * (self.dtype in QUANTISED)
        room = _REGISTERS_FOR_SUMS * (3 if gpu.capability[0] == 9 else 2) // 3 // sums
        fitting = [
            (r, w)
            for r, w in ((256, 128), (128, 128), (128, 64), (64, 64))
            if r <= rows and r * w <= room and self._stages(gpu, r, w, step, programs=1) >= 3
        ]
        best, *others = sorted(fitting, key=lambda tile: self._cost(gpu, *tile))
        tiles = [(*tile, step, tma) for tile in (best, *others[:1])]
        return [*tiles, (*best, long_step, tma)] if tma and sum(best) <= 256 else tiles

    def _count(self, rows: int, width: int) -> int:
        return ceil_div(self.rows, rows) * ceil_div(self.height, width) * self.copies

    def _cost(self, gpu: _Gpu, rows: int, width: int) -> int:
        """A model of the time: the waves of tiles, each with its arithmetic and its loads."""
        waves = ceil_div(self._count(rows, width), gpu.multiprocessors)
        return waves * (rows * width + 32 * (rows + width))

    def _config(self, gpu: _Gpu, rows: int, width: int, step: int, tma: bool) -> Config:
        warps = 8 if rows * width * (1 + self.levels) > 64 * 128 or width > 128 else 4
        # Small tiles that outnumber the multiprocessors share them, so that one loads while another
        # stores. Otherwise a program has all the shared memory, to keep more loads in flight.
        most = min(ceil_div(self._count(rows, width), gpu.multiprocessors), 3)
        stages = partial(self._stages, gpu, rows, width, step)
        programs = next((n for n in range(most, 1, -1) if warps == 4 and stages(n) >= 4), 1)
        return Config(rows, width, step, warps, min(max(stages(programs), 2), 8), programs, tma)

    def _stages(self, gpu: _Gpu, rows: int, width: int, step: int, programs: int) -> int:
        """How many steps' loads fit in a program's share of the shared memory."""
        generation = gpu.capability[0]
        # Results are transposed there on their way out, in pieces whose size the compiler picks.
        results = rows * width // (2 if self.gated else 1) * max(self.result.itemsize, 2)
        results = min(results, 32 << 10 if generation == 9 else 64 << 10)
        if self.result == FP8:  # its peaks meet there, and on Blackwell all its fp32 sums
            results += rows * width * 4 if generation == 10 else 8 << 10
        scales = 8 if self.dtype in QUANTISED else 0
        stage = (rows + width) * (step * self.dtype.itemsize + scales)
        in_registers = generation not in (9, 10)  # mma.sync holds one stage there
        return (gpu.shared_bytes // programs - results - 2048) // stage + in_registers


@lru_cache(maxsize=4096)
def _case_and_candidates(
    product: Product, kernel: str, gpu: _Gpu
) -> tuple[str, tuple[Config, ...]]:
    """Every eager launch asks for these. The choice among them is not kept: tuning changes it."""
    return f"{kernel} {product}", product._candidates(gpu)
