"""Puts siblings back into one micro-batch after TRL's shuffle, so that they share their prompt.

A row moves only among the micro-batches of one optimiser step, and only if the loss is a sum over
rows. So every step has the gradient that TRL's own order would give it.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback
from trl.trainer.utils import (
    pad,
    split_pixel_values_by_grid,
    split_tensor_dict,
    unsplit_pixel_values_by_grid,
)

from rollout_engine.adapters.trl.exact_limits import overrides
from rollout_engine.adapters.trl.fingerprint import checksums

Batch = dict[str, Any]

_SUMS_OVER_ROWS = ("grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")


class SiblingsTogether(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._prepare_inputs = trainer, trainer._prepare_inputs
        self._left_in_step = 0  # micro-batches before the optimiser's step
        self._planned: list[Batch] = []

    def install(self) -> None:
        self._trainer._prepare_inputs = self._micro_batch
        self._trainer.add_callback(self)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._left_in_step, self._planned = self._trainer.current_gradient_accumulation_steps, []

    def _micro_batch(self, inputs: Any) -> Any:
        trainer, shuffled = self._trainer, self._prepare_inputs(inputs)
        if not (trainer.model.training and self._left_in_step and _is_a_sum_over_rows(trainer)):
            return shuffled
        if not self._planned:  # the plan ends with the step or with TRL's buffer
            ahead = trainer._buffered_inputs[trainer._step % trainer.args.steps_per_generation :]
            self._planned = _regrouped(ahead[: self._left_in_step])
        self._left_in_step -= 1
        return self._planned.pop(0)


def _is_a_sum_over_rows(trainer: Any) -> bool:
    """Other losses take a mean or a quantile over the tokens of each micro-batch."""
    return not (
        getattr(trainer, "loss_type", "grpo") not in _SUMS_OVER_ROWS
        or getattr(trainer, "top_entropy_quantile", 1) < 1
        or getattr(trainer, "_entropy_bonus_enabled", False)
        or trainer.aux_loss_enabled
        or any(overrides(trainer, name) for name in ("compute_loss", "_compute_loss"))
    )


def _regrouped(batches: list[Batch]) -> list[Batch]:
    if "image_grid_thw" in batches[0]:  # SmolVLM's pixel values have a row for each rollout already
        batches = list(map(split_pixel_values_by_grid, batches))
    prompts = torch.cat(list(map(_prompts, batches)))
    order = prompts.unique(dim=0, return_inverse=True)[1].argsort(stable=True).tolist()
    joined = {name: _joined([batch[name] for batch in batches], order) for name in batches[0]}
    return list(map(unsplit_pixel_values_by_grid, split_tensor_dict(joined, len(batches))))


def _prompts(batch: Batch) -> Tensor:
    """Each row's ids, and then a checksum of its pictures, which the ids do not tell apart."""
    ids: Tensor = batch["prompt_ids"]
    if "pixel_values" not in batch:
        return ids
    sums = [checksums([own])[0] % 2**63 if own.numel() else 0 for own in batch["pixel_values"]]
    return torch.cat([ids, ids.new_tensor(sums)[:, None]], dim=1)


def _joined(parts: list[Any], order: list[int]) -> Any:
    """TRL may have trimmed each part to its own longest completion."""
    if parts[0] is None or (isinstance(parts[0], Tensor) and not parts[0].ndim):
        return parts[0]
    rows = list(chain(*parts))
    rows = [rows[index] for index in order]
    if isinstance(parts[0], list):
        return rows
    return pad(rows) if rows[0].ndim else torch.stack(rows)
