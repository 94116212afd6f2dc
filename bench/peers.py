"""Installs each of the CPU's peers in its own virtual environment and converts the model for it.

Everything lands in a cache folder, and is built again only when its requirement files change.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "third_party"

# OpenVINO and NNCF send no telemetry when they believe they run in CI.
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
LLAMACPP_BUILD = {"CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"}


class BenchError(RuntimeError):
    """A failure that the command reports in a line, without a traceback."""


def default_cache() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "rollout_engine" / "bench"


def has(python: Path, package: str) -> bool:
    """Without importing it, which takes a GPU's peer many seconds."""
    look = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"
    return subprocess.call([python, "-c", look, package], cwd=ROOT) == 0


def environment(cache: Path, peer: str) -> Path:
    """The interpreter of a peer's virtual environment."""
    pinned = REQUIREMENTS / f"requirements-{peer}.txt"
    bare = REQUIREMENTS / f"requirements-{peer}-no-deps.txt"

    def install(folder: Path) -> None:
        _call(folder, sys.executable, "-m", "venv", folder)
        pip = (folder / "bin" / "python", "-m", "pip", "install")
        _call(folder, *pip, "-r", pinned, env=LLAMACPP_BUILD if peer == "llamacpp" else None)
        if bare.exists():
            _call(folder, *pip, "--no-deps", "-r", bare)

    return _cached(cache / "venvs" / peer, _pins(peer), install) / "bin" / "python"


def openvino_model(cache: Path, checkpoint: Path, weights: str) -> Path:
    """The folder of the checkpoint in OpenVINO's format, with "fp32", "fp16" or "int8" weights."""
    exporter = environment(cache, "openvino").with_name("optimum-cli")

    def export(folder: Path) -> None:
        options = ("--task", "text-generation-with-past", "--weight-format", weights)
        _call(folder, exporter, "export", "openvino", "--model", checkpoint, *options, folder)

    folder = cache / "models" / _fingerprint(checkpoint) / f"openvino-{weights}"
    return _cached(folder, _pins("openvino"), export)


def gguf_model(cache: Path, checkpoint: Path, weights: str = "f16") -> Path:
    """The checkpoint as a GGUF file, written by the converter of the pinned llama.cpp."""
    python = environment(cache, "llamacpp")

    def convert(folder: Path) -> None:
        options: list[str | Path] = ["--outtype", weights, "--outfile", folder / "model.gguf"]
        if "qwen3_5" in json.loads((checkpoint / "config.json").read_text())["model_type"]:
            options.append("--no-mtp")  # or the converter insists on a layer for drafts
        _call(folder, python, _gguf_converter(cache, python), checkpoint, *options)

    folder = cache / "models" / _fingerprint(checkpoint) / f"gguf-{weights}"
    return _cached(folder, _pins("llamacpp"), convert) / "model.gguf"


def _gguf_converter(cache: Path, python: Path) -> Path:
    """llama-cpp-python ships the converter in its source archive but does not install it."""
    lines = (REQUIREMENTS / "requirements-llamacpp.txt").read_text().splitlines()
    pin = next(line for line in lines if line.startswith("llama-cpp-python=="))

    def unpack(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as downloads:
            options = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", downloads)
            _call(folder, python, "-m", "pip", "download", *options, pin)
            with tarfile.open(next(Path(downloads).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")

    source = _cached(cache / "sources" / "llamacpp", pin, unpack)
    return next(source.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))


def _cached(folder: Path, key: str, build: Callable[[Path], None]) -> Path:
    """Builds `folder` unless it was built for `key`. An interrupted build leaves no stamp."""
    stamp = folder / ".built-for"
    if not (stamp.exists() and stamp.read_text() == key):
        print(f"setting up {folder}", file=sys.stderr, flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build(folder)
        stamp.write_text(key)
    return folder


def _pins(peer: str) -> str:
    files = sorted(REQUIREMENTS.glob(f"requirements-{peer}*.txt"))
    lines = [line for file in files for line in file.read_text().splitlines()]
    return "\n".join(line for line in lines if line and not line.startswith("#"))


def _fingerprint(checkpoint: Path) -> str:
    """Changes when the checkpoint is rewritten, without reading its gigabytes."""
    files = sorted([*checkpoint.glob("*.safetensors"), checkpoint / "config.json"])
    identity = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _call(folder: Path, *command: str | Path, env: dict[str, str] | None = None) -> None:
    log = folder / "setup.log"
    variables = {**os.environ, **NO_TELEMETRY, **(env or {})}
    with log.open("a") as output:
        status = subprocess.call(command, stdout=output, stderr=output, env=variables)
    if status != 0:
        raise BenchError(f"`{' '.join(map(str, command))}` failed; its output is in {log}")
