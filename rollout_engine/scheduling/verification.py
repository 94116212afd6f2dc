"""Gives drafts their rows and pages in a step, and keeps what the sampler agreed with."""

from itertools import compress

from rollout_engine.cache.page_pool import PagePool
from rollout_engine.kernels.layout import PAGE_SIZE, pages_for
from rollout_engine.kernels.sampling import Samples
from rollout_engine.scheduling.batch import Batch
from rollout_engine.scheduling.drafts import Draft
from rollout_engine.scheduling.sequence import Sequence


def ready_for_drafts(batch: Batch) -> list[Sequence]:
    """Those that draw in this step, and not their first token."""
    order = batch.order
    scheduled, length = batch.scheduled[order], batch.length[order]
    drawing = (batch.computed[order] + scheduled == length) & (length > batch.stem_length[order])
    return list(compress(batch.sequences, drawing.tolist()))


def place_drafts(proposed: list[Draft], batch: Batch, pool: PagePool) -> list[Draft]:
    """They take only what is left over, so they never hold a sequence back or preempt one."""
    placed = []
    for draft in proposed:
        sequence = draft.sequence
        held = int(batch.page_count[sequence.slot])
        spare = max(pool.available - len(batch), 0)
        del draft.tokens[(held + spare) * PAGE_SIZE - sequence.length :]
        del draft.tokens[sequence.halt_at - len(sequence.completion) - 1 :]
        if draft.tokens:
            missing = pages_for(sequence.length + len(draft.tokens)) - held
            batch.add_draft(sequence, draft.tokens, [pool.allocate() for _ in range(missing)])
            placed.append(draft)
    return placed


def accept_drafts(
    drafts: list[Draft], samples: Samples, batch: Batch, pool: PagePool
) -> list[Sequence]:
    """Each sequence has its first token. Returns those that a later one finished.

    A draft token that equals the sampled one was computed on the right context, so the draw from
    its row is the next token.
    """
    tokens, logprobs, first, finished = samples.tokens.tolist(), samples.packed_logprobs(), 0, []
    for draft in drafts:
        sequence = draft.sequence
        for row, guess in enumerate(draft.tokens, first):
            if sequence.finish_reason or guess != sequence.completion[-1]:
                break
            if sequence.offer and sequence.offer.end == len(sequence.completion) - 1:
                break  # the offer has just ended, and the later draws still had it
            draft.accepted += 1
            if sequence.append(tokens[row], logprobs[row]):
                finished.append(sequence)
            sequence.append_details(samples, row)
        first += len(draft.tokens)
        pool.release(batch.settle_draft(sequence))
    return finished
