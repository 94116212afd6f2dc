"""TRL's pass for log-probabilities, in exact mode and in the engine's types."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from trl.extras.profiling import profiling_context

from rollout_engine import CheckpointError, RolloutEngine
from rollout_engine.adapters.settings import refuse
from rollout_engine.training import exact_forward
from rollout_engine.weights.checkpoint import Checkpoint

Scores = tuple[Tensor, Tensor | None, Tensor | None]  # log-probabilities, entropies, router's loss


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
        **others: Any,
    ) -> Scores:
        refuse({f"exact=True with {name}": value is not None for name, value in others.items()})
        size, completion = batch_size or len(input_ids), slice(-logits_to_keep, None)
        outputs = []
        for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True):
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
            )
            outputs.append(output)
        entropies = [o.entropies[:, completion] for o in outputs if o.entropies is not None]
        router_losses = [o.router_loss for o in outputs if o.router_loss is not None]
        return (
            torch.cat([o.logprobs[:, completion] for o in outputs]),
            torch.cat(entropies) if entropies else None,
            torch.stack(router_losses).mean() if router_losses else None,
        )
