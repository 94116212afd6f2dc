"""The recurrence of the gated delta rule, a page at a time on the tensor cores.

With S as the matrix at the page's start, w(j, t) as the product of the decays after token j up to
token t, and W(t) as that of all the page's decays up to t:

    recalled(x) = W(t) * x @ S + the sum over j < t of w(j, t) * (key[j] . x) * delta[j]
    delta[t]    = beta * (value - recalled(key[t]))
    output      = recalled(query) + (key[t] . query) * delta[t]

A token always has the same column of the same tiles in the same compiled kernel, and the page's
later tokens add exact zeros to it. So its bits do not depend on how the sequence was cut into runs.

S adds up in fp32. As everywhere, what feeds a product is rounded to the weights' type. Tiles are
transposed, with a row for each dimension of the value, so S is the left operand of its products and
stays in registers from page to page.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout_engine.arrays import ceil_div
from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.kernels.cuda.language import (
    MAX_REGISTERS,
    Block,
    Pointer,
    Scalar,
    bound,
    dot,
    narrow,
    padded,
    widen,
)
from rollout_engine.kernels.cuda.state_plan import (
    BEGINS_PAGE,
    FIRST_POSITION,
    FIRST_ROW,
    ROW_COUNT,
    ROW_WORDS,
    RUN_SOURCE,
    RUN_WORDS,
    TARGET,
    StatePlan,
)
from rollout_engine.kernels.cuda.target import Target
from rollout_engine.kernels.delta_rule import RecurrentShape

PAGE = tl.constexpr(PAGE_SIZE)
# A graph cannot know the number of runs, and a program for each row would mostly start in vain.
_PROGRAMS_PER_MULTIPROCESSOR = 32


class LayerSlots(NamedTuple):
    """Each has a row for each slot. `keys` and `deltas` have the type of the operands."""

    matrices: Tensor  # [value_features, key_dim], at the start of the page
    inputs: Tensor  # [conv_size - 1 + PAGE_SIZE, channels], by position modulo that number of rows
    keys: Tensor  # [PAGE_SIZE, key_features]
    deltas: Tensor  # [PAGE_SIZE, value_features]
    log_decays: Tensor  # [value_heads, PAGE_SIZE]


class Tokens(NamedTuple):
    """What the recurrence reads of a step's rows."""

    qkv: Tensor  # [rows, channels], in the type of the operands
    gates: Tensor  # [rows, value_heads, (beta, log decay)]


def recur(
    target: Target,
    shape: RecurrentShape,
    plan: StatePlan[Tensor],
    slots: LayerSlots,
    tokens: Tokens,
) -> Tensor:
    """Returns [rows, value_features]. In the slots it writes the matrices and the deltas."""
    rows, in_fp32 = len(tokens.qkv), tokens.qkv.dtype == torch.float32
    outputs = target.empty((rows, shape.value_features), torch.float32)
    values = min(padded(shape.value_dim, least=16), 16 if in_fp32 else 64)
    strips = shape.value_heads * ceil_div(shape.value_dim, values)
    at_once = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors, strips)
    target.launch(
        _recur,
        (strips, min(rows, at_once)),
        *(*plan, *tokens, outputs, slots.matrices, slots.keys, slots.deltas, slots.log_decays),
        SLOT_FLOATS=slots.matrices.stride(0),
        SLOT_OPERANDS=slots.keys.stride(0),
        KEY_HEADS=shape.key_heads,
        VALUE_HEADS=shape.value_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        KEYS=padded(shape.key_dim, least=16),
        VALUES=values,
        num_stages=1,
        maxnreg=MAX_REGISTERS,
    )
    return outputs


@triton.jit
def _product(a: Block, b: Block) -> Block:
    return dot(a, b, tl.full((a.shape[0], b.shape[1]), 0, tl.float32))


@triton.jit
def _add_page(matrix: Block, keys: Block, deltas: Block, log_decays: Block, full: Scalar) -> Block:
    """The matrix at the start of the next page if this one is `full`, and otherwise the same.

    Around a branch, the compiler would keep three copies of the matrix, and spill them.
    """
    so_far = tl.cumsum(tl.where(full, log_decays, 0.0), 0)
    whole = tl.sum(tl.where(tl.arange(0, PAGE) == PAGE - 1, so_far, 0.0))
    left = widen(deltas) * tl.where(full, tl.exp(whole - so_far), 0.0)[None, :]
    return dot(narrow(left, keys.dtype), keys, matrix * tl.exp(whole))


@triton.jit
def _run_page(
    matrix: Block,
    queries: Block,
    keys: Block,
    values: Block,
    betas: Block,
    log_decays: Block,
    deltas: Block,
    first: Scalar,
    end: Scalar,
) -> tuple[Block, Block]:
    """The outputs and the deltas of the entries from `first` to `end`. Earlier deltas are given."""
    j, t = tl.arange(0, PAGE)[:, None], tl.arange(0, PAGE)[None, :]
    dtype: tl.constexpr = keys.dtype
    so_far = tl.cumsum(log_decays, 0)
    between = tl.exp(so_far[None, :] - so_far[:, None])
    with_keys = _product(keys, tl.trans(keys)) * between * -betas[None, :]
    with_keys = narrow(tl.where(j < t, with_keys, 0.0), dtype)
    with_queries = narrow(tl.where(j <= t, _product(keys, tl.trans(queries)) * between, 0.0), dtype)

    rounded, since_start = narrow(matrix, dtype), tl.exp(so_far)[None, :]
    missing = betas[None, :] * (widen(values) - since_start * _product(rounded, tl.trans(keys)))
    recalled = since_start * _product(rounded, tl.trans(queries))
    for entry in range(
        bound(first), bound(tl.minimum(end, PAGE))
    ):  # each delta needs those before it
        deltas = tl.where(t == entry, dot(narrow(deltas, dtype), with_keys, missing), deltas)
    deltas = narrow(deltas, dtype)
    return dot(deltas, with_queries, recalled), deltas


@triton.jit
def _load_ahead(
    queries: Pointer,
    gates: Pointer,
    row: Scalar,
    new: Block,
    is_key: Block,
    KEY_FEATURES: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """What a page needs first: its queries, keys and log decays. They are zero unless `new`."""
    entry, k = tl.arange(0, PAGE), tl.arange(0, is_key.shape[1])[None, :]
    queries = queries + row * CHANNELS + (entry[:, None] * CHANNELS + k)
    return (
        tl.load(queries, new[:, None] & is_key, 0.0),
        tl.load(queries + KEY_FEATURES, new[:, None] & is_key, 0.0),
        tl.load(gates + (row * 2 * VALUE_HEADS + 1) + entry * 2 * VALUE_HEADS, new, 0.0),
    )


@triton.jit
def _recur(
    row_table: Pointer,
    run_table: Pointer,
    qkv: Pointer,
    gates: Pointer,
    outputs: Pointer,
    matrices: Pointer,
    slot_keys: Pointer,
    slot_deltas: Pointer,
    slot_log_decays: Pointer,
    SLOT_FLOATS: tl.constexpr,
    SLOT_OPERANDS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,  # KEY_DIM, padded
    VALUES: tl.constexpr,  # the dimensions of one head's value that a program has to itself
) -> None:
    KEY_FEATURES: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_FEATURES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEY_FEATURES + VALUE_FEATURES
    STRIPS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    head, strip = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS
    first_key = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    first_value = head * VALUE_DIM + strip * VALUES
    entry, k, v = tl.arange(0, PAGE), tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[:, None]
    is_key = k < KEY_DIM
    is_value = strip * VALUES + v < VALUE_DIM if VALUE_DIM % VALUES else v >= 0  # a constant

    # What differs between programs goes into these scalars. The offsets within a tile are then
    # constants in the machine code, and take no registers.
    matrices, slot_deltas = matrices + first_value * KEY_DIM, slot_deltas + first_value
    slot_keys, slot_log_decays = slot_keys + first_key, slot_log_decays + head * PAGE
    all_queries, all_values = qkv + first_key, qkv + 2 * KEY_FEATURES + first_value
    gates, outputs = gates + 2 * head, outputs + first_value
    in_matrix, in_deltas = v * KEY_DIM + k, entry[None, :] * VALUE_FEATURES + v

    runs = tl.load(run_table)
    for index in range(bound(tl.program_id(1)), bound(runs), bound(tl.num_programs(1))):
        run = run_table + (1 + index) * RUN_WORDS
        position, begins = tl.load(run + FIRST_POSITION), tl.load(run + BEGINS_PAGE) != 0
        source, first = tl.load(run + RUN_SOURCE).to(tl.int64), position % PAGE
        # Entries are counted from the start of the current page, and `row` is that of entry 0.
        row, end = tl.load(run + FIRST_ROW).to(tl.int64) - first, first + tl.load(run + ROW_COUNT)

        # Only what the sequence has written is read, since the rest of a slot may hold anything.
        held = entry < tl.where(begins & (position > 0), PAGE, first)
        inside = tl.where(position > 0, is_value & is_key, False)
        floats, operands = source * SLOT_FLOATS, source * SLOT_OPERANDS
        matrix = tl.load(matrices + floats + in_matrix, inside, 0.0)
        in_keys = entry[:, None] * KEY_FEATURES + k
        keys = tl.load(slot_keys + operands + in_keys, held[:, None] & is_key, 0.0)
        deltas = tl.load(slot_deltas + operands + in_deltas, held[None, :] & is_value, 0.0)
        log_decays = tl.load(slot_log_decays + floats + entry, held, 0.0)
        new = (entry >= first) & (entry < end)
        ahead = _load_ahead(
            all_queries, gates, row, new, is_key, KEY_FEATURES, CHANNELS, VALUE_HEADS
        )
        tl.debug_barrier()  # the run may overwrite its source

        for _ in range(bound((end + PAGE - 1) // PAGE)):
            old, new = entry < first, (entry >= first) & (entry < end)
            own = new[None, :] & is_value
            target = tl.load(row_table + (row + first) * ROW_WORDS + TARGET).to(tl.int64)
            values = tl.load(
                all_values + row * CHANNELS + (entry[None, :] * CHANNELS + v), own, 0.0
            )
            betas = tl.load(gates + row * 2 * VALUE_HEADS + entry * 2 * VALUE_HEADS, new, 0.0)

            matrix = _add_page(matrix, keys, deltas, log_decays, begins)
            if begins & (target >= 0):
                tl.store(matrices + target * SLOT_FLOATS + in_matrix, matrix, is_value & is_key)
            queries, keys = ahead[0], tl.where(old[:, None], keys, ahead[1])
            log_decays = tl.where(old, log_decays, ahead[2])
            deltas = tl.where(old[None, :], widen(deltas), 0.0)
            ahead = _load_ahead(
                *(all_queries, gates, row + PAGE, entry < end - PAGE, is_key),
                KEY_FEATURES,
                CHANNELS,
                VALUE_HEADS,
            )

            results, deltas = _run_page(
                matrix, queries, keys, values, betas, log_decays, deltas, first, end
            )
            tl.store(outputs + row * VALUE_FEATURES + in_deltas, results, own)
            if target >= 0:
                tl.store(slot_deltas + target * SLOT_OPERANDS + in_deltas, deltas, own)
            row, first, end, begins = row + PAGE, first * 0, end - PAGE, end > 0
