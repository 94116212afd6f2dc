"""The trainer's log-probabilities of a group, and GRPO's loss on them."""

import torch
from torch import Tensor, nn

from rollout_engine import GroupTensors
from rollout_engine.training import exact_logprobs, importance_weights


def completion_logprobs(model: nn.Module, batch: GroupTensors, temperature: float) -> Tensor:
    """[n, longest], like `batch.tempered_logprobs`, and differentiable.

    The group runs as one row, the prompt and then each completion, under a mask that hides the
    completions from each other. No work goes into padding or into copies of the prompt.
    """
    real = batch.completion_mask.bool()
    rollout, column = real.nonzero(as_tuple=True)
    # Each rollout gets its own copy of the prompt's last token, which predicts its first.
    shared = batch.input_ids.shape[1] - real.shape[1] - 1
    ids = torch.cat([batch.input_ids[0, :shared], batch.input_ids[rollout, shared + column]])
    position = torch.cat([torch.arange(shared), shared + column])
    owner = torch.cat([torch.full((shared,), -1), rollout])
    visible = (position <= position[:, None]) & ((owner == -1) | (owner == owner[:, None]))
    logits = model(
        input_ids=ids[None],
        position_ids=position[None],
        attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
        logits_to_keep=len(rollout),
        use_cache=False,
    ).logits[0]
    targets = batch.completion_ids[real]
    logprobs = -nn.functional.cross_entropy(logits / temperature, targets, reduction="none")
    return torch.zeros(real.shape).masked_scatter(real, logprobs)


def exact_completion_logprobs(
    model: nn.Module, batch: GroupTensors, temperature: float, dtype: str
) -> Tensor:
    """The same, with the bits of an engine of `dtype`. Each row has its own copy of the prompt."""
    logprobs = exact_logprobs(model, batch.input_ids, batch.attention_mask, temperature, dtype)
    return logprobs[:, -batch.completion_ids.shape[1] :]


def group_loss(logprobs: Tensor, batch: GroupTensors, advantages: Tensor) -> Tensor:
    """Summed over the group's tokens.

    A batch makes one optimiser step, so PPO's ratio is 1 and its clipping has nothing to do.
    """
    # Near 1 while the engine has the trainer's weights and precision; 0 in the padding.
    weights = importance_weights(logprobs, batch.logprobs, batch.completion_mask)
    return -(advantages[:, None] * weights * logprobs).sum()
