"""The layouts that the real scheduler makes, with no model behind it."""

import numpy as np

from rollout_engine.arrays import NO_INTS
from rollout_engine.cache.layout import PAGE_SIZE
from rollout_engine.cache.limits import Limits
from rollout_engine.sampling.metadata import DRAW, Samples
from rollout_engine.sampling.rules import Rules
from rollout_engine.scheduler.scheduler import Scheduler
from rollout_engine.scheduler.sequence import Sequence


def scheduled_steps(prompts, step_tokens, pages=1024):
    """`prompts` holds a length and a group size for each. They all start alike.

    Returns the forward batch and the attention metadata of each step.
    """
    scheduler, steps, table = Scheduler(Limits(pages, pages, 64, step_tokens)), [], NO_INTS
    for index, (length, n) in enumerate(prompts):
        prompt = np.array([0] * (length - 1) + [index], np.int32)
        scheduler.add([Sequence(prompt, Rules(np.zeros((), DRAW)), 0, 4, []) for _ in range(n)])
    while scheduler.busy:
        plan = scheduler.schedule()
        if update := plan.forward.page_table_update:
            table = update.applied_to(table.copy())
        steps.append((plan.forward, plan.forward.attention(table)))
        samples = Samples.empty(scheduler.sampling_metadata(plan))
        samples.tokens[:] = np.arange(len(samples.tokens))
        scheduler.update(plan, samples)
    return steps


def scheduled_layouts(prompts, step_tokens):
    return [layout for _, layout in scheduled_steps(prompts, step_tokens)]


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
