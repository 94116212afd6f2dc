"""`--model random:SHAPE`: a model without a checkpoint, which each process makes from one seed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from bench import RANDOM
from bench.checkpoint import Checkpoint
from rollout_engine.selftest.models import SHAPES, random_model, shape_config


def make(name: str, device: str) -> Any:
    return random_model(name.removeprefix(RANDOM), torch.bfloat16, device)


class RandomCheckpoint(Checkpoint):
    def __init__(self, name: str, device: str) -> None:
        if name.removeprefix(RANDOM) not in SHAPES:
            raise ValueError(f"{name} is not one of {', '.join(RANDOM + s for s in SHAPES)}")
        self.name, self.folder, self._device = name, Path(name), device
        self._config = shape_config(name.removeprefix(RANDOM))
        self._config.dtype = torch.bfloat16

    @contextmanager
    def on_disk(self, cache: Path) -> Iterator[Path]:
        """Written for each run, since the weights depend on the GPU and on torch's version."""
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="random-", dir=cache) as folder:
            make(self.name, self._device).save_pretrained(folder)
            yield Path(folder)

    @cached_property
    def stop_ids(self) -> list[int]:
        return []

    @cached_property
    def ordinary_ids(self) -> list[int]:
        return list(range(self._config.vocab_size))

    def chat(self, question: str) -> list[int]:
        raise ValueError("random weights have no tokenizer, so they cannot run chat prompts")

    @cached_property
    def _reference(self) -> Any:
        return make(self.name, self._device).to("cpu").float()  # the engines need the GPU's memory
