"""The KV cache on the device, and the attention of one step over it."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollout_engine.arrays import Ints, ceil_div
from rollout_engine.cache.layout import PAGE_SIZE, AttentionMetadata
from rollout_engine.errors import CheckpointError
from rollout_engine.kernels.cuda import attention, latent_attention
from rollout_engine.kernels.cuda.attention import (
    MAX_GROUP,
    DevicePlan,
    Partials,
    can_quantise,
)
from rollout_engine.kernels.cuda.attention_plan import AttentionPlan, plan_attention
from rollout_engine.kernels.cuda.flashinfer_attention import (
    WORKSPACE_BYTES,
    FlashInferAttention,
    Levels,
)
from rollout_engine.kernels.cuda.fp8 import new_operand
from rollout_engine.kernels.cuda.pages import check_pairs, copy_pages
from rollout_engine.kernels.cuda.rope import Mrope, move_keys, store_keys_and_values
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.protocol import CacheShape, HeadNorm
from rollout_engine.kernels.quantised import FP8, Operand, plain, unquantised_dtype
from rollout_engine.kernels.sum_tree import PartialSums
from rollout_engine.media import ROPE_AXES

_MAX_HEAD_DIM = 256
_MAX_LATENT, _MAX_LATENT_ROTARY = 512, 64  # a block of each must fit in shared memory


@dataclass(frozen=True)
class CacheOptions:
    dtype: torch.dtype
    partials: int  # each row of a step needs one; the rest let long contexts be spread
    batch_invariant: bool = True

    def workspace_bytes(self, shape: CacheShape) -> int:
        library = 0 if self.batch_invariant else WORKSPACE_BYTES
        return self.partials * shape.heads * (shape.value_dim + 2) * 4 + library


def check_shape(shape: CacheShape) -> None:
    group = shape.heads // shape.kv_heads
    if shape.latent:
        assert shape.kv_heads == 1
        if shape.value_dim > _MAX_LATENT or shape.rotary_dim > _MAX_LATENT_ROTARY:
            raise CheckpointError(
                f"the CUDA back end takes a kv_lora_rank of up to {_MAX_LATENT} and a "
                f"qk_rope_head_dim of {_MAX_LATENT_ROTARY}; the model has {shape.value_dim} and "
                f"{shape.rotary_dim}"
            )
    elif group > MAX_GROUP or shape.head_dim > _MAX_HEAD_DIM:
        raise CheckpointError(
            f"the CUDA back end takes up to {MAX_GROUP} query heads for each key head and a "
            f"head_dim of {_MAX_HEAD_DIM}; the model has {group} and {shape.head_dim}"
        )


def page_shape(shape: CacheShape, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """FlashInfer's "HND": a head's keys in a page are contiguous. Latents have no values.

    In FP8, further slots hold their fp32 scales, and end on a multiple of 16 bytes.
    """
    slots = PAGE_SIZE
    if dtype == FP8:
        slots += ceil_div(4 * PAGE_SIZE, shape.head_dim)
        slots += -slots % (16 // math.gcd(16, shape.head_dim))
    return 1 if shape.latent else 2, shape.kv_heads, slots, shape.head_dim


class CudaCache:
    def __init__(
        self,
        target: Target,
        shape: CacheShape,
        pages: int,
        rotary: Tensor,
        options: CacheOptions,
        output_dtype: torch.dtype,
    ) -> None:
        check_shape(shape)
        self._target = target
        self._shape = shape
        self._attention = latent_attention if shape.latent else attention
        quantises = shape.quantises_result and not shape.latent
        quantises = quantises and can_quantise(shape.heads, shape.head_dim)
        self._output_dtype = output_dtype if quantises else unquantised_dtype(output_dtype)
        self._rotary = rotary.to(target.device).contiguous()
        self._ropes = self._send(np.array(shape.ropes)) if shape.ropes else None
        self._axes = self._send(np.array(shape.mrope_axes)) if shape.mrope_axes else None
        page = page_shape(shape, options.dtype)
        self.pool = target.allocate("cache", (shape.layers, pages, *page), options.dtype)
        self._partials = self._new_partials(options.partials)
        self.tile_sizes = self._attention.tile_sizes(target, shape, options.dtype)
        self._library = None
        if not options.batch_invariant and FlashInferAttention.can_serve(shape, options.dtype):
            workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=target.device)
            self._library = FlashInferAttention(shape, options.dtype, workspace)

    def prepare(self, layout: AttentionMetadata, rows: int) -> AttentionPlan:
        """For a step that is padded to `rows`. Send it to the device, then `bind` it."""
        return plan_attention(layout, rows, self.tile_sizes, len(self._partials.values))

    def rope_positions(self, layout: AttentionMetadata, rows: int) -> Ints | None:
        """Padded likewise. With M-RoPE every step has them, so that one graph serves text too."""
        if self._axes is None:
            return None
        given = (
            layout.positions[:, None] if layout.rope_positions is None else layout.rope_positions
        )
        positions = np.zeros((rows, ROPE_AXES), np.int32)
        positions[: len(given)] = given
        assert positions.max(initial=0) < len(self._rotary)  # the kernel would read beyond it
        return positions

    @property
    def has_library(self) -> bool:
        return self._library is not None

    def library_levels(self, layout: AttentionMetadata) -> Levels | None:
        """If FlashInfer can serve the step."""
        return Levels.of(layout) if self._library else None

    def bind(self, plan: DevicePlan, levels: Levels | None = None) -> None:
        self._plan, self._levels = plan, levels
        if self._library:
            self._library.start_step()

    def plan(self, layout: AttentionMetadata) -> None:
        count = len(layout.positions)
        if count > len(self._partials.values):  # exact mode repeats some rows for each branch
            self._partials = self._new_partials(count)
        plan = self.prepare(layout, count)
        rows, work, page_table = map(self._send, (*plan, layout.pages))
        positions = self.rope_positions(layout, count)
        sent = None if positions is None else self._send(positions)
        self.bind(DevicePlan(rows, work, page_table, plan.tiles, sent), self.library_levels(layout))

    def attention(
        self, layer: int, qkv: Tensor | PartialSums, window: int | None, norm: HeadNorm | None
    ) -> Operand:
        target, plan, pages, levels = self._target, self._plan, self.pool[layer], self._levels
        shape, rotary = self._shape, self._shape.rotary_of(layer, self._rotary)
        mrope = None
        if plan.rope_positions is not None and self._axes is not None:
            mrope = Mrope(plan.rope_positions, self._axes)
        queries = store_keys_and_values(target, shape, qkv, plan.rows, rotary, pages, norm, mrope)
        # A product quantises what comes to it plain.
        dtype = unquantised_dtype(self._output_dtype) if levels else self._output_dtype
        y = new_operand(target, (len(queries.rotated), shape.heads * shape.value_dim), dtype)
        if (library := self._library) and levels:
            target.submit(
                lambda: plain(y).copy_(
                    library.attend(queries.rotated, pages, levels, window).flatten(1)
                )
            )
        else:
            self._attention.attend(
                target,
                shape,
                queries,
                plan,
                self.tile_sizes,
                rotary,
                pages,
                self._partials,
                window,
                y,
            )
        return y

    def copy_pages(self, copies: Ints) -> None:
        check_pairs(copies, self.pool.shape[1], self.pool.shape[1])
        copy_pages(self._target, self.pool, self.pool, self._send(copies))

    def move_keys(self, moves: Ints) -> None:
        self.move_sent_keys(self._send(moves))

    def move_sent_keys(self, moves: Tensor) -> None:
        if moves.numel():
            move_keys(self._target, self._shape, moves, self._rotary, self._ropes, self.pool)

    def _new_partials(self, count: int) -> Partials:
        allocate, heads = partial(self._target.allocate, "cache"), self._shape.heads
        sizes = (self._shape.value_dim, 2)
        return Partials(*(allocate((count, heads, size), torch.float32) for size in sizes))

    def _send(self, array: Ints) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array, np.int32)).to(self._target.device)
