from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

_Array = NDArray[Any]
_Result = TypeVar("_Result")

PAGE_SIZE: int
THREADING: str

def instruction_sets() -> list[str]: ...

class ElementType:
    float32: ElementType
    bfloat16: ElementType
    float16: ElementType
    fp8: ElementType
    int8: ElementType

class Epilogue:
    NONE: Epilogue
    SWIGLU: Epilogue
    GEGLU: Epilogue

class Device:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def keep_threads(self, calls: Callable[[], _Result], /) -> _Result: ...
    def start_trace(self) -> None: ...
    def end_trace(self) -> list[tuple[int, float]]: ...

class SumTree:
    def __init__(self, edges: Sequence[int], fanouts: Sequence[int], /) -> None: ...

class Matrix:
    result_size: int
    storage_bytes: int
    operand_size: int
    converts_inputs: bool
    def __init__(
        self,
        device: Device,
        outputs: int,
        tree: SumTree,
        type: ElementType,
        epilogue: Epilogue,
        rounds_inputs: bool,
        /,
    ) -> None: ...
    def bind(self, storage: _Array, /) -> None: ...
    def bind_scales(self, scales: _Array, scale_rows: _Array, /) -> None: ...
    def write_rows(self, first_row: int, rows: _Array, type: ElementType, /) -> None: ...
    def write_bias(self, first_row: int, bias: _Array, /) -> None: ...

class StateCache:
    def __init__(
        self,
        device: Device,
        storage: _Array,
        layers: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        conv_size: int,
        /,
    ) -> None: ...
    def plan(self, positions: _Array, slots: _Array, runs: _Array, /) -> None: ...
    def copy_states(self, copies: _Array, /) -> None: ...

class HeadShape:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        unrotated: int,
        scale: float | None,
        latent: bool,
        /,
    ) -> None: ...
    def page_bytes(self, type: ElementType, /) -> int: ...

class KvCache:
    def __init__(
        self,
        device: Device,
        storage: _Array,
        type: ElementType,
        shape: HeadShape,
        rotary: _Array,
        ropes: Sequence[int],
        /,
    ) -> None: ...
    def plan(
        self, positions: _Array, slots: _Array, pages: _Array, segments: _Array, shifts: _Array, /
    ) -> None: ...
    def plan_mrope(self, positions: _Array, axes: Sequence[int], /) -> None: ...
    def select_rows(self, rows: _Array, /) -> None: ...
    def copy_pages(self, copies: _Array, /) -> None: ...
    def move_keys(self, moves: _Array, /) -> None: ...

class LoraPool:
    def __init__(
        self, device: Device, sites: Sequence[tuple[Sequence[int], SumTree, int]], /
    ) -> None: ...
    def write(self, slot: int, sources: Sequence[tuple[int, _Array, _Array, float]], /) -> bool: ...
    def plan(self, slots: _Array, /) -> None: ...
    def select_rows(self, rows: _Array, /) -> None: ...
    def rank(self, site: int, /) -> int: ...

class ExpertAdapters:
    def __init__(
        self, pool: LoraPool, gate_up_site: int, down_site: int, x: _Array, workspace: _Array, /
    ) -> None: ...

class Program:
    def __init__(self, device: Device, /) -> None: ...
    def embed(self, tokens: _Array, table: Matrix, scale: float, y: _Array, /) -> None: ...
    def convert_operand(self, x: _Array, matrix: Matrix, y: _Array, /) -> None: ...
    def linear(self, x: _Array, matrix: Matrix, y: _Array, /) -> None: ...
    def linear_halves(self, x: _Array, matrix: Matrix, y: _Array, /) -> None: ...
    def gate_halves(self, halves: _Array, matrix: Matrix, y: _Array, /) -> None: ...
    def lora_shrink(
        self, x: _Array, pool: LoraPool, site: int, matrix: int, y: _Array, /
    ) -> None: ...
    def lora_expand(
        self, shrunk: _Array, pool: LoraPool, site: int, matrix: int, y: _Array, /
    ) -> None: ...
    def linear_per_head(self, x: _Array, matrices: tuple[Matrix, ...], y: _Array, /) -> None: ...
    def gather_columns(
        self, sources: tuple[_Array, ...], columns: _Array, y: _Array, /
    ) -> None: ...
    def sigmoid_gate(self, x: _Array, gate: _Array, y: _Array, /) -> None: ...
    def route(
        self,
        scores: _Array,
        normalise: bool,
        sigmoid: tuple[_Array, int, int, float] | None,
        chosen: _Array,
        weights: _Array,
        /,
    ) -> None: ...
    def mix(
        self,
        x: _Array,
        chosen: _Array,
        weights: _Array,
        gate_up: tuple[Matrix, ...],
        down: tuple[Matrix, ...],
        first_expert: int,
        tree: SumTree,
        workspace: _Array,
        adapters: ExpertAdapters | None,
        y: _Array,
        /,
    ) -> None: ...
    def add_shared_expert(
        self, mixed: _Array, shared: _Array, gate: _Array | None, y: _Array, /
    ) -> None: ...
    def rms_norm(self, x: _Array, weight: _Array, eps: float, y: _Array, /) -> None: ...
    def add_rms_norm(
        self, x: _Array | None, residual: _Array, weight: _Array, eps: float, y: _Array, /
    ) -> None: ...
    def attention(
        self,
        qkv: _Array,
        cache: KvCache,
        layer: int,
        window: int,
        query_norm: _Array | None,
        key_norm: _Array | None,
        eps: float,
        residual: _Array | None,
        y: _Array,
        /,
    ) -> None: ...
    def gated_delta_rule(
        self,
        qkvz: _Array,
        ba: _Array,
        states: StateCache,
        layer: int,
        conv: _Array,
        a_log: _Array,
        dt_bias: _Array,
        norm: _Array,
        eps: float,
        y: _Array,
        /,
    ) -> None: ...
    def run(self, rows: int, /) -> int: ...

def pair_size(gate_up: Matrix, down: Matrix, /) -> int: ...
def quantise(
    device: Device, values: _Array, codes: _Array, scales: _Array, height: int, width: int, /
) -> None: ...
def dequantise(
    device: Device, values: _Array, codes: _Array, scales: _Array, height: int, width: int, /
) -> None: ...
def sample(
    device: Device,
    logits: _Array,
    draws: _Array,
    seen_tokens: Sequence[tuple[int, _Array, _Array, _Array]],
    bitmasks: _Array,
    biases: Sequence[tuple[_Array, _Array]],
    always_banned: _Array,
    tokens: _Array,
    logprobs: _Array,
    top_tokens: _Array,
    top_logprobs: _Array,
    mask_bits: _Array,
    entropies: _Array,
    /,
) -> None: ...
def join_prefixes(segments: _Array, rows: int, /) -> tuple[_Array, _Array, _Array]: ...
def plan_attention(
    positions: _Array,
    slots: _Array,
    segments: _Array,
    shifts: _Array,
    rows: int,
    narrow_rows: int,
    wide_rows: int,
    wide_from: int,
    at_once: int,
    capacity: int,
    /,
) -> tuple[_Array, _Array]: ...
def mask_runs(bits: _Array, /) -> _Array: ...

class SuffixIndex:
    LONGEST: int
    def add(self, tokens: list[int], first: int) -> None: ...
    def draft(
        self, context: list[int], limit: int, floor: float
    ) -> tuple[list[int], list[float]]: ...

class AttentionBackward:
    def __init__(
        self,
        device: Device,
        type: ElementType,
        shape: HeadShape,
        rotary: _Array,
        positions: _Array,
        /,
    ) -> None: ...
    def plan_mrope(self, positions: _Array, axes: Sequence[int], /) -> None: ...
    def run(self, window: int, qkv: _Array, dy: _Array, dqkv: _Array, /) -> None: ...

def multiply_borrowed(
    matrix: Matrix, parts: Sequence[tuple[_Array, ElementType]], x: _Array, y: _Array, /
) -> None: ...
def swiglu(device: Device, epilogue: Epilogue, halves: _Array, y: _Array, /) -> None: ...
def swiglu_backward(
    device: Device, epilogue: Epilogue, halves: _Array, dy: _Array, dhalves: _Array, /
) -> None: ...
def rms_norm_backward(
    device: Device,
    eps: float,
    x: _Array,
    weight: _Array,
    dy: _Array,
    dx: _Array,
    dweight: _Array,
    /,
) -> None: ...
