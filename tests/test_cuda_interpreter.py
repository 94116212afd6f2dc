"""The interpreter exposes kernels that rely on the order of programs or on fresh memory."""

import pytest
import torch
import triton
import triton.language as tl

from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.quantised import FP8


@triton.jit
def count_from_the_neighbour(counts):
    program = tl.program_id(0)
    tl.store(counts + program + 1, tl.load(counts + program) + 1)


@triton.jit
def note_the_turn(turns, clock):
    program = (tl.program_id(0) * 3 + tl.program_id(1)) * 4 + tl.program_id(2)
    tl.store(turns + program, tl.atomic_add(clock, 1))


@triton.jit
def add_one_in_place(total):
    tl.store(total, tl.load(total) + 1)


def test_a_kernel_that_relies_on_the_order_of_programs_goes_wrong():
    shuffled, in_order = torch.zeros(2, 17, dtype=torch.int32)
    Interpreter().launch(count_from_the_neighbour, (16,), shuffled)
    count_from_the_neighbour[(16,)](in_order)
    assert in_order.tolist() == list(range(17)) != shuffled.tolist()


def test_each_program_runs_once_in_an_order_that_changes_but_is_seeded():
    def turns(target):
        noted, clock = torch.full((24,), -1), torch.zeros(1, dtype=torch.int64)
        target.launch(note_the_turn, (2, 3, 4), noted, clock)
        return noted.tolist()

    target = Interpreter()
    first, second = turns(target), turns(target)
    assert sorted(first) == sorted(second) == list(range(24))
    assert second != first == turns(Interpreter())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, FP8])
def test_fresh_floats_are_nan(dtype):
    assert Interpreter().empty((3, 5), dtype).float().isnan().all()


def test_fresh_integers_are_no_index():
    assert (Interpreter().empty((3, 5), torch.int32) < -(2**30)).all()


def test_a_kernel_that_reads_fresh_memory_gives_nan_in_every_replay():
    target = Interpreter()

    def step():
        total = target.empty((1,), torch.float32)
        target.launch(add_one_in_place, (1,), total)
        return total

    assert step().isnan()
    replay = target.capture(step)
    replay().zero_()
    assert replay().isnan()
