"""The example of conversations: its task, and a short run in which the reward rises."""

import sys
from pathlib import Path

import pytest
from tool_chats import needs_parser

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import calculator
from calculator_task import Recipe, calculate, chain
from tasks import draw


def test_answers_are_right_and_take_more_than_one_call():
    for problem in draw(chain, "held-out", 50):
        assert problem.answer == eval(problem.calculation)
        assert calculate(problem.calculation) == "error"
    assert calculate("52-8") == "44"


@needs_parser
@pytest.mark.slow
def test_the_reward_rises():
    first, *_, last = calculator.train(steps=20, seed=0, recipe=Recipe())
    assert last > first + 0.1
