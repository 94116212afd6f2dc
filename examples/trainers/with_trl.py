"""GRPO with TRL, on a CPU or a GPU: python examples/trainers/with_trl.py"""

from typing import Any

import torch
from datasets import Dataset
from sums import MODEL, problems, reward
from trl import GRPOConfig, GRPOTrainer

from rollout_engine.adapters.trl import use_rollout_engine


def rewards(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [reward(c[0]["content"], a) for c, a in zip(completions, answer, strict=True)]


def make_trainer(model: Any = MODEL, prompts: int = 64, **changes: Any) -> GRPOTrainer:
    """Nothing in here knows of the engine."""
    of_trainer = ("processing_class", "peft_config", "tools", "rollout_func", "eval_dataset")
    parts = {name: changes.pop(name) for name in of_trainer if name in changes}
    settings = {
        "output_dir": "build/with_trl",
        "model_init_kwargs": {"dtype": "float32"} if isinstance(model, str) else None,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": 16,
        "num_generations": 8,
        "max_completion_length": 48,
        "learning_rate": 1e-5,
        "max_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    data = Dataset.from_list(problems(prompts))
    return GRPOTrainer(model, rewards, GRPOConfig(**settings | changes), data, **parts)


if __name__ == "__main__":
    trainer = make_trainer()
    use_rollout_engine(trainer, exact=True)  # every importance ratio in the logs is 1
    trainer.train()
