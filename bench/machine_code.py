"""Compiles the Triton kernels for a GPU that is not there, and reads their machine code.

The back end's own code makes the launches, and Triton's own JIT specialises them, so these are the
binaries that a GPU would get. TRITON_INTERPRET must be unset.
"""

import math
import re
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any, TypeVar

import triton
from triton.backends.compiler import GPUTarget

from rollout_engine.kernels.cuda.target import Interpreter

_T = TypeVar("_T")

# What one block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
MULTIPROCESSORS = {80: 108, 89: 128, 90: 132, 100: 148, 120: 170}  # A100, 4090, H100, B200, 5090

_TENSOR_CORE = re.compile(r"\b(HMMA|QMMA|HGMMA|QGMMA|UTC\w*MMA)\b")


@dataclass(frozen=True)
class Loop:
    """What a warp executes in one pass of a kernel's inner loop, with no optional branch taken."""

    instructions: int
    barriers: int
    spills: int  # loads and stores of spilled registers
    multiplies: int
    full_waits: int  # for every wgmma in flight, which idles the tensor cores


@dataclass(frozen=True)
class Binary:
    kernel: str
    warps: int
    registers: int
    spilled: int  # bytes
    shared: int
    multiplies: tuple[str, ...]  # tensor-core instructions, without the size of their tile
    tma: bool
    pipelined: bool
    sums: tuple[str, ...]  # how each floating-point sum is laid out over threads and warps
    packed_fmas: int  # that the PTX asks for
    cubin: bytes

    @cached_property
    def loop(self) -> Loop | None:
        """Disassembling takes about as long as compiling, so it waits until someone asks."""
        return inner_loop(_dump(self.cubin, "-sass")) if self.multiplies else None

    @cached_property
    def contracted(self) -> bool:
        """Whether the assembler made packed FMAs of its own, which round differently."""
        return len(re.findall(r"\bFFMA2\b", _dump(self.cubin, "-sass"))) > self.packed_fmas

    def resident(self, arch: int) -> int:
        """How many programs fit on a multiprocessor."""
        registers = (self.registers + -self.registers % 8) * 32 * self.warps
        by_memory = (SHARED_BYTES[arch] + 1024) // (self.shared + 1024)
        return min(65536 // registers, by_memory, 48 // self.warps)


@dataclass(frozen=True)
class Launch:
    binary: Binary
    programs: int
    constants: dict[str, Any]


class Compiler(Interpreter):
    """Runs nothing, and keeps a list of its launches."""

    def __init__(self, arch: int) -> None:
        super().__init__()
        self.shared_bytes, self.multiprocessors = SHARED_BYTES[arch], MULTIPROCESSORS[arch]
        self.capability = divmod(arch, 10)
        self.candidate = 0  # the index of the configuration that each kernel takes
        self.launches: list[Launch] = []
        driver = SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        triton.runtime.driver.set_active(driver)

    def choose(self, case: str, candidates: Sequence[_T]) -> _T:
        return candidates[min(self.candidate, len(candidates) - 1)]

    def submit(self, work: Callable[[], object]) -> None:
        """Leaves out the calls of torch, cuBLAS and NCCL."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **meta: Any) -> None:
        built = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **meta)
        self.launches.append(Launch(_describe(built), math.prod(grid), meta))


@cache
def _describe(built: Any) -> Binary:
    ptx = built.asm["ptx"]
    found = re.findall(r"\b(wgmma|mma)\.(?:mma_async\.)?sync\.aligned\.m\d+n\d+(k\d+\S*)", ptx)
    multiplies = {".".join(parts) for parts in found} | set(re.findall(r"tcgen05\.mma", ptx))
    usage = dict(re.findall(r"(\w+):(\d+)", _dump(built.asm["cubin"], "-res-usage")))
    return Binary(
        kernel=built.name,
        warps=built.metadata.num_warps,
        registers=int(usage["REG"]),
        spilled=int(usage["STACK"]) + int(usage["LOCAL"]),
        shared=built.metadata.shared,
        multiplies=tuple(sorted(multiplies)),
        tma="cp.async.bulk.tensor" in ptx,
        pipelined="cp.async" in ptx,
        sums=sum_layouts(built.asm["ttgir"]),
        packed_fmas=ptx.count("fma.rn.f32x2"),
        cubin=built.asm["cubin"],
    )


def _dump(cubin: bytes, what: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, what, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def inner_loop(sass: str) -> Loop | None:
    """The shortest way from a tensor-core instruction back to itself."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", sass)}
    starts = (at for at, text in code.items() if _TENSOR_CORE.search(text))
    path = next(filter(None, (_shortest_cycle(code, start) for start in starts)), None)
    if path is None:
        return None

    def count(pattern: str) -> int:
        return sum(bool(re.search(pattern, code[at])) for at in path)

    return Loop(
        instructions=len(path),
        barriers=count(r"\bBAR\."),
        spills=count(r"\b(LDL|STL)\b"),
        multiplies=count(_TENSOR_CORE.pattern),
        full_waits=count(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x0\b"),
    )


def _shortest_cycle(code: dict[int, str], start: int) -> list[int]:
    came_from: dict[int, int] = {}
    waiting = deque([start])
    while waiting and start not in came_from:
        at = waiting.popleft()
        for following in _successors(at, code[at]):
            if following in code and following not in came_from:
                came_from[following] = at
                waiting.append(following)
    path = [start] if start in came_from else []
    while path and came_from[path[-1]] != start:
        path.append(came_from[path[-1]])
    return path


def _successors(at: int, text: str) -> list[int]:
    jump = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
    always = re.fullmatch(r"EXIT\s*|BRA(\.U)? 0x[0-9a-f]+\s*", text)
    return ([int(jump[1], 16)] if jump else []) + ([] if always else [at + 16])


def sum_layouts(ttgir: str) -> tuple[str, ...]:
    """The order of a sum follows from its length, and from its operand's layout along its axis."""
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", ttgir, re.MULTILINE))
    reduction = r'"tt\.reduce"\(.*?axis = (\d+)(.*?)\}\) : \(tensor<([\dx]+)x\w+, (.*?)>[,)]'
    sums = []
    for axis, body, shape, layout in re.findall(reduction, ttgir, re.DOTALL):
        if "arith.addf" in body:
            text = re.sub(r"#\w+\b(?!\.)", lambda alias: layouts[alias[0]], layout)
            sums.append(f"{shape.split('x')[int(axis)]} in {_along(text, int(axis))}")
    return tuple(sums)


def _along(layout: str, axis: int) -> str:
    """Only a layout whose parts are known here is cut down to one axis."""
    if not layout.startswith(("#ttg.blocked", "#ttg.nvidia_mma")):
        return layout
    shares = re.findall(r"(sizePerThread|threadsPerWarp|warpsPerCTA) = \[(.*?)\]", layout)
    along = (f"{name}={sizes.split(', ')[axis]}" for name, sizes in shares)
    return " ".join([*re.findall(r"^#ttg\.\w+|versionMajor = \d+", layout), *along])
