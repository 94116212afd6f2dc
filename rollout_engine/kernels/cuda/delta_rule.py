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
    for entry in range(bound(first), bound(end)):  # each delta needs those before it
        deltas = tl.where(t == entry, dot(narrow(deltas, dtype), with_keys, missing), deltas)
    deltas = narrow(deltas, dtype)
    return dot(deltas, with_queries, recalled), deltas


@triton.jit
def _load_tokens(
    queries: Pointer,
    values: Pointer,
    gates: Pointer,
    row: Block,
    new: Block,
    is_key: Block,
    is_value: Block,
    KEY_FEATURES: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
) -> tuple[Block, Block, Block, Block, Block]:
    """A page's queries, keys, values, betas and log decays, with zeros where a token is not new."""
    queries += row[:, None] * CHANNELS
    gates += row * (2 * VALUE_HEADS)
    return (
        tl.load(queries, new[:, None] & is_key, 0.0),
        tl.load(queries + KEY_FEATURES, new[:, None] & is_key, 0.0),
        tl.load(values + row[None, :] * CHANNELS, new[None, :] & is_value, 0.0),
        tl.load(gates, new, 0.0),
        tl.load(gates + 1, new, 0.0),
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
    head, entry, k = tl.program_id(0) // STRIPS, tl.arange(0, PAGE), tl.arange(0, KEYS)[None, :]
    v = tl.program_id(0) % STRIPS * VALUES + tl.arange(0, VALUES)[:, None]
    is_key, is_value = k < KEY_DIM, v < VALUE_DIM
    key, value = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + k, head * VALUE_DIM + v
    in_matrix, in_deltas = value * KEY_DIM + k, entry[None, :] * VALUE_FEATURES + value
    own = (qkv + key, qkv + 2 * KEY_FEATURES + value, gates + 2 * head)

    runs = tl.load(run_table)
    for index in range(bound(tl.program_id(1)), bound(runs), bound(tl.num_programs(1))):
        run = run_table + (1 + index) * RUN_WORDS
        position, begins = tl.load(run + FIRST_POSITION), tl.load(run + BEGINS_PAGE) != 0
        source, first = tl.load(run + RUN_SOURCE).to(tl.int64), position % PAGE
        # Entries are counted from the start of the run's first page, and `row` is that of entry 0.
        row, end = tl.load(run + FIRST_ROW).to(tl.int64) - first, first + tl.load(run + ROW_COUNT)

        # Only what the sequence has written is read, since the rest of a slot may hold anything.
        held = entry < tl.where(begins & (position > 0), PAGE, first)
        inside = tl.where(position > 0, is_value & is_key, False)
        matrix = tl.load(matrices + source * SLOT_FLOATS + in_matrix, inside, 0.0)
        at = slot_keys + source * SLOT_OPERANDS + entry[:, None] * KEY_FEATURES + key
        keys = tl.load(at, held[:, None] & is_key, 0.0)
        at = slot_deltas + source * SLOT_OPERANDS + in_deltas
        deltas = tl.load(at, held[None, :] & is_value, 0.0)
        log_decays = tl.load(
            slot_log_decays + source * SLOT_FLOATS + head * PAGE + entry, held, 0.0
        )
        new = (entry >= first) & (entry < end)
        ahead = _load_tokens(
            *own, row + entry, new, is_key, is_value, KEY_FEATURES, CHANNELS, VALUE_HEADS
        )
        tl.debug_barrier()  # the run may overwrite its source

        for _ in range(bound((end + PAGE - 1) // PAGE)):
            queries, new_keys, values, betas, new_log_decays = ahead
            target = tl.load(row_table + (row + first) * ROW_WORDS + TARGET).to(tl.int64)
            ahead = _load_tokens(
                *own,
                *(row + PAGE + entry, entry < end - PAGE, is_key, is_value),
                KEY_FEATURES,
                CHANNELS,
                VALUE_HEADS,
            )
            matrix = _add_page(matrix, keys, deltas, log_decays, begins)
            if begins & (target >= 0):
                tl.store(matrices + target * SLOT_FLOATS + in_matrix, matrix, is_value & is_key)
            old = entry < first
            keys = tl.where(old[:, None], keys, new_keys)
            log_decays = tl.where(old, log_decays, new_log_decays)
            deltas = tl.where(old[None, :], widen(deltas), 0.0)
            results, deltas = _run_page(
                matrix,
                queries,
                keys,
                values,
                betas,
                log_decays,
                deltas,
                first,
                tl.minimum(end, PAGE),
            )
            written = ((entry >= first) & (entry < end))[None, :] & is_value
            tl.store(outputs + row * VALUE_FEATURES + in_deltas, results, written)
            if target >= 0:
                tl.store(slot_deltas + target * SLOT_OPERANDS + in_deltas, deltas, written)
            row, first, end, begins = row + PAGE, first * 0, end - PAGE, end > 0
