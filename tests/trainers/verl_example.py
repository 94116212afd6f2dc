"""Runs verl's own trainer on Ray, through examples/trainers/with_verl.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from isolation import require_isolation

require_isolation()

EXAMPLE = Path(__file__).parents[2] / "examples/trainers/with_verl.py"
OPTION = "+actor_rollout_ref.rollout.engine_kwargs.rollout_engine."
MISMATCH = "training/rollout_probs_diff_max"
TWO_RANKS = (
    "trainer.n_gpus_per_node=2",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4",
    f"{OPTION}threads=1",
)


def train(folder, *overrides, script=EXAMPLE):
    """verl's metrics by step, and what the servers reported after each update."""
    log = folder / "metrics.jsonl"
    command = [sys.executable, script, "trainer.logger=[file]", "data.max_response_length=16"]
    paths = [EXAMPLE.parent, Path(__file__).parents[1] / "on_ray", os.environ.get("PYTHONPATH")]
    variables = {"VERL_FILE_LOGGER_PATH": str(log), "RAY_DEDUP_LOGS": "0"}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    run = subprocess.run(
        [*command, *overrides],
        env=os.environ | variables,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=900,
    )
    (folder / "output.txt").write_text(run.stdout + run.stderr)
    assert run.returncode == 0, run.stderr[-6000:]
    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    steps = [step for step in steps if "actor/grad_norm" in step]  # validation may come first
    reports = [json.loads(text) for text in re.findall(r"rollout_engine: (\{.*\})", run.stdout)]
    print([step.get(MISMATCH) for step in steps], reports[-1])
    assert min(step["actor/grad_norm"] for step in steps) > 0
    return steps, reports
