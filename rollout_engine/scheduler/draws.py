"""The sampler's part of a step. It is built last, when the tokens before each draw are known."""

import numpy as np

from rollout_engine.arrays import NO_INTS, Ints, Records
from rollout_engine.sampling.metadata import DRAW, SamplingMetadata, SeenTokens
from rollout_engine.scheduler.batch import Batch, steered_until
from rollout_engine.scheduler.extension import ExtraRows
from rollout_engine.scheduler.plan import StepPlan
from rollout_engine.scheduler.sequence import Sequence


def sampling_metadata(plan: StepPlan, batch: Batch) -> SamplingMetadata:
    """It also notes in the plan whose hidden states will come back."""
    sequences, indices, lengths = plan.points
    draws, seen_tokens = batch.draws.take(indices), batch.seen_tokens()
    draws["position"] = lengths - draws["prompt_length"]
    steering = _Steering()
    steered = (
        np.flatnonzero(lengths < batch.steered_until[indices]).tolist() if batch.steered else []
    )
    if plan.forks:  # each child takes its parent's draw, with its own key and steering
        children = range(len(plan.running.sequences), plan.first_draft_draw)
        draws["key"][children] = [sequences[row].key for row in children]
        steered = sorted({*steered, *(row for row in children if steered_until(sequences[row]))})
    for row in steered:
        sequence = sequences[row]
        steering.add(row, sequence, batch.tokens[indices[row], len(sequence.prompt) : lengths[row]])
    if plan.dropped and (rows := [r for r, s in enumerate(sequences) if s in plan.dropped]):
        # Their counts of seen tokens are gone, and nobody reads these draws.
        draws["repetition_penalty"][rows] = 1
        draws["presence_penalty"][rows] = draws["frequency_penalty"][rows] = 0
    if plan.score_draws is not None:
        draws = np.concatenate([draws, plan.score_draws], dtype=DRAW)
    if plan.extra:
        for row, writer in enumerate(plan.extra.writers, len(draws)):
            if len(writer.completion) < steered_until(writer):
                steering.add(row, writer, np.array(writer.completion, np.int32))
        draws = np.concatenate([draws, _writers_draws(plan.extra, seen_tokens)], dtype=DRAW)
    plan.watchers = list(steering.watchers.values())
    has_details = batch.has_details or bool(plan.extra or plan.dropped)
    banned = steering.write_to(draws)
    return SamplingMetadata(draws, seen_tokens, banned, list(steering.watchers), has_details)


class _Steering:
    """Gathers the masks, the tokens to reuse and the watches of a step's draws."""

    def __init__(self) -> None:
        self.watchers: dict[int, Sequence] = {}
        self._rows_by_ban: dict[frozenset[int], list[int]] = {}
        self._reused: list[tuple[int, np.int32, np.float32]] = []

    def add(self, row: int, sequence: Sequence, completion: Ints) -> None:
        position, mask, reuse = len(completion), sequence.rules.mask, sequence.reuse
        if mask and position < mask.until:
            self._rows_by_ban.setdefault(mask.banned(completion), []).append(row)
        if reuse and position < reuse.end:
            self._reused.append((row, reuse.tokens[position], reuse.accept_thresholds[position]))
        if position + 1 == sequence.watch_at:
            self.watchers[row] = sequence

    def write_to(self, draws: Records) -> Ints:
        """Returns the list of banned ids that the draws index."""
        if self._reused:
            rows, tokens, thresholds = map(list, zip(*self._reused, strict=True))
            draws["try_reuse"][rows] = 1
            draws["reuse_token"][rows], draws["accept_threshold"][rows] = tokens, thresholds
        banned: list[int] = []
        for ids, rows in self._rows_by_ban.items():
            draws["first_banned"][rows], draws["banned_count"][rows] = len(banned), len(ids)
            banned += ids
        return np.array(banned, np.int32) if banned else NO_INTS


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
