"""What comes before and after the recurrence. A program takes one head of a few rows.

The heads are those of the convolution's channels: the queries, the keys, and then the values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.kernels import delta_rule
from rollout_engine.kernels.cuda.delta_rule import PAGE, LayerSlots, Tokens
from rollout_engine.kernels.cuda.fp8 import new_operand, pointers, quantise_results
from rollout_engine.kernels.cuda.language import Block, Pointer, Scalar, narrow, padded
from rollout_engine.kernels.cuda.partial_sums import load_sum
from rollout_engine.kernels.cuda.state_plan import (
    EARLIER_ROWS,
    POSITION,
    ROW_WORDS,
    SOURCE,
    TARGET,
    StatePlan,
)
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.delta_rule import DeltaWeights, RecurrentShape
from rollout_engine.kernels.quantised import Operand
from rollout_engine.kernels.sum_tree import PartialSums

UNIT_EPS = tl.constexpr(delta_rule.UNIT_EPS)
_ROWS = 16  # they share the weights, and the inputs that neighbours read stay in L1


def convolve(
    target: Target,
    shape: RecurrentShape,
    plan: StatePlan[Tensor],
    slots: LayerSlots,
    qkvz: PartialSums,
    ba: PartialSums,
    weights: DeltaWeights,
) -> Tokens:
    """It also copies the inputs that a new page needs from its run's source to its own slot."""
    rows = qkvz.nodes.shape[1]
    tokens = Tokens(
        target.empty((rows, shape.channels), slots.keys.dtype),
        target.empty((rows, shape.value_heads, 2), torch.float32),
    )
    target.launch(
        _convolve,
        _grid(shape, rows),
        *(plan.rows, qkvz.nodes, ba.nodes, slots.inputs, *tokens),
        *(weights.conv, weights.a_log, weights.dt_bias, rows),
        FANOUTS=qkvz.fanouts,
        BA_FANOUTS=ba.fanouts,
        QUERY_SCALE=shape.key_dim**-0.5,
        **_sizes(shape, slots),
    )
    return tokens


def norm_and_keep(
    target: Target,
    shape: RecurrentShape,
    plan: StatePlan[Tensor],
    slots: LayerSlots,
    qkvz: PartialSums,
    tokens: Tokens,
    outputs: Tensor,
    weights: DeltaWeights,
    dtype: torch.dtype,
) -> Operand:
    """The gated norm of `outputs`. It also stores the rows' inputs, keys and decays."""
    rows = len(outputs)
    y = new_operand(target, (rows, shape.value_features), dtype)
    target.launch(
        _norm_and_keep,
        _grid(shape, rows),
        *(plan.rows, qkvz.nodes, *tokens, outputs, slots.inputs, slots.keys, slots.log_decays),
        *(weights.norm, *pointers(y), weights.eps, rows),
        FANOUTS=qkvz.fanouts,
        SLOT_OPERANDS=slots.keys.stride(0),
        **_sizes(shape, slots),
    )
    return y


def _grid(shape: RecurrentShape, rows: int) -> tuple[int, int]:
    return ceil_div(rows, _ROWS), 2 * shape.key_heads + shape.value_heads


def _sizes(shape: RecurrentShape, slots: LayerSlots) -> dict[str, int]:
    dim = padded(max(shape.key_dim, shape.value_dim))
    return {
        "SLOT_FLOATS": slots.inputs.stride(0),
        "KEY_HEADS": shape.key_heads,
        "VALUE_HEADS": shape.value_heads,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
        "TAPS": shape.conv_size,
        "ROWS": _ROWS,
        "DIM": dim,
        "num_warps": max(_ROWS * dim // 256, 1),  # eight elements for each thread
    }


@triton.jit
def _own_rows(
    table: Pointer, rows: Scalar, ROWS: tl.constexpr
) -> tuple[Block, Block, Block, Block, Block]:
    """As columns: their indices, and their entries in the table."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at, real = table + row * ROW_WORDS, row < rows
    position, earlier = tl.load(at + POSITION, real, 0), tl.load(at + EARLIER_ROWS, real, 0)
    source, target = tl.load(at + SOURCE, real, -1), tl.load(at + TARGET, real, -1)
    return row, position, earlier, source.to(tl.int64), target.to(tl.int64)


@triton.jit
def _own_head(
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DIM: tl.constexpr
) -> tuple[Scalar, Block, Block]:
    """Its index among the value heads, which is negative for the others, its channels and mask."""
    head, dim = tl.program_id(1) - 2 * KEY_HEADS, tl.arange(0, DIM)[None, :]
    size = tl.where(head < 0, KEY_DIM, VALUE_DIM)
    return head, 2 * KEY_HEADS * KEY_DIM + head * size + dim, dim < size


@triton.jit
def _softplus(x: Block) -> Block:
    """The quotient undoes the rounding of 1 + small, which would swamp a slow decay."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
    return tl.maximum(x, 0.0) + log1p


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    table: Pointer,
    qkvz: Pointer,
    ba: Pointer,
    slot_inputs: Pointer,
    qkv: Pointer,
    gates: Pointer,
    conv: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    rows: Scalar,
    FANOUTS: tl.constexpr,
    BA_FANOUTS: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    COLUMNS: tl.constexpr = CHANNELS + VALUE_HEADS * VALUE_DIM
    row, position, earlier, source, target = _own_rows(table, rows, ROWS)
    head, channel, inside = _own_head(KEY_HEADS, KEY_DIM, VALUE_DIM, DIM)
    real, all_rows = source >= 0, tl.cast(rows, tl.int64)
    # In its source, a page that begins in place finds its earlier inputs where they belong.
    moves = (position % PAGE == 0) & (target >= 0) & (target != source)

    total = tl.full((ROWS, DIM), 0, tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        in_run = real & (back <= earlier) & inside
        x = load_sum(qkvz + (row - back) * COLUMNS + channel, in_run, all_rows * COLUMNS, FANOUTS)
        if tap < TAPS - 1:
            in_slot = real & (back > earlier) & (back <= position) & inside
            at = slot_inputs + (position - back) % (TAPS - 1 + PAGE) * CHANNELS + channel
            x = tl.where(in_run, x, tl.load(at + source * SLOT_FLOATS, in_slot, 0.0))
            moved = tl.load(at + source * SLOT_FLOATS, in_slot & moves)
            tl.store(at + target * SLOT_FLOATS, moved, in_slot & moves)
        # Loaded as a whole tile, the weights get the layout of the inputs.
        total += x * tl.load(conv + tap * CHANNELS + channel + 0 * row, inside, 0.0)
    activated = total / (1 + tl.exp(-total))

    if head < 0:
        scale = tl.rsqrt(tl.sum(activated * activated, 1, keep_dims=True) + UNIT_EPS)
        activated *= scale * tl.where(head < -KEY_HEADS, QUERY_SCALE, 1.0)
    else:
        own, stride = ba + row * (2 * VALUE_HEADS) + head, all_rows * (2 * VALUE_HEADS)
        b = load_sum(own, real, stride, BA_FANOUTS)
        a = load_sum(own + VALUE_HEADS, real, stride, BA_FANOUTS)
        log_decay = -tl.exp(tl.load(a_log + head)) * _softplus(a + tl.load(dt_bias + head))
        tl.store(gates + (row * VALUE_HEADS + head) * 2, 1 / (1 + tl.exp(-b)), real)
        tl.store(gates + (row * VALUE_HEADS + head) * 2 + 1, log_decay, real)
    tl.store(qkv + row * CHANNELS + channel, narrow(activated, qkv.dtype.element_ty), real & inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_and_keep(
    table: Pointer,
    qkvz: Pointer,
    qkv: Pointer,
    gates: Pointer,
    outputs: Pointer,
    slot_inputs: Pointer,
    slot_keys: Pointer,
    slot_log_decays: Pointer,
    norm: Pointer,
    y: Pointer,
    y_scales: Pointer,
    eps: Scalar,
    rows: Scalar,
    FANOUTS: tl.constexpr,
    SLOT_OPERANDS: tl.constexpr,
    SLOT_FLOATS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    KEY_FEATURES: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_FEATURES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEY_FEATURES + VALUE_FEATURES
    COLUMNS: tl.constexpr = CHANNELS + VALUE_FEATURES
    row, position, earlier, source, target = _own_rows(table, rows, ROWS)
    head, channel, inside = _own_head(KEY_HEADS, KEY_DIM, VALUE_DIM, DIM)
    kept, entry, stride = target >= 0, position % PAGE, tl.cast(rows, tl.int64) * COLUMNS
    qkvz += row * COLUMNS + channel

    if head >= 0:
        real, feature = (source >= 0) & inside, channel - 2 * KEY_FEATURES
        x = tl.load(outputs + row * VALUE_FEATURES + feature, real, 0.0)
        z = load_sum(qkvz + VALUE_FEATURES, real, stride, FANOUTS)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / VALUE_DIM + eps)
        x *= tl.load(norm + tl.arange(0, DIM)[None, :], inside, 0.0) * (z / (1 + tl.exp(-z)))
        if y_scales is None:
            results = narrow(x, y.dtype.element_ty)
        else:
            results, scale = quantise_results(x, inside, 1)
            tl.store(y_scales + row * VALUE_HEADS + head, scale, row < rows)
        tl.store(y + row * VALUE_FEATURES + feature, results, (row < rows) & inside)
        log_decay = tl.load(gates + (row * VALUE_HEADS + head) * 2 + 1, kept)
        tl.store(slot_log_decays + target * SLOT_FLOATS + head * PAGE + entry, log_decay, kept)
    elif head >= -KEY_HEADS:
        keys = tl.load(qkv + row * CHANNELS + channel, kept & inside)
        key = entry * KEY_FEATURES + channel - KEY_FEATURES
        tl.store(slot_keys + target * SLOT_OPERANDS + key, keys, kept & inside)

    # A page's first row also keeps the inputs before it, as far as they come from its run.
    for back in tl.static_range(TAPS):
        keeps = kept & (back <= tl.where(entry == 0, earlier, 0)) & inside
        inputs = load_sum(qkvz - back * COLUMNS, keeps, stride, FANOUTS)
        place = (position - back) % (TAPS - 1 + PAGE) * CHANNELS + channel
        tl.store(slot_inputs + target * SLOT_FLOATS + place, inputs, keeps)
