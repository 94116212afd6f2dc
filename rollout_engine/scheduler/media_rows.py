"""Lays out what a step's rows need of their prompts' pictures and clips."""

import numpy as np

from rollout_engine.arrays import Ints
from rollout_engine.media import ROPE_AXES, MediaRows
from rollout_engine.scheduler.batch import Batch, Indices
from rollout_engine.scheduler.forward_batch import ForwardBatch


def with_media(forward: ForwardBatch, batch: Batch, row_indices: Indices) -> ForwardBatch:
    """`row_indices` has each row's index in the batch. A sequence's rows are consecutive."""
    positions = forward.positions
    rope_positions = text_rope_positions(batch, row_indices, positions)
    placeholders: list[MediaRows] = []
    indices, first_rows, counts = np.unique(row_indices, return_index=True, return_counts=True)
    in_prompt = positions[first_rows] < batch.media_end[indices]
    for index, row, count in np.stack([indices, first_rows, counts], axis=1)[in_prompt].tolist():
        media, start, rows = batch.media[index], int(positions[row]), slice(row, row + count)
        rope_positions[rows] = media.rope_positions_at(positions[rows])
        for item in media.items:
            first, end = item.positions.searchsorted([start, start + count]).tolist()
            if first < end:
                own_rows = item.positions[first:end] + (row - start)
                placeholders.append(
                    MediaRows(item, int(batch.adapter_slot[index]), own_rows, first)
                )
    return forward._replace(rope_positions=rope_positions, media=tuple(placeholders))


def text_rope_positions(batch: Batch, row_indices: Indices, positions: Ints) -> Ints:
    """Of rows that lie behind their prompts' media."""
    return np.repeat((positions + batch.rope_delta[row_indices])[:, None], ROPE_AXES, axis=1)
