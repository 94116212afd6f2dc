"""The whole engine on a model with recurrent layers, or with latent attention and experts."""

from typing import Any

from transformers import CONFIG_MAPPING

from rollout_engine.outputs import to_tensors
from rollout_engine.selftest.engine_checks import Case
from rollout_engine.selftest.entries import Skipped
from rollout_engine.selftest.exact_checks import gradients_of
from rollout_engine.selftest.models import SHAPES
from rollout_engine.selftest.subject import Figures, Subject, require
from rollout_engine.training import exact_logprobs

# The rollouts of the first call are drafts for the second: right at first, and then wrong.
_CALLS: tuple[dict[str, Any], ...] = ({}, {"frequency_penalty": 0.5, "temperature": 0.5})


def family_under_every_schedule(subject: Subject, family: str) -> Figures:
    if (model_type := SHAPES[f"tiny-{family}"][0]) not in CONFIG_MAPPING:
        raise Skipped(f"this version of transformers has no {model_type}")
    case = Case(subject, tiny=f"tiny-{family}", large=f"small-{family}")
    del case.prompts[1:]
    with subject.engine(case.model, cuda_graphs=False, async_scheduling=False) as engine:
        expected = [case.run(engine, **call) for call in _CALLS]
    with subject.engine(case.model, speculation="always") as engine:
        got = [case.run(engine, **call) for call in _CALLS]
        require(got == expected, "graphs, cached prompts and drafts change nothing")
        drafts = engine.stats()
    require(drafts.drafted_tokens > drafts.accepted_tokens, "some drafts were rolled back")

    limits = case.tight_limits()
    if family == "hybrid":
        limits["state_slots"] = 8
    with subject.engine(case.model, **limits) as engine:
        engine.generate_group(case.prompts[0], max_new_tokens=1)
        engine.sleep()
        engine.wake()
        require(case.run(engine) == expected[0], "sleep, chunks and a full pool change nothing")
        stats = engine.stats()
    require(stats.preemptions, "the pool was small enough to preempt")

    batch = to_tensors(expected[0])
    logprobs = exact_logprobs(case.model, batch, backend=subject.backend)
    require(logprobs.cpu().equal(batch.tempered_logprobs), "the trainer has the rollout's bits")
    gradients = gradients_of(case.model, logprobs).values()
    require(all(each.isfinite().all() for each in gradients), "the gradient is finite")
    return {"accepted_tokens": drafts.accepted_tokens, "swapped_tokens": stats.swapped_tokens}
