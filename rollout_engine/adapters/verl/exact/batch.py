"""verl's batches of nested tensors, as exact mode takes and scores them."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad
from verl.utils import tensordict_utils
from verl.utils.model import extract_multi_modal_inputs

from rollout_engine.adapters.verl.exact.siblings import Rows
from rollout_engine.training.prefix_tree import PrefixTree


class Batch:
    def __init__(self, data: TensorDict) -> None:
        self._data, self._ids = data, data["input_ids"].unbind()
        self.lengths = [len(ids) for ids in self._ids]
        self._scored = [mask.bool() for mask in self._over_sequences("response_mask")]
        self._routes = data["routed_experts"].unbind() if "routed_experts" in data else None
        self._pixels = tensordict_utils.get(data, "multi_modal_inputs", [None] * len(data))

    def arguments(self) -> dict[str, Any]:
        """For `exact_forward`, with all the sequences in one row."""
        # verl's own have four rows under a vision model's processor. Exact mode finds M-RoPE's.
        positions = [torch.arange(len(ids), device=ids.device) for ids in self._ids]
        return {
            "input_ids": torch.cat(self._ids)[None],
            "position_ids": torch.cat(positions)[None],
            "loss_mask": torch.cat(self._scored)[None, 1:],
            "routed_experts": self._routes and list(map(_recorded, self._routes, self._scored)),
            "vision_inputs": self._vision_inputs(),
        }

    def nested(self, scores: Tensor) -> Tensor:
        """verl keeps a token's score at the position before it."""
        offsets = self._data["input_ids"].offsets().to(scores.device)
        return torch.nested.nested_tensor_from_jagged(pad(scores[0], (0, 1)), offsets)

    def largest_difference(self, logprobs: Tensor) -> Tensor:
        """From the rollouts' log-probabilities."""
        sampled = torch.cat(self._over_sequences("rollout_log_probs"))[1:]
        differences = (logprobs[0].detach() - sampled).abs()
        return differences.where(torch.cat(self._scored)[1:], 0).max()

    def distinct_tokens(self, rows: Rows) -> int:
        """A common prefix counts once, as far as it also took the same experts and pictures."""
        keys = torch.cat([self._ids[row] for row in rows]).int()[:, None]
        if self._routes:
            routes = torch.cat([self._routes[row] for row in rows])
            keys = torch.hstack([keys, routes.flatten(1)])
        if any(self._pixels[row] for row in rows):  # only siblings are known to have the same ones
            uids = list(self._data["uid"])
            groups = [torch.full_like(self._ids[row], uids.index(uids[row])) for row in rows]
            keys = torch.hstack([keys, torch.cat(groups).int()[:, None]])
        tree = PrefixTree.of(keys.cpu().numpy(), [self.lengths[row] for row in rows])
        return len(tree.token_of)

    def _vision_inputs(self) -> dict[str, Tensor]:
        inputs: dict[str, Tensor] = extract_multi_modal_inputs(self._pixels)
        inputs.pop("images_seqlens", None)  # for verl's count of operations
        if "second_per_grid_ts" in inputs:  # as in the rollouts; see media.py
            inputs["second_per_grid_ts"] = torch.ones_like(inputs["second_per_grid_ts"])
        return inputs

    def _over_sequences(self, column: str) -> list[Tensor]:
        """A column that covers the responses, with 0 for the prompts."""
        rows = zip(self._data[column].unbind(), self.lengths, strict=True)
        return [pad(values, (length - len(values), 0)) for values, length in rows]


def _recorded(routes: Tensor, scored: Tensor) -> Tensor:
    """verl fills in zeros from the last sampled token on, where the engine has recorded none."""
    return routes[: int(scored.nonzero().max()) if scored.any() else 0]
