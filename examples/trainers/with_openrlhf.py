"""GRPO with OpenRLHF, which needs a GPU: python examples/trainers/with_openrlhf.py [its flags]"""

import json
import sys
import tempfile
from pathlib import Path

import sums

from rollout_engine.adapters.openrlhf.launcher import launch

GRPO = """
    --actor.num_nodes 1 --actor.num_gpus_per_node 1 --ref.num_nodes 1 --ref.num_gpus_per_node 1
    --vllm.num_engines 1 --vllm.gpu_memory_utilization 0.4
    --algo.advantage.estimator group_norm --algo.advantage.is_correction_level token
    --algo.kl.init_coef 0
    --rollout.batch_size 4 --rollout.n_samples_per_prompt 4 --rollout.max_new_tokens 32
    --train.batch_size 16 --train.micro_batch_size 4
    --data.max_len 128 --data.input_key prompt --data.label_key answer --data.apply_chat_template
    --ckpt.output_dir build/with_openrlhf
"""
ON_ONE_GPU = "--train.colocate_all --vllm.enable_sleep --ds.enable_sleep"


def main(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "sums.jsonl")
        data.write_text("\n".join(map(json.dumps, sums.problems(16))))
        launch(
            [
                *GRPO.split(),
                *ON_ONE_GPU.split(),
                *("--actor.model_name_or_path", sums.MODEL),
                *("--reward.remote_url", sums.__file__),
                *("--data.prompt_dataset", str(data)),
                *flags,
            ]
        )


if __name__ == "__main__":
    main(sys.argv[1:])
