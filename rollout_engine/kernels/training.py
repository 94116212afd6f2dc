"""What a back end adds for a trainer's pass. The defaults, in plain torch, are the definitions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.functional import vjp

from rollout_engine.arrays import Ints
from rollout_engine.kernels.formats import Epilogue, Matrix, MatrixSpec
from rollout_engine.kernels.protocol import CacheShape, Kernels
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.reference import (
    gated,
    keys_and_values,
    mrope_angles,
    rotate,
    split_heads,
)
from rollout_engine.kernels.rounding import rounded

# For a trainer's head. Each run of rows passes over the head's whole gradient, which a GPU hides
# only behind many more rows.
LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}


class TreeMask(NamedTuple):
    """Rows that form trees of tokens, in depth-first order, and attend to their ancestors.

    Row `q` sees row `k` if `k <= q < subtree_ends[k]`. A root has position 0.
    """

    positions: Ints
    subtree_ends: Ints
    rope_positions: Ints | None = None  # [rows, 3], heeded with `CacheShape.mrope_axes`


# From `qkv` after any norm of its heads, the gradient of attention's result, and the window, it
# gives the gradient of `qkv`. All are in fp32. Keys and values are rounded as in the cache.
AttentionBackward = Callable[[Tensor, Tensor, int | None], Tensor]


@dataclass(frozen=True)
class TrainingKernels:
    """Only the forward kernels promise the engine's bits. Gradients come and go in fp32."""

    forward: Kernels

    @property
    def backward_dtype(self) -> torch.dtype:
        """Of the operands of the backward pass's products."""
        return torch.float32

    def new_matrix(self, spec: MatrixSpec) -> Matrix:
        """For `linear`, without an epilogue. It may go on reading the tensors that it is given."""
        return self.forward.new_matrix(spec)

    def linear(self, x: Operand, matrix: Matrix) -> Tensor:
        return self.forward.linear(x, matrix)

    def swiglu(self, halves: Tensor, epilogue: Epilogue = Epilogue.SWIGLU) -> Operand:
        """What a gated matrix's `linear_operand` gives, from its sums as [rows, gate and up]."""
        return gated(halves, epilogue).to(self.forward.operand_dtype)

    def swiglu_backward(
        self, halves: Tensor, dy: Tensor, epilogue: Epilogue = Epilogue.SWIGLU
    ) -> Tensor:
        """`halves` is in `backward_dtype`."""
        gradient: Tensor = vjp(partial(gated, epilogue=epilogue), halves.to(dy.dtype), dy)[1]
        return gradient

    def rms_norm_backward(
        self, x: Tensor, weight: Tensor, eps: float, dy: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and of `weight`."""
        scale = torch.rsqrt(x.square().mean(1, keepdim=True) + eps)
        unit, scaled = x * scale, dy * weight
        along = (scaled * unit).mean(1, keepdim=True)
        return (scaled - unit * along) * scale, (dy * unit).sum(0)

    def plan_attention_backward(
        self, shape: CacheShape, rotary: Tensor, mask: TreeMask
    ) -> AttentionBackward:
        """Once for all layers that share `rotary`, which is one contiguous table on the host.

        So `shape.ropes` is not read. In a latent shape, a key's gradient includes its value's.
        """
        attend = partial(_tree_attention, shape, rotary, self.forward.kv_dtype, mask)
        return lambda qkv, dy, window: vjp(partial(attend, window), qkv, dy)[1]


def _tree_attention(
    shape: CacheShape,
    rotary: Tensor,
    kv_dtype: torch.dtype,
    mask: TreeMask,
    window: int | None,
    qkv: Tensor,
) -> Tensor:
    positions, ends = (torch.from_numpy(array).to(qkv.device) for array in mask[:2])
    angles = rotary[torch.from_numpy(mask.positions)]
    if shape.mrope_axes and mask.rope_positions is not None:
        angles = mrope_angles(rotary, torch.from_numpy(mask.rope_positions), shape.mrope_axes)
    angles, rows = angles.to(qkv.device), torch.arange(len(qkv), device=qkv.device)
    visible = (rows <= rows[:, None]) & (rows[:, None] < ends)
    if window:
        visible &= positions[:, None] - positions < window
    q, k, v = split_heads(qkv, shape, None)
    k, v = keys_and_values(rounded(torch.cat([rotate(k, angles), v], dim=1), kv_dtype), shape)
    scores = torch.einsum("qhd,khd->hqk", rotate(q, angles), k) * shape.softmax_scale
    weights = scores.masked_fill(~visible, -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)
