"""Appends the episodes' rows and draws to a step's plan."""

from dataclasses import replace

import numpy as np

from rollout_engine.kernels.layout import NO_SHIFT, SEGMENT, Ints, Layout
from rollout_engine.kernels.sampling import DRAW, Draws
from rollout_engine.scheduling.blocks import Rows
from rollout_engine.scheduling.episodes import EpisodeStep
from rollout_engine.scheduling.plan import StepPlan


def with_episodes(plan: StepPlan, step: EpisodeStep) -> StepPlan:
    rows = step.rows
    return replace(
        plan,
        key_moves=np.array(rows.key_moves, np.int32).reshape(-1, 3),
        tokens=_joined(plan.tokens, rows.tokens),
        layout=_layout(plan.layout, rows),
        sample_rows=_joined(plan.sample_rows, [len(plan.tokens) + r for r in step.sample_rows]),
        draws=_draws(plan.draws, step),
        episodes=step,
        prefill_tokens=plan.prefill_tokens + len(rows.tokens) - len(set(step.sample_rows)),
    )


def _joined(array: Ints, more: list[int]) -> Ints:
    return np.concatenate([array, np.array(more, np.int32)])


def _layout(layout: Layout, rows: Rows) -> Layout:
    segments = np.array(rows.segments, SEGMENT)
    segments["first_page"] += len(layout.pages)
    segments["first_row"] += len(layout.positions)
    segments["first_shift"][segments["first_shift"] != NO_SHIFT] += len(layout.shifts)
    return Layout(
        _joined(layout.positions, rows.positions),
        _joined(layout.slots, rows.slots),
        _joined(layout.pages, rows.pages),
        np.concatenate([layout.segments, segments], dtype=SEGMENT),
        _joined(layout.shifts, rows.shifts),
    )


def _draws(draws: Draws, step: EpisodeStep) -> Draws:
    rows, banned, histories = np.zeros(len(step.drawers), DRAW), list[int](), dict(draws.histories)
    for index, writer in enumerate(step.drawers):
        rows[index] = writer.rules.draw
        row = rows[index]
        row["key"], row["position"] = writer.key, len(writer.completion)
        if len(writer.completion) < writer.rules.min_new_tokens:
            row["first_banned"] = len(draws.banned) + len(banned)
            row["banned_count"] = len(writer.rules.stop_ids)
            banned += writer.rules.stop_ids
        if writer in step.histories:  # its penalties count the prompt and its own tokens
            history_row = -1 - index  # negative, so that it is no slot of the batch
            row["history_row"], row["prompt_length"] = history_row, len(writer.prompt)
            histories[history_row] = step.histories[writer]
    return Draws(
        np.concatenate([draws.rows, rows], dtype=DRAW), histories, _joined(draws.banned, banned)
    )
