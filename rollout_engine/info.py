"""What this installation would run on."""

import platform
from importlib import import_module

import rollout_engine
from rollout_engine.host import usable_cores
from rollout_engine.kernels.cpu import describe


def system_info() -> dict[str, str]:
    libraries = ("torch", "transformers", "numpy")
    return {
        "rollout_engine": rollout_engine.__version__,
        "backend": "cpu",
        **describe(),
        "threads": str(usable_cores()),
        "platform": platform.platform(),
        "python": platform.python_version(),
        **{name: str(import_module(name).__version__) for name in libraries},
    }
