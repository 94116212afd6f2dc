"""GRPO over several turns: a small model learns to work a chain of sums with a calculator.

It first imitates demonstrations that often guess or slip. The reward is 1 for the right answer.
"""

import argparse
import random
from statistics import fmean
from typing import Any

import torch
from calculator_task import TOOLS, Message, Recipe, calculate, chain, imitating_model, new_tokenizer
from policy_loss import group_loss
from tasks import Problem, draw

from rollout_engine import Chat, ConversationGroups, RolloutEngine
from rollout_engine.training import exact_logprobs, group_advantages

PROMPTS_PER_STEP, GROUP_SIZE, LEARNING_RATE = 8, 8, 3e-4
HELD_OUT_PROMPTS, EVALUATE_EVERY = 256, 10


def respond(chat: Chat) -> list[Message]:
    """A result for each call. A reply without one is the answer, and ends the conversation."""
    return [
        {"role": "tool", "content": calculate(call["function"]["arguments"]["expression"])}
        for call in chat[-1].get("tool_calls", [])
    ]


def play(
    engine: RolloutEngine, problems: list[Problem], **sampling: Any
) -> tuple[ConversationGroups, list[list[float]]]:
    """The conversations, and their rewards."""
    prompts = [problem.prompt for problem in problems]
    groups = engine.generate_conversations(
        prompts, respond, tools=TOOLS, max_turns=5, max_new_tokens=12, **sampling
    )
    rewards = [
        [float(each.messages[-1]["content"] == f"={problem.answer}") for each in group]
        for problem, group in zip(problems, groups, strict=True)
    ]
    return groups, rewards


def evaluate(engine: RolloutEngine, problems: list[Problem]) -> float:
    groups, rewards = play(engine, problems, seed=0, refresh=0)
    reward = fmean(each for [each] in rewards)
    turns = fmean(len(each.turns) for [each] in groups)
    print(f"step {engine.version:3}: held-out reward {reward:.3f} in {turns:.2f} turns", flush=True)
    return reward


def train(steps: int, seed: int, recipe: Recipe) -> list[float]:
    """Returns the held-out rewards."""
    tokenizer, rng = new_tokenizer(), random.Random(seed)
    demonstrated = draw(chain, "supervised", recipe.steps * recipe.batch_size)
    model = imitating_model(tokenizer, demonstrated, recipe, seed)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.0)
    training = draw(chain, "training", steps * PROMPTS_PER_STEP)
    held_out = draw(chain, "held-out", HELD_OUT_PROMPTS)

    with RolloutEngine.from_model(model, tokenizer, device="cpu") as engine:
        curve = [evaluate(engine, held_out)]
        for step in range(1, steps + 1):
            problems = training[step - 1 :: steps]
            groups, rewards = play(engine, problems, n=GROUP_SIZE, seed=rng.getrandbits(64))
            batch = groups.to_tensors()
            advantages = torch.cat(list(map(group_advantages, groups, rewards)))
            # Like the batch's own, they are 0 for the tool's tokens, which so get no gradient.
            logprobs = exact_logprobs(model, batch)
            assert torch.equal(logprobs, batch.tempered_logprobs)
            (group_loss(logprobs, batch, advantages) / batch["loss_mask"].sum()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            engine.update_weights(model)
            if step % EVALUATE_EVERY == 0 or step == steps:
                curve.append(evaluate(engine, held_out))
        [[sample]], _ = play(engine, held_out[:1], temperature=0)
        print(tokenizer.apply_chat_template(sample.messages, tokenize=False))
    return curve


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train(arguments.steps, arguments.seed, Recipe())
