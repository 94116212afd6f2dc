"""A trainer's padded or packed batch, checked, as sequences that lie end to end."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout_engine.errors import ArgumentError
from rollout_engine.models.spec import ModelSpec
from rollout_engine.validation import wrong_type


@dataclass(frozen=True)
class Sequences:
    """All its tensors are on the host."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]: each sequence counts from 0
    is_target: Tensor  # [tokens]: whether its log-probability is wanted
    scored: Tensor  # [batch, columns of the result]: where the targets are
    real: Tensor  # [batch, length]: where the tokens are

    @classmethod
    def of(
        cls,
        input_ids: Any,
        attention_mask: Any,
        position_ids: Any,
        loss_mask: Any,
        columns: int | None,
        spec: ModelSpec,
    ) -> "Sequences":
        """The result has the last `columns`, or else all but the first."""
        ids = _checked_ids(input_ids)
        real = _checked_mask("attention_mask", attention_mask, ids.shape, "input_ids")
        tokens = ids[real]
        if len(outside := tokens[(tokens < 0) | (tokens >= spec.vocab_size)]):
            raise ArgumentError(
                f"input_ids holds {int(outside[0])}, outside the vocabulary of {spec.vocab_size}"
            )
        positions = _positions(position_ids, real)
        if len(positions) and (longest := int(positions.max()) + 1) > spec.longest_context:
            raise ArgumentError(
                f"input_ids has a sequence of {longest} tokens, but the model's context is "
                f"{spec.longest_context}"
            )
        first = 1 if columns is None else ids.shape[1] - columns
        wanted = real.masked_scatter(real, positions > 0)
        wanted[:, :first] = False
        wanted[:, first:] &= _checked_mask(
            "loss_mask", loss_mask, wanted[:, first:].shape, "the result"
        )
        return cls(tokens, positions, wanted[real], wanted[:, first:], real)

    @property
    def lengths(self) -> list[int]:
        return lengths_of(self.positions)

    @property
    def owners(self) -> Tensor:
        """[tokens]: the sequence that each belongs to."""
        return (self.positions == 0).cumsum(0) - 1

    def of_tokens(self, name: str, tensor: Any) -> Tensor:
        """[tokens], from a tensor in the shape of `input_ids`."""
        return _checked(name, tensor, self.real.shape, "input_ids")[self.real]

    def is_target_behind_a_prompt(self) -> Tensor:
        """[tokens]. A sequence that is scored from its start does not say where its prompt ends."""
        from_the_start = self.owners[self.is_target & (self.positions == 1)]
        return self.is_target & ~torch.isin(self.owners, from_the_start)

    def leads_to_a_target(self) -> Tensor:
        """[tokens]: whether a later token of its sequence is a target."""
        sequence, targets = self.owners, self.is_target
        last = torch.zeros_like(self.positions)
        last.scatter_reduce_(0, sequence[targets], self.positions[targets], "amax")
        return self.positions < last[sequence]

    def unpack(self, values: Tensor) -> Tensor:
        """From a value for each target to the result's shape, with 0 elsewhere."""
        scored = self.scored.to(values.device)
        return values.new_zeros(scored.shape).masked_scatter(scored, values)


def lengths_of(positions: Tensor) -> list[int]:
    starts = (positions == 0).nonzero()[:, 0]
    return starts.diff(append=starts.new_tensor([len(positions)])).tolist()


def _checked_ids(ids: Any) -> Tensor:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise wrong_type("input_ids", "a tensor of integers, or a batch from to_tensors()", ids)
    if ids.ndim != 2 or not ids.shape[1]:
        raise ArgumentError(f"input_ids must be [batch, length], got {tuple(ids.shape)}")
    return ids.cpu().long()


def _checked(name: str, tensor: Any, shape: torch.Size, like: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise wrong_type(name, "a tensor", tensor)
    if tensor.shape != shape:
        raise ArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, but {like} has {tuple(shape)}"
        )
    return tensor.cpu()


def _checked_mask(name: str, mask: Any, shape: torch.Size, like: str) -> Tensor:
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    checked = _checked(name, mask, shape, like)
    if not ((checked == 0) | (checked == 1)).all():
        raise ArgumentError(
            f"{name} must hold only 0 and 1; position_ids says where packed sequences begin"
        )
    return checked.bool()


def _positions(position_ids: Any, real: Tensor) -> Tensor:
    """Of the real tokens."""
    counted = (real.cumsum(1) - 1)[real]
    if position_ids is None:
        return counted
    given = _checked("position_ids", position_ids, real.shape, "input_ids")[real]
    if not ((given == 0) | ((given == given.roll(1) + 1) & (counted > 0))).all():
        raise ArgumentError(
            "position_ids must count each sequence's tokens from 0, and no sequence may go on "
            "in the next row"
        )
    return given.long()
