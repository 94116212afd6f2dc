"""Gives a step's samples to the sequences that they were drawn for."""

from functools import partial
from itertools import compress

from rollout_engine.cache.page_pool import PagePool
from rollout_engine.outputs import Stats
from rollout_engine.sampling.metadata import INVALID_TOKEN, TOKEN_DETAILS, Samples
from rollout_engine.scheduler.batch import Batch
from rollout_engine.scheduler.drafts import accept_drafts
from rollout_engine.scheduler.output import StepOutput
from rollout_engine.scheduler.plan import StepPlan
from rollout_engine.scheduler.sequence import Sequence, append_tokens


def append_samples(
    plan: StepPlan, samples: Samples, batch: Batch, pool: PagePool, totals: Stats
) -> StepOutput:
    """If a draw failed, it appends nothing."""
    tokens, logprobs = samples.tokens.tolist(), samples.packed_logprobs()
    if INVALID_TOKEN in tokens and (failed := _at_fault(plan, tokens)) is not None:
        return StepOutput([], [], [], failed)
    if samples.hidden_states is not None:  # first, so that a token never lacks its state
        for sequence, state in zip(plan.watchers, samples.hidden_states, strict=True):
            sequence.hidden_state = state.copy()

    advanced, inspected = _append_to_running(plan, samples, tokens, logprobs, batch)
    row = len(plan.running.sequences)
    for parent, children in plan.forks:
        rows = slice(row, row := row + len(children))
        if parent not in plan.dropped:
            append_tokens(children, tokens[rows], logprobs[rows])
            advanced = advanced + children
            inspected += zip(children, range(rows.start, rows.stop), strict=True)
    finished = [
        sequence for sequence, own_row in inspected if sequence.inspect_last_token(samples, own_row)
    ]
    may_halt = [sequence for sequence, _ in inspected]
    totals.forward_steps += 1
    totals.prefill_tokens += plan.prefill_tokens
    totals.generated_tokens += len(advanced)

    if plan.drafts:
        finished += accept_drafts(plan.drafts, samples[row:], batch, pool)
        may_halt = list(dict.fromkeys(may_halt + [draft.sequence for draft in plan.drafts]))
        accepted = sum(draft.accepted for draft in plan.drafts)
        totals.generated_tokens += accepted
        totals.accepted_tokens += accepted
        totals.drafted_tokens += len(plan.points.sequences) - row
        totals.verifications += len(plan.drafts)
    row = len(plan.points.sequences)
    for sequence, draws in plan.scored:
        rows = slice(row, row := row + draws)
        if sequence not in plan.dropped:
            for name, values in sequence.details.items():
                read = partial(TOKEN_DETAILS[name], samples)
                values[sequence.recorded :] = map(read, range(rows.start, rows.stop))
            sequence.packed_logprobs += samples.logprobs[rows].tobytes()
            totals.scored_tokens += draws
            if not sequence.unscored:
                sequence.finish_reason = "length"
                finished.append(sequence)
    if plan.extra:
        append_tokens(plan.extra.writers, tokens[row:], logprobs[row:])
        for own_row, writer in enumerate(plan.extra.writers, row):
            writer.inspect_last_token(samples, own_row)
        totals.generated_tokens += len(plan.extra.writers)
        advanced = advanced + plan.extra.hosts
    return StepOutput(advanced, finished, [sequence for sequence in may_halt if sequence.halted])


def _append_to_running(
    plan: StepPlan, samples: Samples, tokens: list[int], logprobs: list[bytes], batch: Batch
) -> tuple[list[Sequence], list[tuple[Sequence, int]]]:
    """Returns those that got a token, and those that need a closer look, with their rows."""
    sequences, indices, lengths = plan.running
    rows: range | list[int] = range(len(sequences))
    new = samples.tokens[: len(sequences)]
    if plan.dropped:
        rows = [row for row, sequence in enumerate(sequences) if sequence not in plan.dropped]
        sequences, indices, lengths, new = (
            [sequences[r] for r in rows],
            indices[rows],
            lengths[rows],
            new[rows],
        )
        tokens, logprobs = new.tolist(), [logprobs[row] for row in rows]
    append_tokens(sequences, tokens, logprobs)
    batch.tokens[indices, lengths] = new
    places: list[int] = []
    if not plan.only_stop_ids_matter:
        places = (lengths + 1 >= batch.inspect_from[indices]).nonzero()[0].tolist()
    if not batch.stop_ids.isdisjoint(tokens):
        stopping = compress(range(len(sequences)), map(batch.stop_ids.__contains__, tokens))
        places = sorted({*places, *stopping})
    return sequences, [(sequences[place], rows[place]) for place in places]


def _at_fault(plan: StepPlan, tokens: list[int]) -> set[Sequence] | None:
    """None if only draws that nobody reads have failed."""
    owners = [*plan.points.sequences, *(s for s, draws in plan.scored for _ in range(draws))]
    owners += plan.extra.writers if plan.extra else []
    invalid = {owner for owner, token in zip(owners, tokens, strict=True) if token == INVALID_TOKEN}
    invalid -= plan.dropped.union(*(children for p, children in plan.forks if p in plan.dropped))
    drafting = {draft.sequence for draft in plan.drafts}
    for sequence in invalid & drafting:
        sequence.drafting = None  # the fault may be a guess's, so it tries without
    return invalid - drafting if invalid else None
