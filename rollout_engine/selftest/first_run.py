"""The probe that checks and tunes the kernels when a GPU first meets a model.

`python -m rollout_engine.selftest.first_run BACKEND DEVICE SHAPE` prints the seconds that it takes.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock
from uuid import uuid4

import torch

from rollout_engine.config import EngineConfig
from rollout_engine.errors import CHECK_VARIABLE, KernelError
from rollout_engine.models.spec import ModelSpec
from rollout_engine.selftest import probes
from rollout_engine.selftest.models import shape_spec
from rollout_engine.selftest.subject import Figures, Subject

if TYPE_CHECKING:
    from rollout_engine.kernels.cuda.target import Target

# The worker sets these. Each has the files that would make a run a warm one.
_CACHE_VARIABLES = {"TRITON_CACHE_DIR": "*.cubin", "ROLLOUT_ENGINE_CACHE_DIR": "*.json"}


def probing(wanted: bool) -> AbstractContextManager[object]:
    """Inside it, new engines run the probe and get tuned kernels, or get the canonical ones."""
    return mock.patch.dict(os.environ, {CHECK_VARIABLE: str(int(wanted))})


@contextmanager
def tuned(
    subject: Subject,
    spec: ModelSpec,
    dtype: torch.dtype = torch.bfloat16,
    target: "Target | None" = None,
) -> Iterator[str | None]:
    """Inside it, `target` and new engines have tuned kernels.

    If the probe fails, they have the canonical ones, and it gives the error. The probe may be the
    one that is wrong, and must not hide what the other entries would show.
    """
    fault = None
    if subject.backend == "cuda":
        try:
            _check_and_tune(target or subject.cuda_kernels(dtype).target, spec, dtype)
        except KernelError as error:
            fault = str(error).partition("\n")[0]
    with probing(not fault):
        yield fault


def cold_and_warm(subject: Subject, shape: str) -> Iterator[Figures]:
    """Cold means that nothing has been compiled yet, and warm that a new process starts."""
    folders = {variable: os.environ[variable] for variable in _CACHE_VARIABLES}
    if any(any(Path(folders[name]).rglob(files)) for name, files in _CACHE_VARIABLES.items()):
        # Other entries have run first. Otherwise, they are spared the work that is done here.
        folders = {name: os.path.join(folder, uuid4().hex) for name, folder in folders.items()}
    with mock.patch.dict(os.environ, folders):
        yield {"cold_seconds": _seconds(subject, shape)}
        command = [sys.executable, "-m", __name__, subject.backend, subject.device, shape]
        yield {"warm_seconds": float(subprocess.check_output(command).split()[-1])}


def candidates(subject: Subject, shape: str) -> Iterator[Figures]:
    """Each one's time and a hash of its bits, as the probe finds them."""
    from rollout_engine.worker.tuning.tuner import tune

    target = subject.cuda_kernels(torch.bfloat16).target
    yield asdict(tune(target, EngineConfig(), shape_spec(shape), torch.bfloat16))


def _seconds(subject: Subject, shape: str) -> float:
    target, spec = subject.cuda_kernels(torch.bfloat16).target, shape_spec(shape)
    return probes.seconds(partial(_check_and_tune, target, spec, torch.bfloat16), subject.device)


def _check_and_tune(target: "Target", spec: ModelSpec, dtype: torch.dtype) -> None:
    from rollout_engine.worker.tuning.first_run import check_and_tune  # needs Triton

    with probing(True):
        check_and_tune(target, EngineConfig(), spec, dtype)


if __name__ == "__main__":
    print(_seconds(Subject(*sys.argv[1:3]), sys.argv[3]))
