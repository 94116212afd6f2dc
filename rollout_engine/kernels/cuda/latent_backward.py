"""The backward pass of latent attention over a prefix tree.

A latent head is too wide for a program to hold with its gradient, as `attention_backward.py` does.
But it is also so wide that a score takes far longer to compute than to store. So one kernel stores
the weights and the scores' gradients for each visible pair of blocks, and two more multiply them
with the keys and the queries. The pairs go in passes that fit a workspace of bounded size.

Every program owns all that it writes, so the same input always gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels.cuda.attention import NO_PEAK, NO_WINDOW, score_scale
from rollout_engine.kernels.cuda.attention_backward import add_to_statistics, visible
from rollout_engine.kernels.cuda.backward_heads import angles_of_rows, rotate_back, rotate_heads
from rollout_engine.kernels.cuda.backward_plan import (
    OWNER,
    PAIR,
    Pass,
    in_whole_blocks,
    plan_passes,
    plan_visits,
)
from rollout_engine.kernels.cuda.language import (
    INFINITY,
    MAX_REGISTERS,
    Block,
    Pointer,
    Scalar,
    bound,
    dot,
    narrow,
    padded,
)
from rollout_engine.kernels.cuda.records import word, words
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.cuda.upload import Upload
from rollout_engine.kernels.protocol import CacheShape
from rollout_engine.kernels.training import TreeMask

_WORKSPACE_BYTES = 512 << 20  # more only if one block of queries needs it

PAIR_WORDS, QUERY_BLOCK = words(PAIR), word(PAIR, "query_block")
KEY_BLOCK, PLACE = word(PAIR, "key_block"), word(PAIR, "place")
OWNER_WORDS, OWN_BLOCK = words(OWNER), word(OWNER, "block")
FIRST_PAIR, END_PAIR = word(OWNER, "first_pair"), word(OWNER, "end_pair")


class LatentAttentionBackward:
    """An `AttentionBackward` whose products are in `dtype`."""

    def __init__(
        self,
        target: Target,
        shape: CacheShape,
        rotary: Tensor,
        mask: TreeMask,
        kv_dtype: torch.dtype,
        dtype: torch.dtype,
    ) -> None:
        self._target, self._shape, self._dtypes = target, shape, (kv_dtype, dtype)
        self._block = 32 if dtype == torch.float32 else 64  # fp32 is off the tensor cores
        self._mask = in_whole_blocks(mask, self._block)
        self._angles = angles_of_rows(target, shape, rotary, mask)
        self._positions, self._ends = Upload(target).send(self._mask[:2])
        self._plans: dict[int | None, list[list[Tensor]]] = {}  # by window

    def __call__(self, qkv: Tensor, dy: Tensor, window: int | None) -> Tensor:
        target, shape, block, positions = self._target, self._shape, self._block, self._positions
        window = min(window, NO_WINDOW) if window else None  # it must fit 32 bits
        heads, width = shape.heads, ceil_div(shape.head_dim, block) * block
        columns = min(padded(width), 2 * block)
        inputs = qkv.contiguous(), dy.contiguous(), self._angles, len(positions)
        operands = rotate_heads(target, shape, *inputs, width, *self._dtypes)
        statistics = target.empty((len(operands) // block, heads, 2, block), torch.float32)
        gradients = target.empty((len(operands), heads + 1, width), torch.float32)
        target.submit(gradients[:, heads].zero_)  # each pass adds to the keys'
        passes = self._plan(window)
        most_pairs = max(pairs.nbytes for pairs, *_ in passes) // PAIR.itemsize
        workspace = target.empty((most_pairs, heads, 2, block, block), operands.dtype)

        sizes = {"HEADS": heads, "WIDTH": width, "BLOCK": block, "maxnreg": MAX_REGISTERS}
        scores = (operands, positions, self._ends, window, statistics)
        of_scores = {"SCALE": score_scale(shape), **sizes}
        products, of_products = (operands, workspace, gradients), {"COLUMNS": columns, **sizes}
        for pairs, queries, pairs_by_key, keys in passes:
            query_blocks, key_blocks = (each.nbytes // OWNER.itemsize for each in (queries, keys))
            parts = ceil_div(width, columns)
            target.launch(
                _latent_statistics, (query_blocks * heads,), queries, pairs, *scores, **of_scores
            )
            target.launch(
                _latent_weights,
                (pairs.nbytes // PAIR.itemsize * heads,),
                *(pairs, *scores, workspace),
                SOFTMAX_SCALE=shape.softmax_scale,
                **of_scores,
            )
            target.launch(
                _latent_queries,
                (query_blocks * heads * parts,),
                queries,
                pairs,
                *products,
                **of_products,
            )
            target.launch(
                _latent_keys, (key_blocks * parts,), keys, pairs_by_key, *products, **of_products
            )
        return rotate_back(target, shape, gradients, self._angles, scale=1.0)

    def _plan(self, window: int | None) -> list[list[Tensor]]:
        """The arrays of each `Pass`, on the device."""
        if window not in self._plans:
            of_queries, _ = plan_visits(self._mask, self._block, window)
            pair_bytes = self._shape.heads * 2 * self._block**2 * self._dtypes[1].itemsize
            passes = plan_passes(of_queries, _WORKSPACE_BYTES // pair_bytes)
            sent = Upload(self._target).send([array for each in passes for array in each])
            count = len(Pass._fields)
            self._plans[window] = [sent[at : at + count] for at in range(0, len(sent), count)]
        return self._plans[window]


@triton.jit
def _tile(
    first_head: Pointer,
    block: Scalar,
    head: Scalar,
    column: Block,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Pointer:
    """These columns of one head in a block of rows, where a row has HEADS."""
    within = tl.arange(0, BLOCK)[:, None] * (HEADS * WIDTH) + column
    return first_head + (block.to(tl.int64) * (BLOCK * HEADS) + head) * WIDTH + within


@triton.jit
def _in_workspace(
    workspace: Pointer, place: Scalar, head: Scalar, HEADS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[Pointer, Pointer]:
    """A pair's weights and the gradients of its scores, as [queries, keys]."""
    within = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = workspace + (place.to(tl.int64) * HEADS + head) * (2 * BLOCK * BLOCK) + within
    return weights, weights + BLOCK * BLOCK


@triton.jit
def _scores_and_weight_gradients(
    pair: Pointer,
    head: Scalar,
    operands: Pointer,
    positions: Pointer,
    ends: Pointer,
    window: Scalar,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[Block, Block]:
    """`dy` has zeros in the rotary columns, so a key serves as its value."""
    ALL_HEADS: tl.constexpr = 2 * HEADS + 1
    query_block, key_block = tl.load(pair + QUERY_BLOCK), tl.load(pair + KEY_BLOCK)
    index = tl.arange(0, BLOCK)
    at_q = _tile(operands, query_block, head, index[None, :], ALL_HEADS, WIDTH, BLOCK)
    at_k = _tile(operands, key_block, HEADS, index[None, :], ALL_HEADS, WIDTH, BLOCK)
    scores, dweights = (
        tl.full((BLOCK, BLOCK), 0, tl.float32),
        tl.full((BLOCK, BLOCK), 0, tl.float32),
    )
    for column in range(0, WIDTH, BLOCK):
        k = tl.trans(tl.load(at_k + column))
        scores = dot(tl.load(at_q + column), k, scores)
        dweights = dot(tl.load(at_q + (HEADS + 1) * WIDTH + column), k, dweights)
    query, key = query_block * BLOCK + index[:, None], key_block * BLOCK + index[None, :]
    return tl.where(visible(query, key, positions, ends, window), scores, -INFINITY), dweights


@triton.jit(do_not_specialize=["window"])
def _latent_statistics(
    owners: Pointer,
    pairs: Pointer,
    operands: Pointer,
    positions: Pointer,
    ends: Pointer,
    window: Scalar,
    statistics: Pointer,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Those that `attention_backward.py` defines, for one head of a block of queries."""
    owner, head = owners + tl.program_id(0) // HEADS * OWNER_WORDS, tl.program_id(0) % HEADS
    peak = tl.full((BLOCK,), NO_PEAK, tl.float32)
    total, mean = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    for index in range(bound(tl.load(owner + FIRST_PAIR)), bound(tl.load(owner + END_PAIR))):
        scores, dweights = _scores_and_weight_gradients(
            pairs + index * PAIR_WORDS, head, operands, positions, ends, window, HEADS, WIDTH, BLOCK
        )
        peak, total, mean = add_to_statistics(peak, total, mean, scores, dweights, SCALE)
    block = tl.load(owner + OWN_BLOCK).to(tl.int64)
    at = statistics + (block * HEADS + head) * 2 * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, peak + tl.log2(total))
    tl.store(at + BLOCK, mean / total)


@triton.jit(do_not_specialize=["window"])
def _latent_weights(
    pairs: Pointer,
    operands: Pointer,
    positions: Pointer,
    ends: Pointer,
    window: Scalar,
    statistics: Pointer,
    workspace: Pointer,
    SOFTMAX_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills the workspace for one head of a pair."""
    pair, head = pairs + tl.program_id(0) // HEADS * PAIR_WORDS, tl.program_id(0) % HEADS
    scores, dweights = _scores_and_weight_gradients(
        pair, head, operands, positions, ends, window, HEADS, WIDTH, BLOCK
    )
    block = tl.load(pair + QUERY_BLOCK).to(tl.int64)
    at = statistics + (block * HEADS + head) * 2 * BLOCK + tl.arange(0, BLOCK)[:, None]
    weights = tl.exp2(tl.fma(scores, SCALE, -tl.load(at)))
    dscores = weights * (dweights - tl.load(at + BLOCK)) * SOFTMAX_SCALE
    at_weights, at_dscores = _in_workspace(workspace, tl.load(pair + PLACE), head, HEADS, BLOCK)
    tl.store(at_weights, narrow(weights, workspace.dtype.element_ty))
    tl.store(at_dscores, narrow(dscores, workspace.dtype.element_ty))


@triton.jit
def _latent_queries(
    owners: Pointer,
    pairs: Pointer,
    operands: Pointer,
    workspace: Pointer,
    gradients: Pointer,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The gradient of COLUMNS of one head, for a block of queries."""
    PARTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    job = tl.program_id(0)
    owner, head = owners + job // (HEADS * PARTS) * OWNER_WORDS, job // PARTS % HEADS
    column = job % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    dq = tl.full((BLOCK, COLUMNS), 0, tl.float32)
    for index in range(bound(tl.load(owner + FIRST_PAIR)), bound(tl.load(owner + END_PAIR))):
        key_block = tl.load(pairs + index * PAIR_WORDS + KEY_BLOCK)
        at_k = _tile(operands, key_block, HEADS, column, 2 * HEADS + 1, WIDTH, BLOCK)
        _, at_dscores = _in_workspace(workspace, tl.cast(index, tl.int64), head, HEADS, BLOCK)
        dq = dot(tl.load(at_dscores), tl.load(at_k, column < WIDTH, 0.0), dq)
    at = _tile(gradients, tl.load(owner + OWN_BLOCK), head, column, HEADS + 1, WIDTH, BLOCK)
    tl.store(at, dq, column < WIDTH)


@triton.jit
def _latent_keys(
    owners: Pointer,
    pairs: Pointer,
    operands: Pointer,
    workspace: Pointer,
    gradients: Pointer,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds to the gradient of COLUMNS of a block of latents, both as keys and as values."""
    PARTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    owner = owners + tl.program_id(0) // PARTS * OWNER_WORDS
    column = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, end = tl.load(owner + FIRST_PAIR), tl.load(owner + END_PAIR)
    dk = tl.full((BLOCK, COLUMNS), 0, tl.float32)
    # For each head of each pair, the weights meet `dy`, and then the scores' gradients meet `q`.
    for step in range(bound(first * 2 * HEADS), bound(end * 2 * HEADS)):
        pair = pairs + step // (2 * HEADS) * PAIR_WORDS
        head, second = step // 2 % HEADS, step % 2
        at_weights, _ = _in_workspace(workspace, tl.load(pair + PLACE), head, HEADS, BLOCK)
        factors = tl.load(at_weights + second * BLOCK * BLOCK)
        operand, block = head + (1 - second) * (HEADS + 1), tl.load(pair + QUERY_BLOCK)
        at = _tile(operands, block, operand, column, 2 * HEADS + 1, WIDTH, BLOCK)
        dk = dot(tl.trans(factors), tl.load(at, column < WIDTH, 0.0), dk)
    at = _tile(gradients, tl.load(owner + OWN_BLOCK), HEADS, column, HEADS + 1, WIDTH, BLOCK)
    tl.store(at, tl.load(at, column < WIDTH) + dk, column < WIDTH)
