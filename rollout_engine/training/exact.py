"""Differentiable log-probabilities with the bits of the engine's."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from rollout_engine.errors import ArgumentError
from rollout_engine.media import PromptMedia
from rollout_engine.outputs import NO_EPISODE_INPUT, EpisodeTensors, GroupTensors
from rollout_engine.training.packing import Packed
from rollout_engine.training.placeholders import Placeholders, from_media, refuse_unfilled
from rollout_engine.training.routing import replayed_routes
from rollout_engine.training.scorer import ExactOutput, Scorer
from rollout_engine.training.sequences import Sequences
from rollout_engine.training.tree_attention import TreeAttention
from rollout_engine.training.tree_recurrence import TreeRecurrence
from rollout_engine.training.vision_inputs import from_vision_inputs, given_inputs
from rollout_engine.validation import boolean


def exact_logprobs(
    model: nn.Module,
    input_ids: Tensor | GroupTensors,
    attention_mask: Tensor | None = None,
    temperature: float | None = None,
    dtype: str | torch.dtype = "auto",
    **options: Any,
) -> Tensor:
    """The `logprobs` of `exact_forward`, whose keywords it takes."""
    return exact_forward(model, input_ids, attention_mask, temperature, dtype, **options).logprobs


def exact_forward(
    model: nn.Module,
    input_ids: Tensor | GroupTensors,
    attention_mask: Tensor | None = None,
    temperature: float | None = None,
    dtype: str | torch.dtype = "auto",
    *,
    kv_dtype: str | torch.dtype | None = None,
    compute_dtype: str | torch.dtype | None = None,
    backend: str = "auto",
    loss_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    routed_experts: Sequence[NDArray[Any] | Tensor] | None = None,
    media: Sequence[PromptMedia | None] | None = None,
    vision_inputs: Mapping[str, Any] | None = None,
    entropy: bool = False,
    router_loss: bool = False,
) -> ExactOutput:
    """The log-probabilities of a batch from `to_tensors()`, or of bare ids, with 0 in the padding.

    For a batch, they have the shape of its `tempered_logprobs`, and the temperature and the types
    are the batch's unless they are given. For ids, they are of `input_ids[:, 1:]`, by default at
    temperature 1 and in the model's own type.

    The engine's kernels run on the model's parameters as they are now, so the result is bit-equal
    to the `tempered_logprobs` of an engine with those weights and options, on the same kind of
    device. Sequences that begin alike share that part, forwards and backwards.

    `loss_mask` has the result's shape, and where it is 0 nothing is scored. By default it is that
    of a batch of conversations. Where `position_ids` returns to 0, another sequence begins in the
    same row. `routed_experts` has each sequence's `Rollout.routed_experts`, to be replayed.
    `entropy` and `router_loss` ask for those results. A sigmoid router has no such loss.

    A batch has its pictures and clips. With ids, pass each sequence's `media`, or `vision_inputs`,
    which are the pixel values, masks and grids that transformers' forward pass would get.
    """
    batch, columns = None, None
    if isinstance(input_ids, GroupTensors):
        batch = input_ids
        _check_batch(batch, attention_mask)
        input_ids, attention_mask = batch.input_ids, batch.attention_mask
        columns = batch.completion_ids.shape[1]
        loss_mask = batch.loss_mask if loss_mask is None else loss_mask
    scorer = Scorer(
        model,
        batch,
        temperature,
        dtype=dtype,
        kv_dtype=kv_dtype,
        compute_dtype=compute_dtype,
        backend=backend,
    )
    spec, routes = scorer.spec, None
    sequences = Sequences.of(input_ids, attention_mask, position_ids, loss_mask, columns, spec)
    if routed_experts is not None:
        routes = replayed_routes(routed_experts, sequences.lengths, spec)
    balances = boolean("router_loss", router_loss) and spec.experts is not None
    if balances and spec.experts and spec.experts.sigmoid:
        raise ArgumentError(
            f"router_loss=True is not supported for {spec.model_type}: transformers defines no "
            "such loss for its routers, which are balanced by e_score_correction_bias"
        )
    placeholders = _placeholders(scorer, sequences, batch, media, given_inputs(vision_inputs))
    packed = Packed.of(sequences, routes, placeholders, boolean("entropy", entropy), balances)
    shape = spec.recurrent_shape
    recurrence = partial(TreeRecurrence, shape, packed.tree) if shape else None
    result = scorer.run(packed.rows, partial(TreeAttention, spec, packed.tree), recurrence)

    def unpack(values: Tensor) -> Tensor:
        return sequences.unpack(values[packed.result_of])

    entropies = None if result.entropies is None else unpack(result.entropies)
    return ExactOutput(unpack(result.logprobs), entropies, result.router_loss)


def _placeholders(
    scorer: Scorer,
    sequences: Sequences,
    batch: GroupTensors | None,
    media: Any,
    inputs: dict[str, Any],
) -> Placeholders | None:
    if media is not None and inputs:
        raise ArgumentError("pass either media or vision_inputs, but not both")
    if batch is not None and media is None and not inputs:
        media = batch.media
    if not (store := scorer.store):
        if inputs or (media is not None and any(media)):
            raise ArgumentError(
                "there are pictures or clips, but the model has no tower that the engine runs"
            )
        return None
    sampled, found = sequences.is_target_behind_a_prompt(), None
    if batch is not None:
        context = batch.input_ids.shape[1] - batch.completion_ids.shape[1]
        mask = pad(batch.completion_mask, (context, 0))
        sampled = sequences.of_tokens("completion_mask", mask).bool()
    if inputs:
        found = from_vision_inputs(inputs, sequences, sampled, store.vision, store.empty_model)
    elif media is not None:
        found = from_media(media, sequences, store.vision)
    refuse_unfilled(found, sequences, sampled, store.vision)
    context = scorer.spec.longest_context
    if found and found.rope_positions is not None and (found.rope_positions >= context).any():
        raise ArgumentError(f"a clip's duration takes M-RoPE beyond the context of {context}")
    return found


def _check_batch(batch: GroupTensors, attention_mask: object) -> None:
    if isinstance(batch, EpisodeTensors):
        raise ArgumentError(NO_EPISODE_INPUT)
    if attention_mask is not None:
        raise ArgumentError(
            "a batch has its own attention_mask, so pass none, and name any other argument"
        )
