"""GRPO: the engine samples, transformers learns, and the new weights go back after every step.

python examples/grpo.py                  # SmolLM2-135M-Instruct on word problems
python examples/grpo.py --model small    # a model that it first trains itself, on long sums
"""

import random
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import small_model
import torch
from policy_loss import completion_logprobs, group_loss
from run_log import RunLog
from settings import Settings, parse
from tasks import Problem, draw, reward
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout_engine import Group, RolloutEngine
from rollout_engine.training import Mismatch, mismatch_report


def train(settings: Settings) -> None:
    source = settings.model
    if source == "small":
        source = str(small_model.checkpoint(small_model.RECIPE))
    log = RunLog(settings)
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source).float()
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, weight_decay=0.0, fused=True
    )
    rng = random.Random(settings.seed)
    stream = epochs(draw(settings.task, "training", settings.training_prompts), rng)

    with RolloutEngine.from_model(model, tokenizer, dtype="float32") as engine:
        evaluate(engine, settings, log, step=0)
        for step in range(1, settings.steps + 1):
            problems = list(islice(stream, settings.prompts_per_step))
            keywords = sampling(settings, step, fresh_seed=rng.getrandbits(64))
            picture = settings.timeline if step == 1 else None
            recording = engine.record_timeline() if picture else nullcontext()
            with log.timed("rollout"), recording as timeline:
                groups, rewards = roll_out(engine, problems, settings, **keywords)
            if timeline and picture:
                timeline.save(picture)
            with log.timed("training"):
                gap = learn(model, optimizer, groups, rewards, settings.temperature)
            with log.timed("update"):
                engine.update_weights(model)
            log.write(
                "step",
                step=step,
                **summarise(groups, rewards),
                mean_gap=gap.mean_abs_difference,
                max_gap=gap.max_abs_difference,
            )
            if step % settings.evaluate_every == 0 or step == settings.steps:
                evaluate(engine, settings, log, step)

    if settings.save:
        model.save_pretrained(settings.save)
        tokenizer.save_pretrained(settings.save)


def epochs(problems: list[Problem], rng: random.Random) -> Iterator[Problem]:
    while True:
        yield from rng.sample(problems, len(problems))


def sampling(settings: Settings, step: int, fresh_seed: int) -> dict[str, Any]:
    """A training step's keywords. By default its rollouts owe nothing to earlier ones."""
    keywords = {"n": settings.group_size, "seed": fresh_seed, "lenience": settings.lenience}
    if settings.refresh is not None:
        epoch = (step - 1) * settings.prompts_per_step // settings.training_prompts
        keywords |= {"seed": settings.seed, "epoch": epoch, "refresh": settings.refresh}
    return keywords


def roll_out(
    engine: RolloutEngine, problems: list[Problem], settings: Settings, **keywords: Any
) -> tuple[list[Group], Tensor]:
    """A group for each problem, and the rewards as [problems, n]."""
    groups = engine.generate_groups(
        [problem.prompt for problem in problems],
        max_new_tokens=settings.max_new_tokens,
        temperature=settings.temperature,
        **keywords,
    )
    return groups, rewards_of(problems, groups)


def rewards_of(problems: list[Problem], groups: list[Group]) -> Tensor:
    rewards = [
        [reward(problem, r.text or "", finished=r.finish_reason == "stop") for r in group]
        for problem, group in zip(problems, groups, strict=True)
    ]
    return torch.tensor(rewards)


def learn(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    groups: list[Group],
    rewards: Tensor,
    temperature: float,
) -> Mismatch:
    """One optimiser step. Returns how far the trainer was from the engine before it."""
    tokens = sum(len(rollout.token_ids) for group in groups for rollout in group)
    trainer, sampler = [], []
    for group, group_rewards in zip(groups, rewards, strict=True):
        batch = group.to_tensors()
        # Equal rewards give no gradient: such a group runs forward only, for the comparison.
        with torch.set_grad_enabled(bool(group_rewards.std() > 0)):
            logprobs = completion_logprobs(model, batch, temperature)
        if logprobs.requires_grad:
            (group_loss(logprobs, batch, group_rewards) / tokens).backward()
        real = batch.completion_mask.bool()
        trainer.append(logprobs.detach()[real])
        sampler.append(batch.tempered_logprobs[real])
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return mismatch_report(torch.cat(trainer), torch.cat(sampler))


def evaluate(engine: RolloutEngine, settings: Settings, log: RunLog, step: int) -> None:
    problems = draw(settings.task, settings.evaluate_on, settings.held_out_prompts)
    with log.timed("evaluation"):
        one_seed = {"seed": 0, "refresh": 0}  # on purpose: nothing is learnt from these
        groups, rewards = roll_out(
            engine, problems, settings, n=settings.held_out_samples, **one_seed
        )
    # Over prompts, since the samples of one prompt are not independent of each other.
    error = rewards.mean(1).std().item() / len(problems) ** 0.5
    log.write("evaluation", step=step, **summarise(groups, rewards), standard_error=error)


def summarise(groups: list[Group], rewards: Tensor) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group]
    lengths = [len(rollout.token_ids) for rollout in rollouts]
    return {
        "reward": rewards.mean().item(),
        "mean_length": sum(lengths) / len(rollouts),
        "max_length": max(lengths),
        "cut_off": sum(rollout.finish_reason == "length" for rollout in rollouts) / len(rollouts),
        "reused": sum(rollout.reused_tokens for rollout in rollouts) / sum(lengths),
    }


if __name__ == "__main__":
    train(parse())
