"""The layouts that the real scheduler makes, with no model behind it."""

import numpy as np

from rollout_engine.kernels.layout import PAGE_SIZE
from rollout_engine.kernels.sampling import DRAW, Samples
from rollout_engine.scheduling.limits import Limits
from rollout_engine.scheduling.scheduler import Scheduler
from rollout_engine.scheduling.sequence import Rules, Sequence


def scheduled_plans(prompts, step_tokens, pages=1024):
    """`prompts` holds a length and a group size for each. They all start alike."""
    scheduler, plans = Scheduler(Limits(pages, pages, 64, step_tokens)), []
    for index, (length, n) in enumerate(prompts):
        prompt = np.array([0] * (length - 1) + [index], np.int32)
        scheduler.add([Sequence(prompt, Rules(np.zeros((), DRAW)), 0, 4, []) for _ in range(n)])
    while scheduler.busy:
        plans.append(scheduler.schedule())
        samples = Samples.empty(plans[-1].draws)
        samples.tokens[:] = np.arange(len(samples.tokens))
        scheduler.commit(plans[-1], samples)
    return plans


def scheduled_layouts(prompts, step_tokens):
    return [plan.layout for plan in scheduled_plans(prompts, step_tokens)]


def slots_read(layout):
    """For each row, the slots of its segments' keys, in order."""
    slots = [[] for _ in layout.positions]
    for first_page, _, length, first_row, rows, _ in layout.segments.tolist():
        keys = np.arange(length)
        for row in range(first_row, first_row + rows):
            slots[row].append(
                layout.pages[first_page + keys // PAGE_SIZE] * PAGE_SIZE + keys % PAGE_SIZE
            )
    return [np.concatenate(parts) for parts in slots]
