"""verl's FSDP2 engine, with `exact_forward` in place of the model's forward pass."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
from tensordict import TensorDict
from torch import Tensor, distributed, nn
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.utils.metric import Metric
from verl.workers.engine.fsdp import FSDPEngineWithLMHead, transformer_impl
from verl.workers.engine.utils import detach_tree, prepare_micro_batches

from rollout_engine.adapters.settings import refuse
from rollout_engine.adapters.verl.exact.batch import Batch
from rollout_engine.adapters.verl.exact.siblings import Rows, groups_of, packed, split_into
from rollout_engine.training import exact_forward
from rollout_engine.weights.modules import has_dropout
from rollout_engine.weights.tensors import StoredTensor

DIFFERENCE = "rollout_log_probs_diff_max"


class ExactEngine(FSDPEngineWithLMHead):
    def __init__(self, types: Mapping[str, Any], **configs: Any) -> None:
        """`types` are the rollout engine's."""
        super().__init__(**configs)
        self._types = types
        # verl would offload the reference policy through FSDP's hooks, which never run. So it
        # goes to the device for each pass, as an actor does under `param_offload`.
        self._is_offload_param: bool = self._is_offload_param or self.engine_config.forward_only

    def _build_fsdp_module(self, module: nn.Module) -> Any:
        refuse({"lora_dropout in model.lora_adapter_path in exact mode": has_dropout(module)})
        with patch.object(self.engine_config, "forward_only", False):
            return super()._build_fsdp_module(module)

    def to(self, *arguments: Any, **keywords: Any) -> None:
        with patch.object(self.engine_config, "forward_only", False):
            super().to(*arguments, **keywords)

    def _merged_lora_per_tensor_param(self) -> Iterator[tuple[str, Tensor]]:
        """The base and the factors, since the engine must compute as exact mode does: unmerged."""
        for name, tensor in self.module.state_dict().items():
            yield name, StoredTensor.of(name, tensor).read()
        self.to("cpu", model=self._is_offload_param, optimizer=False, grad=False)

    def forward_backward_batch(self, *arguments: Any, **keywords: Any) -> Any:
        # A critic in this process must keep verl's function.
        with patch.object(transformer_impl, "prepare_micro_batches", _micro_batches):
            return super().forward_backward_batch(*arguments, **keywords)

    def forward_step(
        self, micro_batch: TensorDict, loss_function: Callable[..., Any] | None, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        micro_batch = micro_batch.to(get_device_id())
        batch = Batch(micro_batch)
        scores = exact_forward(
            self.module,
            temperature=micro_batch["temperature"],
            entropy=bool(tensordict_utils.get(micro_batch, "calculate_entropy")),
            **batch.arguments(),
            **self._types,
        )
        output = {"log_probs": batch.nested(scores.logprobs)}
        if scores.entropies is not None:
            output["entropy"] = batch.nested(scores.entropies)
        loss, metrics = torch.zeros(()), {}
        if loss_function:
            group = self.get_data_parallel_group()
            loss, metrics = loss_function(model_output=output, data=micro_batch, dp_group=group)
        if not forward_only:
            distinct = batch.distinct_tokens(list(range(len(micro_batch))))
            metrics["shared_token_fraction"] = Metric("mean", 1 - distinct / sum(batch.lengths))
            metrics[DIFFERENCE] = Metric("max", batch.largest_difference(scores.logprobs))
        return loss, {"model_output": detach_tree(output), "loss": loss.item(), "metrics": metrics}


def _micro_batches(
    data: TensorDict, dp_group: Any, **keywords: Any
) -> tuple[list[TensorDict], list[Rows] | None]:
    """Those of a fixed size are slices, which keep siblings together as they are."""
    if not data["use_dynamic_bsz"]:
        return prepare_micro_batches(data, dp_group, **keywords)[0], None
    batch, uids, budget = Batch(data), list(data["uid"]), data["max_token_len_per_gpu"]
    longest = max(batch.lengths)
    refuse(
        {f"a sequence of {longest} tokens with max_token_len_per_gpu={budget}": longest > budget}
    )
    own = packed(groups_of(uids), batch.distinct_tokens, budget)
    count = torch.tensor(len(own), device=get_device_id())
    distributed.all_reduce(count, distributed.ReduceOp.MAX, dp_group)  # every pass is collective
    batches = split_into(int(count), own, uids)
    return [tensordict_utils.index_select_tensor_dict(data, rows) for rows in batches], batches
