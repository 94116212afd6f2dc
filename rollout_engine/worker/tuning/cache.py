"""Keeps the choices of a run that passed, in a file for each GPU and each shape of model.

A file is written whole and never edited, so processes need no lock. Two that write the same one
have both found valid choices.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import triton

from rollout_engine import kernels
from rollout_engine.files import replacement
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.worker.tuning.driver import driver_version

FOLDER_VARIABLE = "ROLLOUT_ENGINE_CACHE_DIR"
FORMAT_VERSION = 1

# RuntimeError is for a user without a home, and for JSON that is nested too deeply.
_UNUSABLE = (OSError, ValueError, RuntimeError)


def key_for(target: Target, model: str) -> dict[str, str]:
    """All that a result depends on."""
    on_gpu = target.device.type == "cuda"
    return {
        "gpu": torch.cuda.get_device_name(target.device) if on_gpu else "interpreter",
        "capability": "{}.{}".format(*target.capability),
        "multiprocessors": str(target.multiprocessors),
        "driver": driver_version(),
        "cuda": _cuda_version() if on_gpu else "none",
        "triton": triton.__version__,
        "torch": str(torch.__version__),
        "source": _source_digest(),
        "model": model,
    }


def load(key: Mapping[str, str]) -> dict[str, str] | None:
    """None if the file is missing, damaged, of another version or about something else."""
    with suppress(*_UNUSABLE):
        match json.loads(_path(key).read_bytes()):
            case {"choices": dict(choices)} as stored if stored == _contents(key, choices):
                return choices
    return None


def store(key: Mapping[str, str], choices: Mapping[str, str]) -> None:
    """Where nothing can be written, the next process runs the probes again."""
    with suppress(*_UNUSABLE):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacement(path) as file:
            file.write(json.dumps(_contents(key, choices), indent=1).encode())


def _contents(key: Mapping[str, str], choices: Mapping[str, str]) -> dict[str, object]:
    """With a checksum, since one changed digit could name a candidate that was dropped."""
    fields = {"format_version": FORMAT_VERSION, "key": dict(key), "choices": dict(choices)}
    return fields | {"checksum": _digest(fields)}


def _path(key: Mapping[str, str]) -> Path:
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rollout_engine")
    return Path(folder).expanduser() / "tuning" / f"{_digest(key)}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@cache
def _source_digest() -> str:
    """Of the kernels and of the probes."""
    folders = (Path(kernels.__file__).parent, Path(__file__).parent)
    files = (path for folder in folders for path in sorted(folder.rglob("*.py")))
    return _digest([path.read_text(encoding="utf-8") for path in files])


def _cuda_version() -> str:
    """The newest that the driver supports."""
    from cuda.bindings import driver

    return str(driver.cuDriverGetVersion()[1])
