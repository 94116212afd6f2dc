"""The task of the trainers' examples. verl and OpenRLHF load the reward from this file's path."""

import random
import re
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def problems(count: int) -> list[dict[str, Any]]:
    pairs = random.Random(0).sample([(a, b) for a in range(2, 40) for b in range(2, 40)], count)
    story = "Mia has {} books and buys {} more. How many books does she have now?"
    return [
        {"prompt": [{"role": "user", "content": story.format(a, b)}], "answer": str(a + b)}
        for a, b in pairs
    ]


def reward(completion: str, answer: str) -> float:
    """1 if the last number is the answer, less a little for each character."""
    return (re.findall(r"\d+", completion)[-1:] == [answer]) - len(completion) / 1000


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    """verl's form."""
    return reward(solution_str, ground_truth)


def reward_func(queries: list[str], prompts: list[str], labels: list[str]) -> dict[str, Any]:
    """OpenRLHF's form. It passes one sample at a time."""
    score = reward(queries[0].removeprefix(prompts[0]), labels[0])
    return {"rewards": score, "scores": score}
