"""The sampler's part of a step. It is built last, when the tokens before each draw are known."""

import numpy as np

from rollout_engine.arrays import Records
from rollout_engine.sampling.metadata import DRAW, SamplingMetadata, SeenTokens
from rollout_engine.scheduler.batch import Batch, steered_until
from rollout_engine.scheduler.extension import ExtraRows
from rollout_engine.scheduler.plan import StepPlan
from rollout_engine.scheduler.steering import Steering


def sampling_metadata(plan: StepPlan, batch: Batch) -> SamplingMetadata:
    """It also notes in the plan whose hidden states will come back."""
    sequences, indices, lengths = plan.points
    draws, seen_tokens = batch.draws.take(indices), batch.seen_tokens()
    draws["position"] = lengths - draws["prompt_length"]
    steered = (
        np.flatnonzero(lengths < batch.steered_until[indices]).tolist() if batch.steered else []
    )
    if plan.forks:  # each child takes its parent's draw, with its own key and steering
        children = range(len(plan.running.sequences), plan.first_draft_draw)
        draws["key"][children] = [sequences[row].key for row in children]
        steered = sorted({*steered, *(row for row in children if steered_until(sequences[row]))})
    to_steer = [(row, sequences[row]) for row in steered]
    if plan.dropped and (rows := [r for r, s in enumerate(sequences) if s in plan.dropped]):
        # Their counts of seen tokens are gone, and nobody reads these draws.
        draws["repetition_penalty"][rows] = 1
        draws["presence_penalty"][rows] = draws["frequency_penalty"][rows] = 0
    if plan.score_draws is not None:
        draws = np.concatenate([draws, plan.score_draws], dtype=DRAW)
    if plan.extra:
        writers = enumerate(plan.extra.writers, len(draws))
        to_steer += ((row, w) for row, w in writers if len(w.completion) < steered_until(w))
        draws = np.concatenate([draws, _writers_draws(plan.extra, seen_tokens)], dtype=DRAW)
    has_details = batch.has_details or bool(plan.extra or plan.dropped)
    if not to_steer:
        return SamplingMetadata(draws, seen_tokens, has_details=has_details)
    steering, positions = Steering(plan), draws["position"].tolist()
    for row, sequence in to_steer:
        steering.add(row, sequence, positions[row])
    bitmasks, biases = steering.write_to(draws)
    plan.watchers, watched = list(steering.watchers.values()), list(steering.watchers)
    return SamplingMetadata(draws, seen_tokens, bitmasks, biases, watched, has_details)


def _writers_draws(extra: ExtraRows, seen_tokens: dict[int, SeenTokens]) -> Records:
    draws = np.zeros(len(extra.writers), DRAW)
    for row, writer in enumerate(extra.writers):
        draws[row] = writer.rules.draw
        draw = draws[row]
        draw["key"], draw["position"] = writer.key, len(writer.completion)
        if writer in extra.seen_tokens:  # its penalties count the prompt and its own tokens
            seen_row = -1 - row  # negative, so that it is no index of the batch
            draw["seen_row"], draw["prompt_length"] = seen_row, len(writer.prompt)
            seen_tokens[seen_row] = extra.seen_tokens[writer]
    return draws
