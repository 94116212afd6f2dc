"""A whole GRPOTrainer step: stock TRL, with the engine, and with the engine in exact mode.

The trainers have the same settings and prompts, and take their steps in turns.
"""

import argparse
import random
from collections import defaultdict
from statistics import median
from time import perf_counter
from typing import Any

from datasets import Dataset
from sums import problems
from transformers import PrinterCallback, TrainerCallback
from with_trl import make_trainer

from bench import in_turns, keep_freed_memory
from rollout_engine.adapters.trl import use_rollout_engine

GROUP_SIZE, NEW_TOKENS = 8, 48
SENTENCES = 21  # with the question and the chat template, they make about 300 tokens
PARTS = ("generation", "weight sync", "forward+backward", "optimiser")

Step = dict[str, float]  # the seconds of each part


class Stopwatch(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.steps: list[Step] = []
        self._seconds: Step = defaultdict(float)
        trainer.add_callback(self)
        self._time(trainer, "_generate", "generation")
        self._time(trainer, "_get_per_token_logps_and_entropies", "forward+backward")
        self._time(trainer.accelerator, "backward", "forward+backward")
        self._time(trainer.accelerator, "clip_grad_norm_", "optimiser")
        if trainer.use_vllm:
            self._time(trainer.vllm_generation, "sync_weights", "weight sync")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._seconds = defaultdict(float, {"whole step": -perf_counter()})

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._seconds["optimiser"] -= perf_counter()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._seconds["optimiser"] += perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        whole = self._seconds["whole step"] + perf_counter()
        step = {part: self._seconds[part] for part in PARTS}
        step["generation"] -= step["weight sync"]  # which happens inside it
        self.steps.append(step | {"the rest": whole - sum(step.values()), "whole step": whole})

    def _time(self, owner: Any, method: str, part: str) -> None:
        untimed = getattr(owner, method)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = perf_counter()
            result = untimed(*arguments, **keywords)
            self._seconds[part] += perf_counter() - start
            return result

        setattr(owner, method, timed)


def long_problems(count: int) -> list[dict[str, Any]]:
    """Each has a story of its own, so that only siblings have much to share."""
    chance, rows = random.Random(0), problems(count)
    for row in rows:
        story = "".join(
            f"Shelf {chance.randrange(10, 100)} holds {chance.randrange(10, 100)} old maps. "
            for _ in range(SENTENCES)
        )
        row["prompt"] = [{"role": "user", "content": story + row["prompt"][0]["content"]}]
    return rows


def trainer_of_one_step(prompts: int, gradient_checkpointing: bool) -> Any:
    """Each `train` counts steps from 0 again, so each begins with a whole weight sync."""
    trainer = make_trainer(
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=prompts,
        num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        gradient_checkpointing=gradient_checkpointing,
        pad_to_multiple_of=None,  # newer versions pad for cuDNN, which would slow only stock TRL
        max_steps=1,
        disable_tqdm=True,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def report(steps: dict[str, list[Step]]) -> None:
    stock = steps["stock TRL"]
    print(f"{'median seconds':<18}" + "".join(f"{name:>12}" for name in steps))
    for part in stock[0]:
        medians = (median(step[part] for step in own) for own in steps.values())
        print(f"{part:<18}" + "".join(f"{seconds:12.2f}" for seconds in medians))
    for name in list(steps)[1:]:
        pairs = zip(stock, steps[name], strict=True)
        gains = [theirs["whole step"] / ours["whole step"] for theirs, ours in pairs]
        print(f"{name}: median speed-up {median(gains):.2f}, {min(gains):.2f} to {max(gains):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1, help="in each step")
    parser.add_argument("--steps", type=int, default=3, help="after one that is left out")
    parser.add_argument("--gradient-checkpointing", action="store_true")
    args = parser.parse_args()
    keep_freed_memory()
    trainers = {
        name: trainer_of_one_step(args.prompts, args.gradient_checkpointing)
        for name in ("stock TRL", "engine", "exact")
    }
    use_rollout_engine(trainers["engine"])
    use_rollout_engine(trainers["exact"], exact=True)
    watches = {name: Stopwatch(trainer) for name, trainer in trainers.items()}
    rows = long_problems(args.prompts * (args.steps + 1))
    for index in range(args.steps + 1):
        for name in in_turns(trainers, index):
            trainer = trainers[name]
            trainer.train_dataset = Dataset.from_list(rows[index * args.prompts :][: args.prompts])
            trainer.train()
            seconds, log = watches[name].steps[-1]["whole step"], trainer.state.log_history[0]
            print(f"{name:>10}: {seconds:5.1f} s, {log['num_tokens']:.0f} tokens", flush=True)
    report({name: watch.steps[1:] for name, watch in watches.items()})


if __name__ == "__main__":
    main()
