"""GRPO with verl, on a CPU or a GPU: python examples/trainers/with_verl.py [verl's overrides]"""

import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import sums
import torch
from datasets import Dataset
from huggingface_hub import snapshot_download

from rollout_engine.distributed.ray_cluster import start_ray

GRPO = """
    actor_rollout_ref.rollout.name=rollout_engine
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
    actor_rollout_ref.rollout.n=4
    actor_rollout_ref.rollout.disable_log_stats=False
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8
    actor_rollout_ref.rollout.agent.num_workers=1
    actor_rollout_ref.model.use_remove_padding=False
    actor_rollout_ref.model.enable_gradient_checkpointing=False
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.actor.strategy=fsdp2
    actor_rollout_ref.actor.optim.lr=1e-5
    actor_rollout_ref.actor.ppo_mini_batch_size=2
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8
    algorithm.adv_estimator=grpo
    data.train_batch_size=2 data.max_prompt_length=96 data.max_response_length=32
    data.dataloader_num_workers=0
    reward.num_workers=1
    trainer.n_gpus_per_node=1 trainer.logger=[console] trainer.total_training_steps=3
    trainer.val_before_train=False trainer.resume_mode=disable
"""
ON_A_CPU = """
    trainer.device=cpu
    +actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32
    actor_rollout_ref.actor.use_torch_compile=False
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=False
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
"""


def write_data(path: Path) -> None:
    rows = [
        {
            "prompt": problem["prompt"],
            "data_source": "sums",
            "reward_model": {"style": "rule", "ground_truth": problem["answer"]},
        }
        for problem in sums.problems(64)
    ]
    Dataset.from_list(rows).to_parquet(path)


def main(overrides: list[str]) -> None:
    settings = GRPO.split()
    resources: dict[str, Any] = {}
    if not torch.cuda.is_available():
        os.environ["VERL_PLATFORM"] = "cpu"
        settings += ON_A_CPU.split()
        resources = {"num_cpus": 32, "num_gpus": 4}  # only what verl's actors reserve
    os.environ["TRANSFER_QUEUE_ENABLE"] = "1"
    start_ray("local", **resources)  # or verl starts one, which probes the clouds' metadata servers
    with tempfile.TemporaryDirectory() as folder:
        write_data(data := Path(folder, "sums.parquet"))
        model = snapshot_download(sums.MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
        sys.argv[1:] = [
            *settings,
            f"actor_rollout_ref.model.path={model}",
            f"data.train_files={data}",
            f"data.val_files={data}",
            f"reward.custom_reward_function.path={sums.__file__}",
            f"hydra.run.dir={folder}",
            *overrides,
        ]
        runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1:])
