"""The trainer's log-probabilities of a group, and GRPO's loss on them."""

import torch
from torch import Tensor, nn

from rollout_engine import GroupTensors
from rollout_engine.training import importance_weights


def completion_logprobs(model: nn.Module, batch: GroupTensors) -> Tensor:
    """[n, longest], like `batch.tempered_logprobs`, and differentiable.

    The group runs as one row, the prompt and then each completion, under a mask that hides the
    completions from each other. No work goes into padding or into copies of the prompt.
    """
    real = batch.completion_mask.bool()
    rollout, column = real.nonzero(as_tuple=True)
    # Each rollout gets its own copy of the prompt's last token, which predicts its first.
    shared = batch.input_ids.shape[1] - real.shape[1] - 1
    ids = torch.cat([batch.input_ids[0, :shared], batch.input_ids[rollout, shared + column]])
    position = torch.cat([torch.arange(shared, device=ids.device), shared + column])
    owner = torch.cat([rollout.new_full((shared,), -1), rollout])
    visible = (position <= position[:, None]) & ((owner == -1) | (owner == owner[:, None]))
    logits = model(
        input_ids=ids[None],
        position_ids=position[None],
        attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
        logits_to_keep=len(rollout),
        use_cache=False,
    ).logits[0]
    targets = batch.completion_ids[real]
    tempered = logits / (batch.temperature or 1.0)  # greedy rollouts report theirs at 1
    logprobs = -nn.functional.cross_entropy(tempered, targets, reduction="none")
    return logprobs.new_zeros(real.shape).masked_scatter(real, logprobs)


def group_loss(logprobs: Tensor, batch: GroupTensors, advantages: Tensor) -> Tensor:
    """Summed over the group's tokens.

    A batch makes one optimiser step, so PPO's ratio is 1 and its clipping has nothing to do.
    """
    # Near 1 while the engine has the trainer's weights and precision; 0 in the padding.
    weights = importance_weights(logprobs, batch.logprobs, batch.completion_mask)
    return -(advantages[:, None] * weights * logprobs).sum()
