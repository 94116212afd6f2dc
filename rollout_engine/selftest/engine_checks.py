"""The whole engine: against transformers, and against itself under every schedule."""

import copy
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout_engine.engine.sync_engine import RolloutEngine
from rollout_engine.methods.pruning.pruner import Pruner
from rollout_engine.outputs import Group
from rollout_engine.selftest.models import random_model
from rollout_engine.selftest.subject import Figures, Subject, error_within, randn, require
from rollout_engine.training import episode_logprobs


class Case:
    """A model and a call, sized for the subject. The prompts share a start and fit no page."""

    def __init__(
        self,
        subject: Subject,
        dtype: torch.dtype = torch.bfloat16,
        seed: int = 0,
        tiny: str = "tiny",
        large: str = "small",
    ) -> None:
        small = subject.interpreted
        self.model = random_model(tiny if small else large, dtype, subject.device, seed)
        ids = np.random.default_rng(0).integers(self.model.config.vocab_size, size=1000).tolist()
        self.prompts = (
            [ids[:29], ids[:17] + ids[-2:]] if small else [ids[:755], ids[:300] + ids[-9:]]
        )
        self.n, self.new_tokens = (2, 5) if small else (5, 40)
        self.keywords: dict[str, Any] = {"max_new_tokens": self.new_tokens, "seed": 0}

    def run(self, engine: RolloutEngine, **keywords: Any) -> list[Group]:
        keywords = {"n": self.n} | self.keywords | keywords
        return engine.generate_groups(self.prompts, **keywords)

    def tight_limits(self) -> dict[str, int]:
        """Options under which the first prompt's group runs in chunks, and is preempted."""
        pool = len(self.prompts[0]) + self.new_tokens + 16
        chunks = {"max_step_tokens": pool // 4, "chunk_tokens": 1}
        return {"kv_cache_tokens": pool, "swap_tokens": pool, **chunks}


def _bits(groups: list[Group]) -> list[tuple[list[int], list[float], list[float]]]:
    return [(r.token_ids, r.logprobs, r.raw_logprobs) for group in groups for r in group]


@torch.no_grad()
def _logprobs_of(model: Any, groups: list[Group]) -> Tensor:
    parts = []
    for group in groups:
        for rollout in group:
            ids = torch.tensor([group.prompt_ids + rollout.token_ids], device=model.device)
            logits = model(ids).logits[0, len(group.prompt_ids) - 1 : -1].float()
            parts.append(logits.log_softmax(-1).gather(1, ids[0, len(group.prompt_ids) :, None]))
    return torch.cat(parts).flatten().cpu()


def error_against_transformers(subject: Subject, model: Any, groups: list[Group]) -> Figures:
    """In fp32 the bound is fixed. In 16 bits it is twice transformers' own error in that type."""
    exact = _logprobs_of(copy.deepcopy(model).float(), groups)
    ours = torch.tensor([p for group in groups for rollout in group for p in rollout.raw_logprobs])
    error, bound = float((ours - exact).abs().mean()), 2e-5
    if subject.arithmetic(model.dtype) != torch.float32:
        bound = 2 * float((_logprobs_of(model, groups) - exact).abs().mean())
    require(error <= bound, f"the mean error {error:.3g} is at most {bound:.3g}")
    return {"mean_error": error, "bound": bound}


def against_transformers(subject: Subject, dtype: torch.dtype) -> Figures:
    case = Case(subject, dtype)
    with subject.engine(case.model) as engine:
        return error_against_transformers(subject, case.model, case.run(engine))


def libraries(subject: Subject) -> Figures:
    """`batch_invariant=False`, with enough rows on a GPU for FlashInfer's cascade."""
    case = Case(subject)
    with subject.engine(case.model, batch_invariant=False) as engine:
        groups = case.run(engine, n=80 if subject.on_gpu else case.n)
    figures = error_against_transformers(subject, case.model, groups)
    return figures | {"flashinfer": subject.on_gpu and find_spec("flashinfer") is not None}


def one_rule(subject: Subject) -> Figures:
    case = Case(subject)
    case.keywords |= {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2}
    with subject.engine(case.model) as engine:
        groups = case.run(engine)
        for group in groups:
            engine.clear_cache()
            last = group[-1]
            alone = engine.generate_group(group.prompt_ids, first_index=last.index, **case.keywords)
            require(alone[0] == last, "a rollout alone equals itself in a batch")
            scores = engine.score(group.prompt_ids, last.token_ids, temperature=0.8)
            require(scores == last.tempered_logprobs, "a score has the bits of the rollout")
        if not subject.interpreted:
            crowd = case.run(engine, n=150)
            require(
                [g[: case.n] for g in crowd] == [g[:] for g in groups], "300 rows change nothing"
            )

    with subject.engine(case.model, **case.tight_limits()) as engine:
        squeezed = engine.generate_group(case.prompts[0], n=case.n, **case.keywords)
        require(squeezed == groups[0], "chunks and a full pool change nothing")
        stats = engine.stats()
    require(stats.preemptions, "the pool was small enough to preempt")
    return {"preemptions": stats.preemptions, "swapped_tokens": stats.swapped_tokens}


def speculation(subject: Subject) -> Figures:
    """The first rollouts are drafts for the second: right at first, and then wrong."""
    case = Case(subject)
    penalised = {"frequency_penalty": 0.5, "temperature": 0.5}
    with subject.engine(case.model) as engine:
        expected = [case.run(engine), case.run(engine, **penalised)]
    with subject.engine(case.model, speculation="always") as engine:
        got = [case.run(engine), case.run(engine, **penalised)]
        require(got == expected, "drafts change nothing")
        stats = engine.stats()
    require(
        stats.drafted_tokens > stats.accepted_tokens > 0, "some drafts were right, and some not"
    )
    return {"drafted_tokens": stats.drafted_tokens, "accepted_tokens": stats.accepted_tokens}


def pruning_and_reuse(subject: Subject) -> Figures:
    case = Case(subject, torch.float32)
    prompt, keywords = case.prompts[1], case.keywords
    keywords |= {"n": 4, "top_p": 0.9}
    with subject.engine(case.model) as engine:
        whole = engine.generate_group(prompt, **keywords)
        keywords |= {"seed": 1, "lenience": 1, "pruner": Pruner(detect_at=3, warmup_steps=0)}
        pruned = engine.generate_group(prompt, **keywords)
    lengths = [rollout.reused_tokens for rollout in pruned]
    require(sorted(lengths) == [3, 3, case.new_tokens, case.new_tokens], "half go on, all reused")
    for ours, theirs, length in zip(pruned, whole, lengths, strict=True):
        require(ours.logprobs == theirs.logprobs[:length], "a kept token has the bits of its draw")
    with torch.no_grad():
        ids = torch.tensor([prompt + r.token_ids[:2] for r in whole], device=case.model.device)
        expected = case.model.model(ids).last_hidden_state[:, -1].cpu()
    states = torch.stack([torch.from_numpy(np.asarray(r.hidden_state)) for r in pruned])
    return {"error": error_within(states, expected, 2e-4)}


def hogwild(subject: Subject) -> Figures:
    """Against the trainer's replay, and alone against a run that sleep interrupts."""
    case = Case(subject, torch.float32)
    ends = range(0, case.model.config.vocab_size, 2 if subject.interpreted else 8)
    keywords = case.keywords
    keywords |= {"label": [1, 2], "own_header": [3], "step_end_ids": ends}
    with subject.engine(case.model) as engine:
        episode = engine.generate_hogwild(case.prompts[1], **keywords)
        engine.submit_hogwild(case.prompts[1], **keywords)
        engine.submit(case.prompts[0], max_new_tokens=1)
        for _ in range(5):
            engine.step()
        engine.sleep()
        engine.wake()
        while not (ended := engine.step()):
            pass
    require(any(one.merged for one in episode.passes), "a step was merged")
    require(ended == [episode], "a replay in other company has the same bits")
    with torch.no_grad():
        replayed = episode_logprobs(case.model, episode).cpu()
    return {"error": error_within(episode.to_tensors().logprobs, replayed, 2e-4)}


def graphs_against_eager(subject: Subject) -> Figures:
    case = Case(subject)
    size, results = case.model.config.vocab_size, []
    calls: list[dict[str, Any]] = [
        {"n": [2, 1], "allowed_token_ids": range(0, size, 2)},
        {"n": [1, 3], "allowed_token_ids": range(1, size, 2)},
    ]
    for graphs in (True, False):
        with subject.engine(case.model, cuda_graphs=graphs) as engine:
            # Three rows and then four share a graph, whose padding row must leave no trace.
            results.append([case.run(engine, entropy=True, **call) for call in calls])
    require(results[0] == results[1], "graphs give the bits of eager steps")
    for call, groups in zip(calls, results[0], strict=True):
        drawn = {token for group in groups for rollout in group for token in rollout.token_ids}
        require(drawn <= set(call["allowed_token_ids"]), "each step reads its own bitmasks")
    return {}


def overlap_against_serial(subject: Subject) -> Figures:
    case = Case(subject)
    results = []
    for overlap in (True, False):
        with subject.engine(case.model, async_scheduling=overlap, speculation="off") as engine:
            dropped = engine.submit(case.prompts[1], n=2, max_new_tokens=8, ignore_eos=True)
            for _ in range(2):
                engine.step()
            engine.cancel(dropped)  # while its next step is in flight
            results.append(case.run(engine, n=[2, 1], repetition_penalty=1.2, logit_bias={5: 3}))
    require(results[0] == results[1], "steps that are planned ahead give the bits of serial steps")
    return {}


def update(subject: Subject) -> Figures:
    case, trained = Case(subject), Case(subject, seed=1)
    with subject.engine(trained.model) as engine:
        expected = _bits(case.run(engine))
    with subject.engine(case.model) as engine:
        before = _bits(case.run(engine))
        require(before != expected, "the two sets of weights differ")
        try:
            engine.update_weights(list(trained.model.named_parameters())[:-1])
        except ValueError:
            require(_bits(case.run(engine)) == before, "a failed update changes nothing")
        require(engine.version == 0, "an incomplete update is refused")
        engine.update_weights(trained.model)
        require(_bits(case.run(engine)) == expected, "an update equals a fresh engine")
    return {}


def sleep(subject: Subject) -> Figures:
    case, freed = Case(subject), {}
    with subject.engine(case.model) as engine:
        expected = _bits(case.run(engine))
        for level in (1, 2):
            before = _free_mib(subject)
            engine.sleep(level)
            if subject.on_gpu:
                mib = freed[f"level_{level}_freed_mib"] = _free_mib(subject) - before
                require(mib >= 64, f"the {mib} MiB that sleep frees include the pool's 64")
            if level == 2:
                engine.update_weights(case.model)
            engine.wake()
            require(_bits(case.run(engine)) == expected, f"level {level} changes nothing")
    return freed


def adapters(subject: Subject) -> Figures:
    """Graphs are captured again for a larger rank, even if its adapter comes in a deep sleep."""
    case = Case(subject)
    (small, _), (large, merged) = (_adapter(case.model, rank) for rank in (4, 40))
    with subject.engine(case.model, cuda_graphs=False, async_scheduling=False) as engine:
        base = _bits(case.run(engine))
        engine.load_adapter("a", large, peft_config={"r": 40, "lora_alpha": 40})
        expected = case.run(engine, adapter="a")
    with subject.engine(case.model) as engine:
        engine.load_adapter("a", small, peft_config={"r": 4, "lora_alpha": 4})
        first = case.run(engine, adapter=["a", None])
        require(_bits(first)[case.n :] == base[case.n :], "the base model keeps its bits")
        engine.sleep(2)
        engine.load_adapter("b", large, peft_config={"r": 40, "lora_alpha": 40})
        engine.update_weights(case.model)
        engine.wake()
        mixed = _bits(case.run(engine, adapter=["a", "b"]))
    alone = _bits([first[0], expected[1]])
    require(mixed == alone, "adapters in one batch have the bits that each has alone")
    ours = torch.tensor([p for group in expected for r in group for p in r.raw_logprobs])
    exact, without = (_logprobs_of(model, expected) for model in (merged, case.model))
    error, effect = (float((each - exact).abs().mean()) for each in (ours, without))
    require(error <= effect / 10, f"the error {error:.3g} is far below the adapter's {effect:.3g}")
    return {"mean_error": error, "effect_of_adapter": effect}


@torch.no_grad()
def _adapter(model: Any, rank: int) -> tuple[dict[str, Tensor], Any]:
    """A random one as PEFT names it, and a copy of the model in fp32 with it merged in."""
    factors: dict[str, Tensor] = {}
    merged = copy.deepcopy(model).float()
    for index, (name, module) in enumerate(merged.named_modules()):
        if name.endswith("_proj"):
            (outputs, inputs), weight = module.weight.shape, module.weight
            a = randn(rank, inputs, seed=index).to(weight) * weight.std()
            b = randn(outputs, rank, seed=~index).to(weight) / rank**0.5
            factors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            weight += b @ a
    return factors, merged


def _free_mib(subject: Subject) -> int:
    return torch.cuda.mem_get_info(subject.device)[0] >> 20 if subject.on_gpu else 0
