"""The least time in which a machine could produce given rollouts.

Each step costs the larger of its arithmetic at the peak rate and its reads at the streaming
rate. The ideal engine prefills all prompts in one step, then decodes every live rollout in each
later one. It reads weights and the cache in our engine's types, reads a prompt's cache once
for its whole group, and computes logits only where it samples. Everything else is free.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Limits:
    gflops: float
    gb_per_second: float
    int8_gops: float = 0  # or 0 if it was not measured

    def seconds(self, flops: float, read_bytes: float) -> float:
        return max(flops / self.gflops, read_bytes / self.gb_per_second) / 1e9


@dataclass(frozen=True)
class ModelShape:
    layers: int  # with attention
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    weight_bytes: float
    kv_bytes: int = 4
    other_weights: int = 0  # of recurrent layers, and of the gates on attention
    state_values: int = 0  # of one sequence, in the matrices of recurrent layers

    @property
    def body_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim  # q and o, k and v
        return self.layers * self.hidden * (attention + 3 * self.intermediate) + self.other_weights

    @property
    def head_weights(self) -> int:
        return self.vocab * self.hidden

    def flops(self, rows: int, sampled_rows: int, attended: int, product_cost: float = 1) -> float:
        """`attended` counts pairs of a query and a key, each a product with k and one with v."""
        attention = 2 * self.layers * self.heads * self.head_dim * attended
        products = self.body_weights * rows + self.head_weights * sampled_rows
        recurrence = 3 * self.state_values * rows  # for the key, the query and the update
        return 2 * (product_cost * products + attention + recurrence)

    def read_bytes(self, cached_tokens: int, sequences: int = 0) -> float:
        cache = 2 * self.layers * self.kv_heads * self.head_dim * cached_tokens * self.kv_bytes
        cache += 4 * self.state_values * sequences
        return (self.body_weights + self.head_weights) * self.weight_bytes + cache


def least_seconds(
    shape: ModelShape,
    limits: Limits,
    prompt_lengths: Sequence[int],
    lengths: Sequence[Sequence[int]],
    in_int8: bool = False,
) -> float:
    """`lengths[g][i]` is the number of tokens that rollout `i` of prompt `g` generated.

    In int8, the products with weights run at the integer rate, and the cache has 16 bits.
    """
    cost = limits.gflops / limits.int8_gops if in_int8 and limits.int8_gops else 1
    if in_int8:
        shape = replace(shape, weight_bytes=1 + 4 / 128, kv_bytes=2)
    causal_pairs = sum(p * (p + 1) // 2 for p in prompt_lengths)
    prefill = shape.flops(sum(prompt_lengths), len(prompt_lengths), causal_pairs, cost)
    total = limits.seconds(prefill, shape.read_bytes(0))

    # Prefill yields each rollout's first token; step t feeds its t-th and yields the next.
    for t in range(1, max(map(max, lengths))):
        rows = attended = cached = 0
        for prompt, group in zip(prompt_lengths, lengths, strict=True):
            if live := sum(length > t for length in group):
                rows += live
                attended += live * (prompt + t)
                cached += prompt + live * t
        flops = shape.flops(rows, rows, attended, cost)
        total += limits.seconds(flops, shape.read_bytes(cached, rows))
    return total
