"""A task with pictures, which it draws itself: say where one shape is, seen from another."""

import random
import re
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue")
CELL, GRID = 128, 3  # the side of a cell in pixels, and of the picture in cells


def problem(rng: random.Random, answer: str) -> dict[str, Any]:
    colours, columns = rng.sample(COLOURS, 2), sorted(rng.sample(range(GRID), 2))
    if answer == "right":
        columns.reverse()
    image = Image.new("RGB", (CELL * GRID, CELL * GRID), "white")
    draw = ImageDraw.Draw(image)
    for shape, colour, column in zip((draw.ellipse, draw.rectangle), colours, columns, strict=True):
        left, top = CELL * column, CELL * rng.randrange(GRID)
        shape((left + 16, top + 16, left + CELL - 16, top + CELL - 16), colour)
    question = "Is the {} circle to the left or to the right of the {} square?".format(*colours)
    return {"prompt": [{"role": "user", "content": question}], "image": image, "answer": answer}


def problems(count: int, seed: int = 0) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    return [problem(rng, ("left", "right")[number % 2]) for number in range(count)]


def reward(completion: str, answer: str) -> float:
    """1 if it names the right side and only that, less a little for each character."""
    sides = set(re.findall(r"\b(?:left|right)\b", completion.lower()))
    return (sides == {answer}) - len(completion) / 1000
