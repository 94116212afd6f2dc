"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

import torch
from torch import Tensor

from rollout_engine.kernels.protocol import Attention, Combine, HeadNorm, Operations
from rollout_engine.models.parameters import Parameters
from rollout_engine.models.spec import ModelSpec


class Layer:
    def __init__(self, spec: ModelSpec, parameters: Parameters, name: str) -> None:
        hidden, inner, shape = spec.hidden_size, spec.intermediate_size, spec.cache_shape
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"

        self.attention_norm = parameters.vector(f"{name}.input_layernorm", hidden)
        self.qkv = parameters.matrix(
            {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv},
            hidden,
            spec.qkv_bias,
        )
        self.head_norm = None
        if spec.head_norm:
            self.head_norm = HeadNorm(
                parameters.vector(f"{attention}.q_norm", shape.head_dim),
                parameters.vector(f"{attention}.k_norm", shape.head_dim),
                spec.norm_eps,
            )
        self.output = parameters.matrix({f"{attention}.o_proj": hidden}, q, spec.output_bias)

        self.mlp_norm = parameters.vector(f"{name}.post_attention_layernorm", hidden)
        self.gate_up = parameters.matrix(
            {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, spec.mlp_bias, gated=True
        )
        self.down = parameters.matrix({f"{mlp}.down_proj": hidden}, inner, spec.mlp_bias)


class Decoder:
    """For a shard of a model, `combine` adds the other shards' results to its own."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Operations,
        dtype: torch.dtype,
        tied: bool,
        combine: Combine | None = None,
    ) -> None:
        self._combine = combine
        self.spec = spec
        self.kernels = kernels
        parameters = self.parameters = Parameters(kernels, dtype)
        self.embedding = parameters.table("model.embed_tokens", spec.vocab_size, spec.hidden_size)
        self.layers = [
            Layer(spec, parameters, f"model.layers.{i}") for i in range(spec.cache_shape.layers)
        ]
        self.norm = parameters.vector("model.norm", spec.hidden_size)
        self.head = self.embedding
        if not tied:
            self.head = parameters.table("lm_head", spec.vocab_size, spec.hidden_size)

    def forward(self, tokens: Tensor, cache: Attention) -> Tensor:
        """[rows] -> [rows, hidden], at the positions that `cache` was planned for."""
        kernels, eps = self.kernels, self.spec.norm_eps
        residual = kernels.embed(tokens, self.embedding)
        change = None
        for index, layer in enumerate(self.layers):
            x = kernels.norm_operand(change, residual, layer.attention_norm, eps)
            x = kernels.linear(x, layer.qkv)
            x = cache.attention(index, x, self.spec.windows[index], layer.head_norm)
            change = self._whole(kernels.linear(x, layer.output))
            x = kernels.norm_operand(change, residual, layer.mlp_norm, eps)
            x = kernels.linear_operand(x, layer.gate_up)
            change = self._whole(kernels.linear(x, layer.down))
        return kernels.add_rms_norm(change, residual, self.norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head)

    def _whole(self, change: Tensor) -> Tensor:
        if self._combine:
            self.kernels.call(self._combine, change)
        return change
