"""What a run is set to: each model's defaults, and the command line."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tasks import Split, Task, digit_sum, word_problem

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    task: Task
    steps: int
    learning_rate: float
    training_prompts: int
    prompts_per_step: int
    group_size: int = 8
    max_new_tokens: int
    temperature: float
    held_out_prompts: int
    held_out_samples: int
    evaluate_every: int
    evaluate_on: Split = "held-out"
    seed: int = 0
    refresh: float | None = None  # if set, all steps have one seed
    lenience: float | None = None
    prune: str | None = None
    detect_at: int
    oversample: float = 1
    fp8: bool = False
    exact: bool = True
    no_drafts: bool = False
    transformers: bool = False
    until: float | None = None
    log: Path | None = None
    save: Path | None = None
    timeline: Path | None = None

    @property
    def dtype(self) -> str:
        return "fp8" if self.fp8 else "float32"


DEFAULTS = {
    SMOLLM2: Settings(
        model=SMOLLM2,
        task=word_problem,
        steps=36,
        learning_rate=1.5e-5,
        training_prompts=48,
        prompts_per_step=4,
        max_new_tokens=96,
        detect_at=12,
        temperature=0.8,
        held_out_prompts=128,
        held_out_samples=2,
        evaluate_every=12,
    ),
    "small": Settings(
        model="small",
        task=digit_sum,
        steps=50,
        learning_rate=1.5e-4,
        training_prompts=256,
        prompts_per_step=16,
        max_new_tokens=192,
        detect_at=20,
        temperature=1.0,
        held_out_prompts=256,
        held_out_samples=2,
        evaluate_every=10,
    ),
}


def parse(arguments: Sequence[str] | None = None) -> Settings:
    parser = argparse.ArgumentParser(
        description="Trains a model on arithmetic with GRPO.", argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("--model", choices=DEFAULTS, default=SMOLLM2, help="default: SmolLM2")
    add("--seed", type=_integer(0), help="of the prompts' order and the rollouts (default: 0)")
    add("--steps", type=_integer(1), help="optimiser steps (default: the model's)")
    add("--refresh", type=_real(0, 1), help="keep one seed, and renew this share in each epoch")
    add("--lenience", type=_real(1e-6, 1e6), help="reuse the last epoch's rollouts; biased")
    add("--prune", choices=("head", "random"), help="end half of each group early")
    add("--oversample", type=_real(1, 3), help="groups in flight for each one trained on")
    add("--fp8", action="store_true", help="quantise the rollouts and the trainer alike")
    add(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="train through the engine's kernels (the default)",
    )
    add("--no-drafts", action="store_true", help="turn speculation off")
    add("--transformers", action="store_true", help="train on transformers' rollouts instead")
    add("--until", type=_real(0, 1), metavar="REWARD", help="stop when an evaluation reaches it")
    add("--evaluate-on", choices=("held-out", "tuning"), help="the split (default: held-out)")
    add("--log", type=_file, metavar="FILE", help="write each step's figures as JSON Lines")
    add("--save", type=_folder, metavar="FOLDER", help="write the trained model")
    add("--timeline", type=_picture, metavar="FILE", help="draw the first step's rollouts (.png)")
    flags = vars(parser.parse_args(arguments))
    of_the_engine = {"refresh", "lenience", "prune", "oversample", "fp8", "exact", "timeline"}
    if "transformers" in flags:
        flags.setdefault("exact", False)
        if given := {name for name in of_the_engine if flags.get(name, False) is not False}:
            parser.error(f"--transformers does not go with --{min(given)}")
    return replace(DEFAULTS[flags["model"]], **flags)


def _integer(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"{text!r} is no integer from {least} to 2^32 - 1")
        return int(text)

    return convert


def _real(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least:g} to {most:g}")
        return float(text)

    return number


# Paths are checked now, so that a mistake does not cost a run.
def _file(text: str) -> Path:
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def _picture(text: str) -> Path:
    if not text.endswith(".png"):
        raise argparse.ArgumentTypeError(f"{text} does not end in .png")
    return _file(text)


def _folder(text: str) -> Path:
    path = Path(text)
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    if not existing.is_dir():
        raise argparse.ArgumentTypeError(f"{existing} is not a folder")
    return path
