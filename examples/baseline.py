"""A step's rollouts from one batched `generate` of transformers, as a plain loop makes them."""

from typing import Any

import torch
from tasks import Problem
from torch import Tensor

from rollout_engine import Group, Rollout


@torch.no_grad()
def generate_groups(
    model: Any, tokenizer: Any, problems: list[Problem], keywords: dict[str, Any], version: int
) -> list[Group]:
    n, seed, end = keywords["n"], keywords["seed"], model.generation_config.eos_token_id
    prompts = [_encode(tokenizer, problem) for problem in problems]
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    torch.manual_seed(seed)
    output = model.generate(
        **batch.to(model.device),
        do_sample=True,
        num_return_sequences=n,
        max_new_tokens=keywords["max_new_tokens"],
        temperature=keywords["temperature"],
        top_k=0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    tokens = output.sequences[:, batch["input_ids"].shape[1] :]
    steps = zip(output.scores, tokens.T, strict=True)
    logprobs = torch.cat([s.log_softmax(1).gather(1, ids[:, None]) for s, ids in steps], dim=1)

    def rollout(index: int, ids: list[int], values: Tensor) -> Rollout:
        length = ids.index(end) + 1 if end in ids else len(ids)
        sampled = values[:length].tolist()
        return Rollout(
            token_ids=ids[:length],
            logprobs=sampled,
            raw_logprobs=[torch.nan] * length,  # the loss does not need them
            tempered_logprobs=sampled,
            versions=[version] * length,
            text=tokenizer.decode(ids[:length], skip_special_tokens=True),
            finish_reason="stop" if end in ids else "length",
            index=index % n,
        )

    rollouts = list(map(rollout, range(len(tokens)), tokens.tolist(), logprobs))
    return [
        Group(
            prompt_ids=ids,
            seed=seed,
            rollouts=rollouts[i * n : (i + 1) * n],
            data=problem,
            temperature=keywords["temperature"],
        )
        for i, (ids, problem) in enumerate(zip(prompts, problems, strict=True))
    ]


def _encode(tokenizer: Any, problem: Problem) -> list[int]:
    if isinstance(problem.prompt, str):
        return list(tokenizer(problem.prompt)["input_ids"])
    chat = tokenizer.apply_chat_template(
        problem.prompt, add_generation_prompt=True, return_dict=True
    )
    return list(chat["input_ids"])
