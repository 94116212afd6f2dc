"""Builds rollout_engine._native. The rest is in pyproject.toml."""

import os
import platform
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

# Contraction would let the compiler round one tile shape differently from another.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-Wno-psabi"]

# Only these files get more than the baseline instruction set, so a build runs on any processor.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
# These need a recent compiler. Each that it can build defines ROLLOUT_HAS_ and its name.
NEWER_SETS: dict[str, list[str]] = {}
MACROS: list[tuple[str, str | None]] = []
if platform.machine().lower() in ("x86_64", "amd64"):
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    AVX512 = [*AVX2, "-mavx512f", "-mavx512bw"]
    VNNI = [*AVX512, "-mavx512vnni"]
    BF16 = [*VNNI, "-mavx512bf16"]
    if os.environ.get("ROLLOUT_ENGINE_EMULATE_AVX512"):  # for tests: 16 lanes on any processor
        AVX512 = VNNI = BF16 = ["-O1", "-g1"]  # or the sanitizers take many minutes on it
        MACROS.append(("ROLLOUT_EMULATE_AVX512", None))
    else:
        NEWER_SETS["zen4"] = [*BF16, "-mavx512vbmi"]
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI}
    NEWER_SETS |= {"avx_vnni": [*AVX2, "-mavxvnni"], "avx512_bf16": BF16}
    if platform.system() == "Linux":
        NEWER_SETS["amx"] = AVX512  # its own instructions are in inline assembly
elif platform.machine().lower() in ("aarch64", "arm64"):
    NEON = ["-fno-schedule-insns"]  # or GCC moves loads so far up that the tiles spill registers
    INSTRUCTION_SETS["portable"] = NEON
    NEWER_SETS["neon_dot"] = [*NEON, "-march=armv8.2-a+dotprod"]
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_get_thread_num(); }\n"
# The compiler must know a set's flags, and the assembler this instruction.
PROBED_INSTRUCTIONS = {
    "zen4": "vdpbf16ps %zmm0, %zmm0, %zmm0",
    "avx512_bf16": "vdpbf16ps %zmm0, %zmm0, %zmm0",
    "amx": "tdpbf16ps %tmm2, %tmm1, %tmm0",
    "avx_vnni": "{vex} vpdpbusd %ymm0, %ymm0, %ymm0",
    "neon_dot": "sdot v0.4s, v0.16b, v0.16b",
}


class BuildNative(build_ext):
    compiler: Any

    def build_extension(self, ext: Extension) -> None:
        sets = dict(INSTRUCTION_SETS)
        for name, flags in NEWER_SETS.items():
            probe = f'int main(void) {{ __asm__("{PROBED_INSTRUCTIONS[name]}"); }}\n'
            if self.can_build(probe, flags):
                sets[name] = flags
                ext.define_macros.append((f"ROLLOUT_HAS_{name.upper()}", None))

        def compile_for(name: str) -> str:
            [built] = self.compiler.compile(
                [f"csrc/cpu/isa/{name}.cpp"],
                output_dir=self.build_temp,
                include_dirs=ext.include_dirs,
                extra_postargs=[*ext.extra_compile_args, *sets[name]],
            )
            return str(built)

        Path(self.build_temp, "csrc/cpu/isa").mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            ext.extra_objects = list(pool.map(compile_for, sets))
        if not os.environ.get("ROLLOUT_ENGINE_NO_OPENMP") and self.can_build(
            OPENMP_PROBE, ["-fopenmp"], link=True
        ):
            ext.extra_compile_args.append("-fopenmp")
            ext.extra_link_args.append("-fopenmp")
        super().build_extension(ext)

    def can_build(self, source: str, flags: list[str], link: bool = False) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text(source)
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=flags)
                if link:
                    self.compiler.link_executable(objects, "probe", folder, extra_postargs=flags)
            except (CompileError, LinkError):
                return False
        return True


native = Pybind11Extension(
    "rollout_engine._native",
    sorted(str(path) for folder in ("csrc", "csrc/cpu") for path in Path(folder).glob("*.cpp")),
    depends=sorted(str(path) for path in Path("csrc").rglob("*") if path.is_file()),
    include_dirs=["csrc"],
    define_macros=MACROS,
    extra_compile_args=FLAGS,
    cxx_std=17,
)
setup(ext_modules=[native], cmdclass={"build_ext": BuildNative})
