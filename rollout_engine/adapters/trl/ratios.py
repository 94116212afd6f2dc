"""Logs the importance ratios between the loss's own log-probabilities and the engine's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import TrainerCallback

from rollout_engine.adapters.trl.exact_pass import Scores
from rollout_engine.adapters.trl.old_logprobs import SAMPLED_LOGPROBS, sampled_logprobs
from rollout_engine.errors import warn


class MeasuredRatios(TrainerCallback):
    """Takes the place of TRL's correction, which would compare the engine's with themselves."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._compute_loss = trainer, trainer.compute_loss
        self._score = trainer._get_per_token_logps_and_entropies
        self._make_batch = trainer._generate_and_score_completions
        self._has_stepped = False  # since the training batch was sampled
        self._to_compare: dict[str, Any] | None = None

    def install(self) -> None:
        trainer = self._trainer
        trainer.vllm_importance_sampling_correction = False
        trainer._generate_and_score_completions = self._new_batch
        trainer.compute_loss = self._loss
        trainer._get_per_token_logps_and_entropies = self._score_and_compare
        trainer.add_callback(self)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._has_stepped = True

    def _new_batch(self, inputs: list[dict[str, Any]]) -> Any:
        if self._trainer.model.training:
            self._has_stepped = False
        return self._make_batch(inputs)

    def _loss(self, model: Module, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        on_policy = not (self._trainer.model.training and self._has_stepped)
        self._to_compare = inputs if on_policy and SAMPLED_LOGPROBS in inputs else None
        try:
            return self._compute_loss(model, inputs, *arguments, **keywords)
        finally:
            self._to_compare = None

    def _score_and_compare(self, *arguments: Any, **keywords: Any) -> Scores:
        scores: Scores = self._score(*arguments, **keywords)
        batch, self._to_compare = self._to_compare, None
        if batch:
            sampled = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
            self._log((scores[0].detach() - sampled_logprobs(batch))[sampled])
        return scores

    def _log(self, differences: Tensor) -> None:
        padded = torch.cat([differences, differences.new_zeros(0 if len(differences) else 1)])
        sums = [padded.abs().sum(), padded.expm1().sum(), padded.new_tensor(len(differences))]
        own = torch.stack([padded.min(), padded.max(), *sums])
        of_all = self._trainer.accelerator.gather(own[None]).double()
        lowest, highest = of_all[:, 0].min(), of_all[:, 1].max()
        mean_distance, mean_excess = of_all[:, 2:4].sum(0) / of_all[:, 4].sum().clamp(min=1)
        metrics = self._trainer._metrics["train" if self._trainer.model.training else "eval"]
        for name, value in (
            ("sampling_logp_difference/mean", mean_distance),
            ("sampling_logp_difference/max", of_all[:, :2].abs().max()),
            ("importance_sampling_ratio/min", lowest.exp()),
            ("importance_sampling_ratio/mean", 1 + mean_excess),
            ("importance_sampling_ratio/max", highest.exp()),
        ):
            metrics[f"sampling/{name}"].append(value.item())
        if mean_distance != 0:
            warn(
                "exact=True, but the trainer's log-probabilities differ from the engine's: see "
                "sampling/sampling_logp_difference in the logs. The weights or the temperature "
                "may have changed since the batch was sampled",
                RuntimeWarning,
            )
