"""The stand-in for vLLM serves OpenRLHF, and hides no installed vLLM from anybody else."""

import subprocess
import sys

import pytest

SCRIPT = """
from rollout_engine.adapters.openrlhf import stand_in
stand_in.install()
stand_in.install()
import vllm
from openrlhf import trainer
print(trainer.SamplingParams is stand_in.SamplingParams, trainer.late(), hasattr(vllm, "LLM"))
"""
TRAINER = """
from vllm import SamplingParams
def late():
    from vllm.distributed.utils import StatelessProcessGroup
    return StatelessProcessGroup.__module__.startswith("rollout_engine")
"""


@pytest.mark.parametrize("installed", [False, True])
def test_only_openrlhf_gets_it_if_vllm_is_installed(tmp_path, installed):
    (tmp_path / "openrlhf").mkdir()
    (tmp_path / "openrlhf/__init__.py").touch()
    (tmp_path / "openrlhf/trainer.py").write_text(TRAINER)
    if installed:
        (tmp_path / "vllm.py").write_text("LLM = SamplingParams = object")
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout.split() == ["True", "True", str(installed)], run.stderr
