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
MACROS: list[tuple[str, str | None]] = []
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", *INSTRUCTION_SETS["avx2"]]
    if os.environ.get("ROLLOUT_ENGINE_EMULATE_AVX512"):  # for tests: 16 lanes on any processor
        INSTRUCTION_SETS["avx512"] = ["-O1", "-g1"]  # or the sanitizers take many minutes on it
        MACROS.append(("ROLLOUT_EMULATE_AVX512", None))
ZEN4_FLAGS = ["-mavx512bw", "-mavx512vbmi", "-mavx512bf16"]  # beyond avx512's; from GCC 10 on
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_get_thread_num(); }\n"
ZEN4_PROBE = 'int main(void) { return __builtin_cpu_supports("avx512bf16"); }\n'


class BuildNative(build_ext):
    compiler: Any

    def build_extension(self, ext: Extension) -> None:
        sets = dict(INSTRUCTION_SETS)
        if "-mavx512f" in sets.get("avx512", ()) and self.can_build(ZEN4_PROBE, ZEN4_FLAGS):
            sets["zen4"] = [*sets["avx512"], *ZEN4_FLAGS]
            ext.define_macros.append(("ROLLOUT_HAS_ZEN4", None))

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
            OPENMP_PROBE, ["-fopenmp"]
        ):
            ext.extra_compile_args.append("-fopenmp")
            ext.extra_link_args.append("-fopenmp")
        super().build_extension(ext)

    def can_build(self, source: str, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text(source)
            try:
                objects = self.compiler.compile([str(probe)], folder, extra_postargs=flags)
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
