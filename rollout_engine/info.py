"""What this installation would run on."""

import platform
from importlib import import_module, metadata

import torch

import rollout_engine
from rollout_engine.config import EngineConfig
from rollout_engine.host import usable_cores
from rollout_engine.kernels.cpu import describe
from rollout_engine.worker.backends import choose_backend
from rollout_engine.worker.tuning.driver import driver_version


def system_info() -> dict[str, str]:
    libraries = ("torch", "transformers", "numpy")
    backend, device = choose_backend(EngineConfig())
    gpu = {}
    if backend == "cuda":
        gpu = {"gpu": torch.cuda.get_device_name(device), "driver": driver_version()}
    return {
        "rollout_engine": rollout_engine.__version__,
        "backend": backend,
        **gpu,
        **describe(),
        "threads": str(usable_cores()),
        "platform": platform.platform(),
        "python": platform.python_version(),
        **{name: str(import_module(name).__version__) for name in libraries},
        **{name: _version(name) for name in ("triton", "cuda-bindings", "flashinfer-python")},
    }


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
