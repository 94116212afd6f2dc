"""The engines under test, and the process that each runs in."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench import RANDOM, peers
from bench.peers import BenchError
from bench.workers.protocol import Job

OURS = "rollout_engine"
LABELS = {
    OURS: "rollout_engine",
    "openvino-fp32": "OpenVINO GenAI fp32",
    "openvino-fp16": "OpenVINO GenAI fp16",
    "llamacpp": "llama.cpp f16",
    "transformers": "transformers fp32",
    "transformers-bf16": "transformers bf16",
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


def set_up(engine: str, cache: Path, checkpoint: Path, device: str) -> Setup:
    """Installs the engine and converts the checkpoint for it, where the cache lacks them."""
    if engine in ANY_DEVICE:
        return Setup(Path(sys.executable), ANY_DEVICE[engine], checkpoint, {}, (device,))
    if device != "cpu" or str(checkpoint).startswith(RANDOM):
        raise BenchError(f"{engine} runs only on the CPU, and only on a checkpoint")
    peer, _, weights = engine.partition("-")
    if peer == "openvino":
        model = peers.openvino_model(cache, checkpoint, weights)
    elif peer == "llamacpp":
        model = peers.gguf_model(cache, checkpoint, weights or "f16")
    else:
        model = checkpoint
    return Setup(peers.environment(cache, peer), peer, model, PEER_VARIABLES)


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
        )

    def wait_until_loaded(self) -> dict[str, str]:
        """Returns the versions that the worker runs."""
        return self._reply()

    def run(self, job: Job) -> dict[str, Any]:
        with suppress(BrokenPipeError):  # the missing reply reports it, with the worker's log
            print(json.dumps(asdict(job)), file=self._process.stdin, flush=True)
        return self._reply()

    def close(self) -> None:
        self._process.kill()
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
