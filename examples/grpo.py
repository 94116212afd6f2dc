"""GRPO: the engine samples, the model learns in exact mode, and the new weights go back.

python examples/grpo.py                  # SmolLM2-135M-Instruct on word problems
python examples/grpo.py --model small    # a model that it first trains itself, on long sums
"""

import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import baseline
import small_model
import torch
from figures import head_figures, summarise
from policy_loss import completion_logprobs, group_loss
from run_log import RunLog
from settings import Settings, parse
from tasks import Problem, draw, reward
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout_engine import Group, GroupTensors, Pruner, RolloutEngine
from rollout_engine.training import (
    Mismatch,
    convert_to_fp8,
    exact_logprobs,
    group_advantages,
    mismatch_report,
    survival_weights,
)


def train(settings: Settings) -> None:
    source = settings.model
    if source == "small":
        source = str(small_model.checkpoint(small_model.RECIPE))
    log = RunLog(settings)
    tokenizer = AutoTokenizer.from_pretrained(source)
    device = "cuda" if torch.cuda.is_available() else "cpu"  # as the engine chooses
    model: Any = AutoModelForCausalLM.from_pretrained(source).float()
    model.to(device)
    logprobs_of = exact_logprobs if settings.exact else completion_logprobs
    if settings.fp8 and not settings.exact:
        convert_to_fp8(model)
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, weight_decay=0.0, fused=True
    )
    rng = random.Random(settings.seed)
    stream = epochs(draw(settings.task, "training", settings.training_prompts), rng)

    pruner = None
    if settings.prune:
        steering = 2 if settings.prune == "head" else 0
        pruner = Pruner(settings.detect_at, keep=0.5, warmup_steps=10, steering=steering)

    options = {"dtype": settings.dtype, "speculation": "off" if settings.no_drafts else "auto"}
    with RolloutEngine.from_model(model, tokenizer, **options) as engine:
        evaluate(engine, settings, pruner, log, step=0)
        for step in range(1, settings.steps + 1):
            in_flight = round(settings.oversample * settings.prompts_per_step)
            problems = list(islice(stream, in_flight - engine.pending))
            keywords = sampling(settings, step, fresh_seed=rng.getrandbits(64))
            picture = settings.timeline if step == 1 else None
            recording = engine.record_timeline() if picture else nullcontext()
            with log.timed("rollout"), recording as timeline:
                if settings.transformers:
                    groups = baseline.generate_groups(
                        model, tokenizer, problems, keywords, step - 1
                    )
                else:
                    prompts, wanted = [p.prompt for p in problems], settings.prompts_per_step
                    groups = engine.collect(
                        prompts, wanted, data=problems, pruner=pruner, **keywords
                    )
                rewards = rewards_of([group.data for group in groups], groups)
            if timeline and picture:
                timeline.save(picture)
            figures = summarise(groups, rewards, engine.version)
            with log.timed("training"):
                gap = learn(model, optimizer, groups, rewards, logprobs_of)
                if pruner:
                    pruner.observe(groups, rewards)
            with log.timed("update"):
                engine.update_weights(model)
            gaps = {"mean_gap": gap.mean_abs_difference, "max_gap": gap.max_abs_difference}
            log.write("step", step=step, **figures, **gaps)
            if step % settings.evaluate_every == 0 or step == settings.steps:
                held_out = evaluate(engine, settings, pruner, log, step)
                if settings.until is not None and held_out >= settings.until:
                    break

    if settings.save:
        model.save_pretrained(settings.save)
        tokenizer.save_pretrained(settings.save)


def epochs(problems: list[Problem], rng: random.Random) -> Iterator[Problem]:
    while True:
        yield from rng.sample(problems, len(problems))


def sampling(settings: Settings, step: int, fresh_seed: int) -> dict[str, Any]:
    """A training step's keywords. By default its rollouts owe nothing to earlier ones."""
    keywords = {"n": settings.group_size, "seed": fresh_seed, "lenience": settings.lenience}
    keywords |= {"max_new_tokens": settings.max_new_tokens, "temperature": settings.temperature}
    if settings.refresh is not None:
        epoch = (step - 1) * settings.prompts_per_step // settings.training_prompts
        keywords |= {"seed": settings.seed, "epoch": epoch, "refresh": settings.refresh}
    return keywords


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
    logprobs_of: Callable[[nn.Module, GroupTensors], Tensor] = exact_logprobs,
) -> Mismatch:
    """One optimiser step. Returns how far the trainer was from the engine before it."""
    tokens = sum(len(r.token_ids) / r.survival_probability for g in groups for r in g.survivors())
    device, trainer, sampler = next(model.parameters()).device, [], []
    for group, group_rewards in zip(groups, rewards, strict=True):
        weights, batch = survival_weights(group), group.survivors().to_tensors().to(device)
        advantages = (weights * group_advantages(group, group_rewards))[weights > 0].to(device)
        # Equal rewards give no gradient: such a group runs forward only, for the comparison.
        with torch.set_grad_enabled(bool(advantages.any())):
            logprobs = logprobs_of(model, batch)
        if logprobs.requires_grad:
            (group_loss(logprobs, batch, advantages) / tokens).backward()
        real = batch.completion_mask.bool()
        trainer.append(logprobs.detach()[real])
        sampler.append(batch.tempered_logprobs[real])
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return mismatch_report(torch.cat(trainer), torch.cat(sampler))


def evaluate(
    engine: RolloutEngine, settings: Settings, pruner: Pruner | None, log: RunLog, step: int
) -> float:
    problems = draw(settings.task, settings.evaluate_on, settings.held_out_prompts)
    with log.timed("evaluation"):
        groups = engine.generate_groups(
            [problem.prompt for problem in problems],
            n=settings.held_out_samples,
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            pruner=pruner and pruner.scoring_only(),
            seed=0,
            refresh=0,  # one seed on purpose: nothing is learnt from these
        )
        rewards = rewards_of(problems, groups)
    # Over prompts, since the samples of one prompt are not independent of each other.
    error = rewards.mean(1).std().item() / len(problems) ** 0.5
    figures = summarise(groups, rewards, engine.version) | head_figures(groups, rewards)
    log.write("evaluation", step=step, **figures, standard_error=error)
    return figures["reward"]


if __name__ == "__main__":
    train(parse())
