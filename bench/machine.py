"""What the machine is, and how fast it can multiply and read."""

import os
import platform
import subprocess
import tempfile
from pathlib import Path

import torch

from bench.peers import BenchError
from bench.roofline import Limits
from rollout_engine.host import usable_cores, usable_memory
from rollout_engine.selftest import probes

PROBE = Path(__file__).with_name("probe.c")
FLAGS = ("-O3", "-march=native", "-fopenmp", "-ffp-contract=fast")
NOTABLE_FEATURES = (
    "avx2",
    "fma",
    "avx512f",
    "avx512_vnni",
    "avx_vnni",
    "avx512_bf16",
    "amx_bf16",
    "asimd",
    "sve",
)


def describe(device: str) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    features = (fields.get("flags") or fields.get("Features", "")).split()
    gpu = {} if device == "cpu" else {"gpu": torch.cuda.get_device_name(device)}
    return {
        **gpu,
        "cpu": fields.get("model name") or platform.machine(),
        "family_model": f"{fields.get('cpu family', '?')}/{fields.get('model', '?')}",
        "features": " ".join(name for name in NOTABLE_FEATURES if name in features),
        "cores": str(usable_cores()),
        "memory": f"{usable_memory() / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def measure_limits(threads: int, device: str) -> Limits:
    if device != "cpu":
        rates = probes.flops_per_second(device, torch.bfloat16), probes.bytes_per_second(device)
        torch.cuda.empty_cache()
        return Limits(rates[0] / 1e9, rates[1] / 1e9)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder) / "probe"
        variables = {**os.environ, "OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "spread"}
        try:
            subprocess.check_call([os.environ.get("CC", "cc"), *FLAGS, PROBE, "-o", binary])
            figures = subprocess.check_output([binary], env=variables).split()
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchError(f"the probe needs a C compiler with OpenMP: {error}") from error
    return Limits(*map(float, figures))
