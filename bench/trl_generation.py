"""TRL's generation time in a GRPO step: its default, and through our adapter, in turns."""

import time
from statistics import median
from typing import Any

from sums import problems
from with_trl import make_trainer

from bench import in_turns
from rollout_engine.adapters.trl import use_rollout_engine

ROUNDS = 3


def timed_generation(trainer: Any, batch: list[dict[str, Any]]) -> tuple[float, int]:
    """The seconds and the tokens of one step's rollouts. Ours include the weight sync."""
    prompts = [problem["prompt"] for problem in batch for _ in range(trainer.num_generations)]
    trainer.state.global_step += 1
    start = time.perf_counter()
    _, completions, *_ = trainer._generate(prompts)
    return time.perf_counter() - start, sum(map(len, completions))


def main() -> None:
    sizes = {"per_device_train_batch_size": 32, "max_completion_length": 128}
    trainers = {"default": make_trainer(**sizes), "rollout_engine": make_trainer(**sizes)}
    use_rollout_engine(trainers["rollout_engine"])
    ratios = []
    for index in range(ROUNDS):
        batch, seconds = problems(4 * ROUNDS)[4 * index :][:4], {}
        for name in in_turns(trainers, index):
            seconds[name], tokens = timed_generation(trainers[name], batch)
            print(f"{name:>15}: {seconds[name]:5.1f} s, {tokens} tokens", flush=True)
        ratios.append(seconds["default"] / seconds["rollout_engine"])
    print(f"median speed-up {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
