"""TRL's pass for log-probabilities, in exact mode and in the engine's types."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from trl.extras.profiling import profiling_context
from trl.trainer.utils import split_pixel_values_by_grid, unsplit_pixel_values_by_grid

from rollout_engine import CheckpointError, RolloutEngine
from rollout_engine.adapters.settings import refuse
from rollout_engine.training import exact_forward
from rollout_engine.weights.checkpoint import Checkpoint

Scores = tuple[Tensor, Tensor | None, Tensor | None]  # log-probabilities, entropies, router's loss

_VISION_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "mm_token_type_ids")


class ExactPass:
    def __init__(self, trainer: Any, engine: RolloutEngine) -> None:
        self._trainer, self._config = trainer, engine.config
        self._trls_pass = trainer._get_per_token_logps_and_entropies

    def install(self) -> None:
        self._trainer._get_per_token_logps_and_entropies = self._score

    def _score(self, model: Module, *arguments: Any, **keywords: Any) -> Scores:
        if model is self._trainer.ref_model and not self._can_run(model):
            scores: Scores = self._trls_pass(model, *arguments, **keywords)
            return scores
        with profiling_context(self._trainer, "_get_per_token_logps_and_entropies"):
            return self._score_exactly(model, *arguments, **keywords)

    def _can_run(self, model: Module) -> bool:
        """A script may have put in a reference model of a kind that the engine does not load."""
        try:
            Checkpoint.from_model(model, None, live=True).weights(self._config.dtype)
        except CheckpointError:
            return False
        return True

    def _score_exactly(
        self,
        model: Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        num_images: list[int] | None = None,
        **others: Any,
    ) -> Scores:
        given = {name: value for name, value in others.items() if value is not None}
        refuse({f"exact=True with {name}": name not in _VISION_INPUTS for name in given})
        by_row = split_pixel_values_by_grid(given | {"num_images": num_images}) if given else {}
        size, completion = batch_size or len(input_ids), slice(-logits_to_keep, None)
        outputs = []
        for start in range(0, len(input_ids), size):
            rows = slice(start, start + size)
            ids, mask = input_ids[rows], attention_mask[rows]
            loss_mask = torch.zeros_like(mask[:, 1:])
            loss_mask[:, completion] = 1
            output = exact_forward(
                model,
                ids,
                mask,
                self._trainer.temperature,
                self._config.dtype,
                kv_dtype=self._config.kv_dtype,
                compute_dtype=self._config.compute_dtype,
                loss_mask=loss_mask,
                entropy=compute_entropy,
                router_loss=compute_aux_loss,
                vision_inputs=unsplit_pixel_values_by_grid({k: by_row[k][rows] for k in given}),
            )
            outputs.append(output)
        entropies = [o.entropies[:, completion] for o in outputs if o.entropies is not None]
        router_losses = [o.router_loss for o in outputs if o.router_loss is not None]
        return (
            torch.cat([o.logprobs[:, completion] for o in outputs]),
            torch.cat(entropies) if entropies else None,
            torch.stack(router_losses).mean() if router_losses else None,
        )
