"""Conversations as a loop of plain calls makes them, on the chat template of tiny.py."""

import random
import time

from chats import user
from tiny import EOS

PROMPTS = [[user("Hi")], [user("What is the sum of twelve and thirty?")], [user("Hi")]]
PER_TOKEN = ("logprobs", "raw_logprobs", "tempered_logprobs")
# A random model then ends a turn after a few tokens, at times with its first.
SAMPLING = {"n": 3, "seed": 5, "max_new_tokens": 14, "logit_bias": {EOS: 4.0}, "temperature": 0.9}


def tool_text(index, turn):
    return None if turn > 1 + index % 3 else "result " * (index % 4) + str(turn)


def respond(chat):
    text = tool_text(chat.rollout_index, len(chat.turns))
    return text and [{"role": "tool", "content": text}]


def delayed(chat):
    time.sleep(random.random() ** 4 * 0.02)
    return respond(chat)


def lockstep(engine, prompts=PROMPTS, **sampling):
    """For each conversation, its ids, its mask and its log-probabilities."""
    results = []
    for group in engine.generate_groups(prompts, **sampling):
        for rollout in group:
            own = {name: [] for name in ("token_ids", "loss_mask", *PER_TOKEN)}
            results.append(own)
            for turn in range(1, 100):
                own["loss_mask"] += [1] * len(rollout.token_ids)
                for name in ("token_ids", *PER_TOKEN):
                    own[name] += getattr(rollout, name)
                if (text := tool_text(rollout.index, turn)) is None:
                    break
                closing = "" if rollout.token_ids[-1] == EOS else "<|end|>"
                ids = engine.tokenizer.encode(
                    f"{closing}<|start|>tool\n{text}<|end|><|start|>assistant\n"
                )
                own["token_ids"] += ids
                for name in ("loss_mask", *PER_TOKEN):
                    own[name] += [0] * len(ids)
                alone = sampling | {"n": 1, "first_index": rollout.index}
                [rollout] = engine.generate_group(group.prompt_ids + own["token_ids"], **alone)
    return results


def as_lockstep(groups):
    names = ("token_ids", "loss_mask", *PER_TOKEN)
    return [{name: getattr(each, name) for name in names} for group in groups for each in group]


def least_prefill(groups):
    """Each prompt once, each inserted token, and the last token of each turn that has a next."""
    prompts = {tuple(group.prompt_ids) for group in groups}
    conversations = [each for group in groups for each in group]
    later = sum(each.loss_mask.count(0) + len(each.turns) - 1 for each in conversations)
    return sum(map(len, prompts)) + later
