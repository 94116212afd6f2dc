"""Gives TRL the engine's log-probabilities where it would recompute the sampling policy's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from rollout_engine.adapters.trl.exact_pass import Scores
from rollout_engine.adapters.trl.fingerprint import adapter_state
from rollout_engine.adapters.trl.generation import Generation

SAMPLED_LOGPROBS = "sampling_per_token_logps"  # their key in the batches of GRPOTrainer


def sampled_logprobs(batch: dict[str, Any]) -> Tensor:
    """In the shape of the batch's completions, which TRL may have trimmed."""
    mask = batch["completion_mask"]
    logprobs: Tensor = batch[SAMPLED_LOGPROBS][:, : mask.shape[1]] * mask
    return logprobs


class OldLogprobs:
    def __init__(self, trainer: Any, generation: Generation) -> None:
        self._trainer, self._generation = trainer, generation
        self._make_batch = trainer._generate_and_score_completions
        self._compute = trainer._get_per_token_logps_and_entropies
        self._compute_loss = trainer.compute_loss
        self._sampling_adapters: list[str] | None = None  # only while a batch is being made

    def install(self) -> None:
        self._trainer._generate_and_score_completions = self._batch_with_logprobs
        self._trainer._get_per_token_logps_and_entropies = self._recall_or_compute
        self._trainer.compute_loss = self._loss

    def _batch_with_logprobs(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._sampling_adapters = adapter_state(self._trainer.model)
        try:
            batch: dict[str, Any] = self._make_batch(inputs)
        finally:
            self._sampling_adapters = None
        prompts = batch["prompt_ids"], batch["prompt_mask"]
        if SAMPLED_LOGPROBS not in batch and self._were_sampled(*prompts, batch["completion_ids"]):
            batch[SAMPLED_LOGPROBS] = self._padded(batch["completion_mask"])
        return batch

    def _loss(self, model: Module, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        """RLOO subtracts two sums over each row, which round alike only in the same shape."""
        if "old_logps" in inputs and SAMPLED_LOGPROBS in inputs:
            inputs = inputs | {"old_logps": sampled_logprobs(inputs).sum(1)}
        return self._compute_loss(model, inputs, *arguments, **keywords)

    def _recall_or_compute(
        self,
        model: Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *arguments: Any,
        **keywords: Any,
    ) -> Scores:
        prompt, completion = slice(-logits_to_keep), slice(-logits_to_keep, None)
        wants_more = keywords.get("compute_entropy") or keywords.get("compute_aux_loss")
        if (
            not (wants_more or torch.is_grad_enabled())
            and keywords.get("pixel_values") is None  # equal ids may come with other pictures
            and self._is_sampling_policy(model)
            and self._were_sampled(
                input_ids[:, prompt], attention_mask[:, prompt], input_ids[:, completion]
            )
        ):
            return self._padded(attention_mask[:, completion]), None, None
        scores: Scores = self._compute(
            model, input_ids, attention_mask, logits_to_keep, *arguments, **keywords
        )
        return scores

    def _is_sampling_policy(self, model: Module) -> bool:
        """Under PEFT, the reference policy is the same model with other adapters."""
        return model is self._trainer.model and adapter_state(model) == self._sampling_adapters

    def _were_sampled(self, prompts: Tensor, prompt_mask: Tensor, completions: Tensor) -> bool:
        """A subclass or a reward function may ask about other tokens."""
        sampled, rows = self._generation.sampled, zip(prompts, prompt_mask.bool(), strict=True)
        return [ids[real].tolist() for ids, real in rows] == sampled.prompts and all(
            padded[: len(ids)] == ids
            for padded, ids in zip(completions.tolist(), sampled.completions, strict=True)
        )

    def _padded(self, mask: Tensor) -> Tensor:
        rows = [
            row + [0.0] * (mask.shape[1] - len(row)) for row in self._generation.sampled.logprobs
        ]
        return torch.tensor(rows, dtype=torch.float32, device=mask.device).masked_fill(mask == 0, 0)
