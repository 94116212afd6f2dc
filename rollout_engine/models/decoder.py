"""A decoder-only transformer: the embedding, a family's layers, the last norm and the head."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.lora import Lora
from rollout_engine.kernels.peers import Peers, join_columns
from rollout_engine.kernels.protocol import Attention, Operations, Recurrence
from rollout_engine.kernels.sum_tree import SumTree
from rollout_engine.layers.context import ForwardContext
from rollout_engine.layers.parameters import Parameters
from rollout_engine.media import FeatureRows
from rollout_engine.models.family import MakeLayer
from rollout_engine.models.registry import family_of
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees


class Decoder:
    """For a shard of a model, `peers` hold the other shards. `make_layer` replaces the family's."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Operations,
        dtype: torch.dtype,
        tied: bool,
        peers: Peers | None = None,
        make_layer: MakeLayer | None = None,
    ) -> None:
        self.peers = peers
        self.spec = spec
        self.kernels = kernels
        parameters = self.parameters = Parameters(kernels, dtype, spec.norm_offset)
        hidden, trees = SumTree(spec.hidden_size), SumTrees.of(spec, dtype)
        make_layer = make_layer or family_of(spec.model_type).make_layer
        self.embedding = parameters.table("model.embed_tokens", range(spec.vocab_size), hidden)
        self.layers = [make_layer(spec, trees, parameters, i) for i in range(spec.layers)]
        self.norm = parameters.norm("model.norm", spec.hidden_size)
        if tied:
            self.head = parameters.tied_head("model.embed_tokens", self.embedding, hidden)
        else:
            self.head = parameters.head("lm_head", spec.head_rows, hidden)

    def new_routes(self, rows: int) -> Tensor:
        """[layers with experts, rows, experts for each token]. Without experts, it is empty."""
        layers, per_token = self.spec.route_shape
        return torch.zeros(layers, rows, per_token, dtype=torch.int32, device=self.kernels.device)

    def forward(
        self,
        tokens: Tensor,
        cache: Attention,
        routes: Tensor,
        last_attention: Callable[[Tensor], Attention] | None = None,
        states: Recurrence | None = None,
        lora: Lora | None = None,
        features: FeatureRows | None = None,
    ) -> Tensor:
        """[rows] -> [rows, hidden], at the positions that `cache` and `states` were planned for.

        The first rows of `routes` get the experts that were chosen. `last_attention` takes the
        residual, and replaces `cache` in the last layer, as `HostCache.narrowing` does. A pass with
        `features` runs torch code between the kernels, so it cannot be captured.
        """
        own_routes = iter(routes[:, : len(tokens)])
        step = ForwardContext(self.kernels, cache, own_routes, self.peers, states, lora)
        residual = self.kernels.embed(tokens, self.embedding, self.spec.embedding_scale)
        if features:
            features.replace_embeddings(residual)
        change = None
        for index, layer in enumerate(self.layers):
            if last_attention and layer is self.layers[-1]:
                step = replace(step, cache=last_attention(residual))
            change = layer.forward(step, residual, change)
            if features:
                features.add_after_layer(index, residual)
        return self.kernels.add_rms_norm(change, residual, self.norm, self.spec.norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """Every rank must call it, and each gets all the logits."""
        logits = self.kernels.linear(hidden, self.head)
        if not self.peers:
            return logits
        return self.kernels.call(partial(join_columns, self.peers), logits, self.spec.vocab_size)
