"""Differentiable log-probabilities with the bits of the engine's."""

from functools import partial

import torch
from torch import Tensor, nn

from rollout_engine.training.differentiable import DifferentiableCache
from rollout_engine.training.packing import Packed
from rollout_engine.training.scorer import Scorer


def exact_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    temperature: float = 1.0,
    dtype: str | torch.dtype = "auto",
    *,
    kv_dtype: str | torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """[batch, length - 1] log-probabilities of `input_ids[:, 1:]`, and 0 in the padding.

    The engine's kernels run on the model's parameters as they are now, so the result is bit-equal
    to the `tempered_logprobs` of an engine with those weights and options, on the same kind of
    device. The backward pass starts from the activations of those kernels.
    """
    scorer = Scorer(model, temperature, dtype=dtype, kv_dtype=kv_dtype, backend=backend)
    spec = scorer.spec
    batch = Packed.of(input_ids, attention_mask, spec)
    attention = partial(
        DifferentiableCache,
        shape=spec.cache_shape,
        rotary=spec.rope.table(max(batch.lengths)),
        layout=batch.layout(),
    )
    return batch.unpack(scorer.logprobs(batch.tokens, attention, batch.targets))
