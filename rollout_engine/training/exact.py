"""Differentiable log-probabilities with the bits of the engine's."""

import torch
from torch import Tensor, nn

from rollout_engine.errors import ArgumentError
from rollout_engine.outputs import NO_EPISODE_INPUT, EpisodeTensors, GroupTensors
from rollout_engine.training.differentiable import Differentiable, DifferentiableCache
from rollout_engine.training.packing import Packed
from rollout_engine.training.scorer import Scorer


def exact_logprobs(
    model: nn.Module,
    input_ids: Tensor | GroupTensors,
    attention_mask: Tensor | None = None,
    temperature: float | None = None,
    dtype: str | torch.dtype = "auto",
    *,
    kv_dtype: str | torch.dtype | None = None,
    compute_dtype: str | torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """The log-probabilities of a batch from `to_tensors()`, or of bare ids, with 0 in the padding.

    For a batch, they have the shape of its `tempered_logprobs`, and the temperature and the types
    are the batch's unless they are given. For ids, they are of `input_ids[:, 1:]`, by default at
    temperature 1 and in the model's own type.

    The engine's kernels run on the model's parameters as they are now, so the result is bit-equal
    to the `tempered_logprobs` of an engine with those weights and options, on the same kind of
    device. The backward pass starts from the activations of those kernels.
    """
    batch, columns = None, None
    if isinstance(input_ids, GroupTensors):
        batch = input_ids
        _check_batch(batch, attention_mask)
        input_ids, attention_mask = batch.input_ids, batch.attention_mask
        columns = batch.completion_ids.shape[1]
    scorer = Scorer(
        model,
        batch,
        temperature,
        dtype=dtype,
        kv_dtype=kv_dtype,
        compute_dtype=compute_dtype,
        backend=backend,
    )
    spec = scorer.spec
    packed = Packed.of(input_ids, attention_mask, spec, columns)

    def attention(recorder: Differentiable) -> DifferentiableCache:
        rotary = spec.rope.table(max(packed.lengths))
        return DifferentiableCache(recorder, spec.cache_shape, rotary, packed.layout())

    logprobs = scorer.logprobs(packed.tokens, attention, packed.targets, packed.scoring_rows)
    return packed.unpack(logprobs)


def _check_batch(batch: GroupTensors, attention_mask: object) -> None:
    if isinstance(batch, EpisodeTensors):
        raise ArgumentError(NO_EPISODE_INPUT)
    if attention_mask is not None:
        raise ArgumentError(
            "a batch has its own attention_mask, so pass none, and name any other argument"
        )
