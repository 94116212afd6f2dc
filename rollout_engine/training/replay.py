"""Scores a Hogwild! episode under the views that its workers really had."""

import torch
from torch import Tensor, nn

from rollout_engine.errors import ArgumentError
from rollout_engine.kernels.training import TrainingKernels
from rollout_engine.outputs import Episode
from rollout_engine.training.scorer import Rows, Scorer
from rollout_engine.training.views import ViewAttention, Views
from rollout_engine.validation import wrong_type


def episode_logprobs(
    model: nn.Module,
    episode: Episode,
    temperature: float | None = None,
    dtype: str | torch.dtype = "auto",
    *,
    kv_dtype: str | torch.dtype | None = None,
    compute_dtype: str | torch.dtype | None = None,
) -> Tensor:
    """[workers, longest], like `episode.to_tensors().tempered_logprobs`, and differentiable.

    It is `exact_logprobs` with torch's attention in place of the engine's: close, not bit-equal.
    The temperature and the types are the episode's, unless they are given.
    """
    if not isinstance(episode, Episode):
        raise wrong_type("episode", "an Episode", episode)
    batch = episode.to_tensors()
    scorer = Scorer(
        model, batch, temperature, dtype=dtype, kv_dtype=kv_dtype, compute_dtype=compute_dtype
    )
    spec, views = scorer.spec, Views.of(episode.passes)
    if spec.recurrent_shape:
        raise ArgumentError(
            f"a Hogwild! episode cannot be scored by {spec.model_type}, which has recurrent layers"
        )
    real = batch.completion_mask.bool()
    targets = batch.completion_ids[real]
    rows = [
        row
        for number, worker in enumerate(episode)
        for row in views.draws.get(number, [])[: len(worker.token_ids)]
    ]
    if len(rows) != len(targets):
        raise ArgumentError("episode has tokens that its passes did not draw")
    if (largest := int(torch.cat([views.tokens, targets]).max())) >= spec.vocab_size:
        raise ArgumentError(f"episode holds {largest}, outside the vocabulary of {spec.vocab_size}")

    def attention(kernels: TrainingKernels) -> ViewAttention:
        rotary = spec.rotary_tables(len(views.tokens)).to(kernels.forward.device)
        return ViewAttention(views, spec.cache_shape, rotary, kernels.forward.kv_dtype)

    logprobs = scorer.run(Rows(views.tokens, targets.new_tensor(rows), targets), attention).logprobs
    return logprobs.new_zeros(real.shape).masked_scatter(real.to(logprobs.device), logprobs)
