"""The native gated delta rule: against its definition in fp64, and however a sequence is cut."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from test_kernels import ints, randn

from rollout_engine.cache.layout import BEGUN, PAGE_SIZE, StateMetadata
from rollout_engine.kernels.cpu import CpuKernels
from rollout_engine.kernels.delta_rule import (
    DeltaWeights,
    RecurrentShape,
    convolve,
    delta_inputs,
    gated_norm,
    recur,
)
from rollout_engine.kernels.reference import ReferenceKernels

SHAPES = {
    "awkward": RecurrentShape(2, 2, 6, 11, 19, 4),
    "least": RecurrentShape(1, 1, 1, 2, 2, 1),
    "long convolution": RecurrentShape(1, 3, 3, 20, 5, 19),
    "qwen": RecurrentShape(1, 1, 2, 128, 128, 4),
}
AWKWARD, SLOTS, LENGTH = SHAPES["awkward"], 8, 70
CLOSE = {"atol": 2e-5, "rtol": 1e-4}

each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def random_weights(shape):
    a_log, dt_bias = randn(2, shape.value_heads, seed=1)
    conv, norm = randn(shape.conv_size, shape.channels, seed=2), randn(shape.value_dim, seed=3)
    return DeltaWeights(conv / shape.conv_size**0.5, a_log - 2, dt_bias, norm, 1e-3)


def random_tokens(shape, length=LENGTH, seed=0):
    """A row has a token's `qkvz`, and then its `ba`."""
    return randn(length, shape.channels + shape.value_features + 2 * shape.value_heads, seed=seed)


def by_definition(shape, tokens):
    *tensors, eps = random_weights(shape)
    weights = DeltaWeights(*(tensor.double() for tensor in tensors), eps)
    sizes = [shape.channels, shape.value_features, 2 * shape.value_heads]
    qkv, z, ba = tokens.double().split(sizes, dim=1)
    convolved = convolve(torch.nn.functional.pad(qkv, (0, 0, shape.conv_size - 1, 0)), weights.conv)
    state = qkv.new_zeros(shape.value_heads, shape.key_dim, shape.value_dim)
    outputs, _ = recur(delta_inputs(shape, weights, convolved, ba), state)
    return gated_norm(outputs, z, weights).float()


class Layer:
    """The last of some states, whose slots start full of NaN."""

    def __init__(self, shape, kernels=None):
        self.shape, self.weights = shape, random_weights(shape)
        self.states = (kernels or CpuKernels(3)).new_states(shape, SLOTS)
        length = (SLOTS + 1) * PAGE_SIZE
        self.run(random_tokens(shape, length) * torch.nan, 0, length, [0, *range(SLOTS)])

    def run(self, tokens, start, end, slots, source=None):
        """Tokens [start, end) of a sequence that has one of `slots` for each page."""
        return self.step([(tokens, start, end, slots, source)])

    def step(self, sequences):
        rows, positions, row_slots, runs = [], [], [], []
        for tokens, start, end, slots, source in sequences:
            earlier = slots[max(start - 1, 0) // PAGE_SIZE]
            runs.append((len(positions), end - start, earlier if source is None else source))
            rows.append(tokens[start:end])
            positions += range(start, end)
            row_slots += [slots[position // PAGE_SIZE] for position in range(start, end)]
        self.states.plan(StateMetadata(ints(positions), ints(row_slots), ints(runs)))
        return self.forward(torch.cat(rows), self.shape.layers - 1)

    def forward(self, rows, layer):
        qkvz, ba = (x.contiguous() for x in rows.tensor_split([-2 * self.shape.value_heads], dim=1))
        return self.states.gated_delta_rule(layer, qkvz, ba, self.weights)


def in_one_run(shape, tokens):
    return Layer(shape, CpuKernels(1)).run(tokens, 0, len(tokens), range(SLOTS))


@each_shape
def test_it_follows_the_definition(instruction_set, shape):
    tokens = random_tokens(shape)
    torch.testing.assert_close(in_one_run(shape, tokens), by_definition(shape, tokens), **CLOSE)


@pytest.mark.parametrize("b", [-200, 200])
@pytest.mark.parametrize("a", [-200, 15, 200])
def test_gates_that_are_shut_or_wide_open(instruction_set, b, a):
    tokens, heads = random_tokens(AWKWARD), AWKWARD.value_heads
    tokens[::3, -2 * heads : -heads], tokens[::2, -heads:] = b, a
    tokens[20:30, : AWKWARD.channels] = 0  # queries and keys of length 0
    torch.testing.assert_close(in_one_run(AWKWARD, tokens), by_definition(AWKWARD, tokens), **CLOSE)


@each_shape
@pytest.mark.parametrize("slots", [[3] * 5, [1, 0, 1, 0, 1], [5, 5, 2, 7, 7]], ids=str)
def test_the_same_bits_however_it_is_cut(instruction_set, shape, slots):
    tokens = random_tokens(shape)
    whole = in_one_run(shape, tokens)
    for cuts in ([0, LENGTH], [0, 1, 15, 16, 17, 48, 50, 63, LENGTH], range(LENGTH + 1)):
        layer = Layer(shape)
        assert torch.cat([layer.run(tokens, *run, slots) for run in pairwise(cuts)]).equal(whole)


@pytest.mark.parametrize("kept", [0, 5, 15, 16, 17, 31, 32, 41])
def test_it_goes_back_within_a_page(instruction_set, kept):
    """Rejected tokens, even of NaN, fill the rest of the page. There is only the one slot."""
    tokens, slots = random_tokens(AWKWARD), [4] * 5
    drafts = torch.cat([tokens[:kept], tokens[kept:] * torch.nan])
    whole, source = in_one_run(AWKWARD, tokens), BEGUN if kept % PAGE_SIZE == 0 else None
    ours, reference = Layer(AWKWARD), Layer(AWKWARD, ReferenceKernels())
    for layer in (ours, reference):
        layer.run(drafts, 0, (kept // PAGE_SIZE + 1) * PAGE_SIZE, slots)
    assert ours.run(tokens, kept, LENGTH, slots, source).equal(whole[kept:])
    expected = reference.run(tokens, kept, LENGTH, slots, source)
    torch.testing.assert_close(whole[kept:], expected, **CLOSE)


@pytest.mark.parametrize("prompt", [21, 32])
def test_forks_of_one_prompt_run_in_one_step(instruction_set, prompt):
    """They begin a page from the same slot, or go on in copies of it."""
    start, layer = random_tokens(AWKWARD, prompt), Layer(AWKWARD)
    layer.run(start, 0, prompt, [0, 0])
    if prompt % PAGE_SIZE:
        layer.states.copy_states(ints([[0, 1], [1, 2], [2, 3]]))
    forks = [torch.cat([start, random_tokens(AWKWARD, rows, seed=rows)]) for rows in (1, 30, 7)]
    source = None if prompt % PAGE_SIZE else 0
    runs = [(fork, prompt, len(fork), [slot] * 4, source) for slot, fork in enumerate(forks, 1)]
    expected = torch.cat([in_one_run(AWKWARD, fork)[prompt:] for fork in forks])
    assert layer.step(runs).equal(expected)


def test_layers_keep_their_own_states_in_a_capture():
    cpu, tokens = CpuKernels(2), random_tokens(AWKWARD, 20)
    states, weights = cpu.new_states(AWKWARD, 1), random_weights(AWKWARD)
    columns = torch.arange(tokens.shape[1], dtype=torch.int32)
    parts = columns.tensor_split([-2 * AWKWARD.value_heads])

    def two_layers(both):
        inputs = [
            [cpu.gather_columns([both], part + layer * len(columns)) for part in parts]
            for layer in range(2)
        ]
        results = [states.gated_delta_rule(layer, *inputs[layer], weights) for layer in range(2)]
        return cpu.gather_columns(results, torch.arange(2 * AWKWARD.value_features).int())

    both = torch.cat([tokens, -tokens], dim=1)
    replay = cpu.capture(two_layers, both)
    expected = torch.cat([in_one_run(AWKWARD, x) for x in (tokens, -tokens)], dim=1)
    for start, end in pairwise([0, 15, 16, 17, 20]):
        rows = end - start
        states.plan(StateMetadata(ints(range(start, end)), ints([0] * rows), ints([(0, rows, 0)])))
        assert np.array_equal(replay(both[start:end].numpy()), expected[start:end])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"slots": [0]}, "one slot"),
        ({"slots": [-1, -1]}, "outside the states"),
        ({"slots": [SLOTS, SLOTS]}, "outside the states"),
        ({"slots": [0, 1]}, "one slot for each page"),
        ({"positions": [-1, 0]}, "negative"),
        ({"positions": [3, 5]}, "consecutive"),
        ({"runs": [(0, 2, SLOTS)]}, "outside the states"),
        ({"runs": [(0, 2, -2)]}, "outside the states"),
        ({"runs": [(0, 1, 0)]}, "cover the rows"),
        ({"runs": [(0, 3, 0)]}, "cover the rows"),
        ({"runs": [(0, 0, 0), (0, 2, 0)]}, "cover the rows"),
        ({"runs": [(1, 1, 0), (0, 1, 0)]}, "cover the rows"),
        ({"runs": [(0, 2)]}, "a first row"),
    ],
)
def test_a_refused_plan_leaves_nothing_to_run(changes, named):
    layer, tokens = Layer(AWKWARD), random_tokens(AWKWARD, 2)
    layer.run(tokens, 0, 2, [0])
    plan = {"positions": [0, 1], "slots": [0, 0], "runs": [(0, 2, 0)]} | changes
    with pytest.raises(ValueError, match=named):
        layer.states.plan(StateMetadata(**{name: ints(value) for name, value in plan.items()}))
    with pytest.raises(ValueError, match="another number of rows"):
        layer.forward(tokens, 0)


def test_other_arguments_are_checked():
    layer, tokens = Layer(AWKWARD), random_tokens(AWKWARD, 2)
    layer.run(tokens, 0, 2, [0])
    with pytest.raises(ValueError, match="no such layer"):
        layer.forward(tokens, 2)
    with pytest.raises(ValueError, match="columns"):
        layer.forward(tokens[:, 1:], 0)
    with pytest.raises(ValueError, match="outside the states"):
        layer.states.copy_states(ints([[0, SLOTS]]))
    layer.weights = layer.weights._replace(norm=randn(3))
    with pytest.raises(ValueError, match="wrong sizes"):
        layer.forward(tokens, 0)
    with pytest.raises(ValueError, match="must divide"):
        CpuKernels(1).new_states(RecurrentShape(1, 2, 3, 4, 4, 4), 1)
