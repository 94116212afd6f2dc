"""NVIDIA's memory checker and profiler on `workload`, where they are installed and allowed."""

import csv
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence

from rollout_engine.selftest.entries import Skipped
from rollout_engine.selftest.subject import Figures, Subject, require

# Libraries probe the driver with calls that may fail, so errors of the API are not reported.
_MEMCHECK = ("--tool=memcheck", "--error-exitcode=1", "--report-api-errors=no", "--print-limit=5")
_METRICS = {
    "gpu__time_duration.sum": "nanoseconds",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "percent_of_memory_peak",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "percent_of_tensor_peak",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "percent_occupancy",
}
_NCU = ("--clock-control=none", "--csv", "--print-units=base", f"--metrics={','.join(_METRICS)}")
_OUR_KERNELS = "--kernel-name=regex:^_"


def memcheck(subject: Subject, shape: str) -> Figures:
    _run_under("compute-sanitizer", _MEMCHECK, subject, shape)
    return {}


def counters(subject: Subject, shape: str) -> Iterator[Figures]:
    """Of each launch, in order."""
    output = _run_under("ncu", (*_NCU, _OUR_KERNELS), subject, shape)
    launches: dict[str, Figures] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        launch = launches.setdefault(row["ID"], {"kernel": row["Kernel Name"]})
        launch["grid"] = row.get("Grid Size")
        if name := _METRICS.get(row["Metric Name"]):
            value = row["Metric Value"].replace(",", "")
            launch[name] = None if value == "n/a" else float(value)
    require(launches, f"ncu reports on some kernel:\n{output[-2000:]}")
    yield {"launches": list(launches.values())}


def _run_under(tool: str, flags: Sequence[str], subject: Subject, shape: str) -> str:
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (path := shutil.which(tool) or shutil.which(tool, path=toolkit)):
        raise Skipped(f"{tool} is not on the path or under CUDA_HOME")
    workload = "-m", "rollout_engine.selftest.workload", subject.backend, subject.device, shape
    result = _run([path, *flags, sys.executable, *workload])
    if result.returncode:
        # If it fails on torch's own kernel too, the cause is the machine.
        trivial = f"import torch; torch.ones(1, device={subject.device!r}).item()"
        flags = [flag for flag in flags if flag != _OUR_KERNELS]
        if (control := _run([path, *flags, sys.executable, "-c", trivial])).returncode:
            raise Skipped(f"{tool} does not work here:\n{control.stdout[-1000:]}")
    output = result.stdout
    excerpt = output if len(output) < 6000 else f"{output[:3000]}\n...\n{output[-3000:]}"
    require(not result.returncode, f"the kernels run cleanly under {tool}:\n{excerpt}")
    return output


def _run(command: Sequence[str]) -> "subprocess.CompletedProcess[str]":
    # Torch's pool would hide a read past the end of a tensor. Numbers follow the locale.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "LC_ALL": "C"}
    return subprocess.run(
        command,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
