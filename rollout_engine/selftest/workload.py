"""A prefill and a decode step of one layer: `python -m ...workload BACKEND DEVICE SHAPE`."""

import sys

import numpy as np
import torch

from rollout_engine.selftest.models import random_model
from rollout_engine.selftest.sizes import sizes_for
from rollout_engine.selftest.subject import Subject


def main(backend: str, device: str, shape: str) -> None:
    subject = Subject(backend, device)
    sizes, model = sizes_for(subject), random_model(shape, torch.bfloat16, device, layers=1)
    # The prompts end inside a page, and the steps inside a tile.
    count, length = min(3, *sizes.groups), sizes.group_prompt_tokens + 5
    prompts = np.random.default_rng(0).integers(model.config.vocab_size, size=(count, length))
    with subject.engine(model, cuda_graphs=False) as engine:
        engine.generate_groups(prompts.tolist(), n=sizes.group_size, max_new_tokens=2, top_p=0.9)


if __name__ == "__main__":
    main(*sys.argv[1:])
