"""What the engines need to know of an OpenRLHF run, and OpenRLHF does not pass to them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout_engine import ArgumentError
from rollout_engine.adapters.settings import Settings

Sampling = tuple[float, int]  # a temperature, and the samples for each prompt


@dataclass(frozen=True)
class TrainingRun:
    dtype: str  # that the trainer computes in
    max_len: int
    resumed_step: int  # 0 for a new run
    training: Sampling
    evaluation: Sampling | None  # nothing else tells its requests from those of training
    peft_config: dict[str, Any] | None  # with LoRA, whose factors are then all that is sent
    max_images: int  # of a prompt

    @classmethod
    def from_arguments(cls, args: Any) -> "TrainingRun":
        training = args.rollout.temperature, args.rollout.n_samples_per_prompt
        evaluation = args.eval.temperature, args.eval.n_samples_per_prompt
        return cls(
            dtype={"bf16": "bfloat16", "fp16": "float16"}[args.ds.param_dtype],
            max_len=args.data.max_len,
            resumed_step=_resumed_step(args),
            training=training,
            evaluation=evaluation if args.eval.dataset else None,
            peft_config={"lora_alpha": args.ds.lora.alpha} if args.ds.lora.rank else None,
            max_images=args.data.max_images_per_prompt,
        )

    def is_evaluation(self, sampling: Sampling) -> bool:
        return sampling == self.evaluation != self.training

    def check(self, settings: Settings) -> None:
        context = settings.config.max_model_len
        if context is not None and context < self.max_len:
            raise ArgumentError(
                f"--rollout_engine.max_model_len ({context}) is less than --data.max_len "
                f"({self.max_len}), so responses would be cut short. Set only the latter"
            )
        if settings.lenience is not None and self.evaluation == self.training:
            raise ArgumentError(
                "--rollout_engine.lenience would bias the evaluation, whose requests look like "
                "those of training. Give --eval.temperature or --eval.n_samples_per_prompt "
                "another value than training has"
            )


def _resumed_step(args: Any) -> int:
    """From the tag of the checkpoint that DeepSpeed will load."""
    folder = Path(args.ckpt.path, "_actor")
    if not (args.ckpt.load_enable and folder.exists()):
        return 0
    latest = folder / ("latest_universal" if args.ds.use_universal_ckpt else "latest")
    if latest.is_file() and (step := re.search(r"global_step(\d+)", latest.read_text())):
        return int(step[1])
    raise ArgumentError(
        f"--ckpt.load_enable resumes from {folder}, but {latest} does not name a checkpoint such "
        "as global_step10. Without the step, the run would draw the noise of its first steps again"
    )
