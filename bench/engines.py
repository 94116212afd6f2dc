"""The engines under test, and the process that each runs in."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench import RANDOM, peers
from bench.gpu_share import GpuShare, visible_alone
from bench.peers import BenchError
from bench.workers.protocol import Job

OURS, OURS_IN_INT8 = "rollout_engine", "rollout_engine-int8"
QUANTISED = (OURS_IN_INT8, "openvino-int8", "llamacpp-q8_0")
LABELS = {
    OURS: "rollout_engine",
    "openvino-fp32": "OpenVINO GenAI fp32",
    "openvino-fp16": "OpenVINO GenAI fp16",
    "llamacpp": "llama.cpp f16",
    OURS_IN_INT8: "rollout_engine int8",
    "openvino-int8": "OpenVINO GenAI int8",
    "llamacpp-q8_0": "llama.cpp q8_0",
    "transformers": "transformers fp32",
    "transformers-bf16": "transformers bf16",
    "vllm": "vLLM",
    "vllm-invariant": "vLLM batch-invariant",
    "sglang": "SGLang",
    "sglang-invariant": "SGLang deterministic",
}
# These run on a GPU, where the user has installed them: each one's package, and its mode.
GPU_PEERS = {
    "vllm": ("vllm", "default"),
    "vllm-invariant": ("vllm", "invariant"),
    "sglang": ("sglang", "default"),
    "sglang-invariant": ("sglang", "invariant"),
}
# These take a device and random weights, and run in this environment, whose torch has the GPU.
ANY_DEVICE = {OURS: "ours", "transformers-bf16": "transformers_bf16"}
# Has malloc ask for huge pages, worth about a tenth to the peers where memory is the limit.
# Our engine runs without it, as its users get it.
PEER_VARIABLES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass(frozen=True)
class Setup:
    python: Path
    module: str  # under bench.workers
    model: Path
    variables: dict[str, str]
    arguments: tuple[str, ...] = ()


def set_up_on_cpu(engine: str, cache: Path, checkpoint: Path) -> Setup:
    """Installs the engine and converts the checkpoint for it, where the cache lacks them."""
    if engine in ANY_DEVICE:
        return Setup(Path(sys.executable), ANY_DEVICE[engine], checkpoint, {}, ("cpu",))
    if engine == OURS_IN_INT8:  # with the 16-bit cache that llama.cpp has too
        return Setup(Path(sys.executable), "ours", checkpoint, {}, ("cpu", "int8", "float16"))
    if str(checkpoint).startswith(RANDOM):
        raise BenchError(f"{engine} runs only on a checkpoint")
    peer, _, weights = engine.partition("-")
    if peer == "openvino":
        model = peers.openvino_model(cache, checkpoint, weights)
    elif peer == "llamacpp":
        model = peers.gguf_model(cache, checkpoint, weights or "f16")
    else:
        model = checkpoint
    arguments = ("defaults",) if engine == "openvino-int8" else ()
    return Setup(peers.environment(cache, peer), peer, model, PEER_VARIABLES, arguments)


def set_up_on_gpu(
    engine: str, pythons: Mapping[str, Path], checkpoint: Path, device: str, share: GpuShare
) -> Setup:
    """Every engine has bf16 weights and a bf16 cache. `pythons` has each package's interpreter."""
    if engine in ANY_DEVICE:
        options = ("bfloat16", "bfloat16", str(share.cache_tokens)) if engine == OURS else ()
        return Setup(Path(sys.executable), ANY_DEVICE[engine], checkpoint, {}, (device, *options))
    package, mode = GPU_PEERS[engine]
    python = pythons[package]
    variables = {
        "CUDA_VISIBLE_DEVICES": visible_alone(device),
        # They build kernels with programs of their own environment, such as ninja.
        "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()]),
    }
    arguments = (mode, str(share.cache_tokens), str(share.token_bytes))
    return Setup(python, package, checkpoint, variables, arguments)


def without_missing(engines: Iterable[str], pythons: Mapping[str, Path]) -> list[str]:
    """Leaves out the GPU's peers that are not installed, with a line for each package."""
    packages = {engine: GPU_PEERS[engine][0] if engine in GPU_PEERS else "" for engine in engines}
    missing = [p for p in pythons if p in packages.values() and not peers.has(pythons[p], p)]
    for package in missing:
        print(
            f"skipping {LABELS[package]}: {pythons[package]} has no {package}; "
            f"--{package}-python names another interpreter",
            file=sys.stderr,
        )
    return [engine for engine, package in packages.items() if package not in missing]


class WorkerProcess:
    """A loaded engine. Between jobs it blocks on its pipe, and so leaves the cores to others."""

    def __init__(self, setup: Setup, threads: int) -> None:
        self._module = setup.module
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        variables = {**setup.variables, "OMP_NUM_THREADS": str(threads)}
        arguments = (setup.module, str(setup.model), str(threads), *setup.arguments)
        self._process = subprocess.Popen(
            [setup.python, "-m", "bench.workers", *arguments],
            cwd=peers.ROOT,
            env={**os.environ, **peers.NO_TELEMETRY, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,  # so that `close` reaches the processes that it starts
        )

    def wait_until_loaded(self) -> dict[str, str]:
        """Returns the versions that the worker runs."""
        return self._reply()

    def run(self, job: Job) -> dict[str, Any]:
        with suppress(BrokenPipeError):  # the missing reply reports it, with the worker's log
            print(json.dumps(asdict(job)), file=self._process.stdin, flush=True)
        return self._reply()

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._log.close()

    def _reply(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        status = self._process.wait()
        self._log.seek(0)
        ending = "".join(self._log.readlines()[-20:])
        raise BenchError(f"the {self._module} worker exited with status {status}:\n{ending}")
