"""The trainer's log-probabilities of a group, and GRPO's loss on them."""

from torch import Tensor, nn

from rollout_engine import GroupTensors
from rollout_engine.training import importance_weights


def completion_logprobs(model: nn.Module, batch: GroupTensors) -> Tensor:
    """For `--no-exact`: the model's own pass, in the shape of `batch.tempered_logprobs`."""
    longest = batch.completion_ids.shape[1]
    logits = model(
        input_ids=batch.input_ids,
        attention_mask=batch.attention_mask,
        logits_to_keep=longest + 1,
        use_cache=False,
    ).logits[:, :-1]
    tempered = logits / (batch.temperature or 1.0)  # greedy rollouts report theirs at 1
    logprobs = tempered.log_softmax(-1).gather(2, batch.completion_ids[..., None])[..., 0]
    masked: Tensor = logprobs * batch.completion_mask
    return masked


def group_loss(logprobs: Tensor, batch: GroupTensors, advantages: Tensor) -> Tensor:
    """Summed over the group's tokens.

    A batch makes one optimiser step, so PPO's ratio is 1 and its clipping has nothing to do.
    """
    # In exact mode they are 1 for every token of the current weights, and 0 in the padding.
    weights = importance_weights(logprobs, batch.logprobs, batch.completion_mask)
    return -(advantages[:, None] * weights * logprobs).sum()
