"""GRPO with TRL and LoRA on SmolVLM: python examples/trainers/with_trl_vision.py [--exact]

It needs the extras `trl` and `vision`, and peft. The tower is frozen, so each picture is encoded
once, for all epochs and for the trainer's passes too. A step sends the engine only the adapter.
"""

import argparse
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from shapes import problems, reward
from transformers import AutoProcessor, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rollout_engine.adapters.trl import use_rollout_engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RATIO = "sampling/importance_sampling_ratio"


def rewards(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [reward(c[0]["content"], a) for c, a in zip(completions, answer, strict=True)]


def make_trainer(steps: int, pictures: int = 4, **changes: Any) -> GRPOTrainer:
    """A step takes two of the pictures. Nothing in here knows of the engine."""
    settings = {
        "output_dir": "build/with_trl_vision",
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "gradient_checkpointing": False,
        "num_generations": 8,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 8,
        "learning_rate": 2e-4,
        "max_steps": steps,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    # Without splitting, a picture is one tile of 64 tokens.
    processor = AutoProcessor.from_pretrained(MODEL, padding_side="left", do_image_splitting=False)
    return GRPOTrainer(
        MODEL,
        rewards,
        GRPOConfig(**settings | changes),
        Dataset.from_list(problems(pictures)),
        processing_class=processor,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj"),
    )


class PrintSteps(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        if "reward" in (logs := keywords["logs"]):
            print(
                f"step {state.global_step}: reward {logs['reward']:.2f}, importance ratios from "
                f"{logs[f'{RATIO}/min']:.6f} to {logs[f'{RATIO}/max']:.6f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--pictures", type=int, default=4, help="how many to draw")
    parser.add_argument("--exact", action="store_true", help="make every ratio exactly 1")
    arguments = parser.parse_args()

    trainer = make_trainer(arguments.steps, arguments.pictures)
    engine = use_rollout_engine(trainer, exact=arguments.exact)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(PrintSteps())
    trainer.train()
    print(f"pictures that the engine has encoded: {engine.stats().encoded_media}")
