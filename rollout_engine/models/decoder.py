"""The decoder that Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE share."""

from functools import partial

import torch
from torch import Tensor

from rollout_engine.kernels.peers import Peers, join_columns
from rollout_engine.kernels.protocol import Attention, HeadNorm, Operations
from rollout_engine.kernels.sum_tree import Sums
from rollout_engine.models.feed_forward import Mixture, Mlp
from rollout_engine.models.parameters import Parameters
from rollout_engine.models.spec import ModelSpec
from rollout_engine.models.sum_trees import SumTrees


class Layer:
    def __init__(
        self, spec: ModelSpec, trees: SumTrees, parameters: Parameters, index: int
    ) -> None:
        name, hidden, shape = f"model.layers.{index}", spec.hidden_size, spec.cache_shape
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        attention = f"{name}.self_attn"

        self.attention_norm = parameters.vector(f"{name}.input_layernorm", hidden)
        self.qkv = parameters.matrix(
            {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv},
            trees.qkv,
            spec.qkv_bias,
        )
        self.head_norm = None
        if spec.head_norm:
            self.head_norm = HeadNorm(
                parameters.vector(f"{attention}.q_norm", shape.head_dim),
                parameters.vector(f"{attention}.k_norm", shape.head_dim),
                spec.norm_eps,
            )
        self.output = parameters.matrix(
            {f"{attention}.o_proj": hidden}, trees.output, spec.output_bias
        )

        self.mlp_norm = parameters.vector(f"{name}.post_attention_layernorm", hidden)
        self.mlp: Mlp | Mixture
        if spec.experts and index in spec.experts.layers:
            self.mlp = Mixture(spec.experts, hidden, trees, parameters, f"{name}.mlp")
        else:
            self.mlp = Mlp(spec, trees, parameters, f"{name}.mlp")


class Decoder:
    """For a shard of a model, `peers` hold the other shards."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Operations,
        dtype: torch.dtype,
        tied: bool,
        peers: Peers | None = None,
    ) -> None:
        self._peers = peers
        self.spec = spec
        self.kernels = kernels
        parameters = self.parameters = Parameters(kernels, dtype)
        self.embedding = parameters.table("model.embed_tokens", spec.vocab_size, spec.hidden_size)
        trees = SumTrees.of(spec, dtype)
        self.layers = [Layer(spec, trees, parameters, i) for i in range(spec.cache_shape.layers)]
        self.norm = parameters.vector("model.norm", spec.hidden_size)
        self.head = self.embedding
        if not tied:
            self.head = parameters.table("lm_head", spec.head_rows, spec.hidden_size)

    def new_routes(self, rows: int) -> Tensor:
        """[layers with experts, rows, experts for each token]. Without experts, it is empty."""
        layers, per_token = self.spec.route_shape
        return torch.zeros(layers, rows, per_token, dtype=torch.int32, device=self.kernels.device)

    def forward(self, tokens: Tensor, cache: Attention, routes: Tensor) -> Tensor:
        """[rows] -> [rows, hidden], at the positions that `cache` was planned for.

        The first rows of `routes` get the experts that were chosen.
        """
        kernels, eps = self.kernels, self.spec.norm_eps
        chosen = iter(routes[:, : len(tokens)])
        residual = kernels.embed(tokens, self.embedding)
        change = None
        for index, layer in enumerate(self.layers):
            x = kernels.norm_operand(change, residual, layer.attention_norm, eps)
            qkv = kernels.linear_parts(x, layer.qkv)
            x = cache.attention(index, qkv, self.spec.windows[index], layer.head_norm)
            change = self._whole(kernels.linear_parts(x, layer.output))
            if isinstance(layer.mlp, Mixture):
                x = kernels.add_rms_norm(change, residual, layer.mlp_norm, eps)
                change = self._whole(layer.mlp.forward(kernels, x, next(chosen)))
            else:
                x = kernels.norm_operand(change, residual, layer.mlp_norm, eps)
                change = self._whole(layer.mlp.forward(kernels, x))
        return kernels.add_rms_norm(change, residual, self.norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """Every rank must call it, and each gets all the logits."""
        logits = self.kernels.linear(hidden, self.head)
        if not self._peers:
            return logits
        return self.kernels.call(partial(join_columns, self._peers), logits, self.spec.vocab_size)

    def _whole(self, change: Sums) -> Sums:
        return self.kernels.all_reduce(change, self._peers) if self._peers else change
