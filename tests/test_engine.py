"""The public surface: prompts, seeds, results, threads and interruptions."""

import pickle
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tiny import EOS, core_of, interrupted, random_ids

from rollout_engine import EngineStateError, PromptError, RolloutEngine

pytestmark = pytest.mark.usefixtures("one_token_a_step")

PROMPT = random_ids(21)
SHORT = {"max_new_tokens": 12, "seed": 0}


def test_every_form_of_prompt(engine, tokenizer):
    ids = tokenizer("héllo")["input_ids"]
    expected = engine.generate_group(ids, **SHORT)
    assert expected.prompt_ids == ids
    assert expected[0].text == tokenizer.decode(expected[0].token_ids, skip_special_tokens=True)
    for form in (
        "héllo",
        tokenizer("héllo"),
        tuple(ids),
        np.array(ids),
        torch.tensor(ids),
        torch.tensor([ids]),
    ):
        assert engine.generate_group(form, **SHORT) == expected
    for batch in (torch.tensor([ids]), np.array([ids]), iter([ids])):
        assert engine.generate_groups(batch, **SHORT) == [expected]
    chat = engine.generate_group([{"role": "user", "content": "hi"}], **SHORT)
    assert tokenizer.decode(chat.prompt_ids) == "<|start|>user\nhi<|end|><|start|>assistant\n"
    assert engine.generate_groups([]) == []


def test_keywords_as_trainers_pass_them(engine):
    expected = engine.generate_group(PROMPT, temperature=0.5, stop_token_ids=[9], **SHORT)
    unset = dict.fromkeys(["n", "top_p", "min_p", "repetition_penalty", "stop", "prefix"])
    keywords = {"temperature": torch.tensor(0.5), "stop_token_ids": np.int64(9)}
    assert engine.generate_group(PROMPT, **unset, **keywords, **SHORT) == expected


def test_a_seed_gives_distinct_rollouts_however_they_are_asked_for(engine):
    group = engine.generate_group(PROMPT, n=8, **SHORT)
    assert len({tuple(rollout.token_ids) for rollout in group}) == len(group) == 8
    assert [rollout.index for rollout in group] == list(range(8))
    assert [g[0] for g in engine.generate_groups([PROMPT] * 8, **SHORT)] == group.rollouts
    assert engine.generate_group(PROMPT, n=3, **SHORT).rollouts == group[:3]
    assert engine.generate_group(PROMPT, n=5, first_index=3, **SHORT).rollouts == group[3:]


def test_lists_give_each_prompt_its_own_value(engine):
    prompts, n, seeds, budgets = [PROMPT, [4, 5], PROMPT], [2, 1, 3], [7, 8, 9], [3, 9, 5]
    together = engine.generate_groups(
        prompts, n=n, seed=np.array(seeds), max_new_tokens=torch.tensor(budgets)
    )
    assert together == [
        engine.generate_group(prompts[i], n=n[i], seed=seeds[i], max_new_tokens=budgets[i])
        for i in range(3)
    ]


def test_a_fresh_seed_is_recorded_and_follows_the_engines_seed(model):
    def two_calls(**options):
        engine = RolloutEngine.from_model(model, **options)
        return engine, [engine.generate_group(PROMPT, max_new_tokens=9) for _ in range(2)]

    engine, (first, second) = two_calls(seed=3)
    assert first.seed != second.seed
    assert engine.generate_group(PROMPT, max_new_tokens=9, seed=second.seed) == second
    assert two_calls(seed=3)[1] == [first, second]
    assert two_calls()[1] != two_calls()[1]


def test_global_generators_are_untouched(tiny_folder, model, backend):
    def states():
        return (
            torch.get_rng_state().tolist(),
            pickle.dumps(np.random.get_state()),
            random.getstate(),
        )

    before = states()
    RolloutEngine.from_pretrained(tiny_folder, backend=backend).generate_group(
        "a", max_new_tokens=3
    )
    RolloutEngine.from_model(model, backend=backend).generate_group([1], n=2, max_new_tokens=3)
    assert states() == before


def test_to_tensors(engine):
    group = engine.generate_group(
        PROMPT, n=6, prefix=[70, 80], stop_token_ids=range(30), max_new_tokens=20, seed=0
    )
    tensors, context = group.to_tensors(), [*PROMPT, 70, 80]
    longest = max(len(rollout.token_ids) for rollout in group)
    assert len({len(rollout.token_ids) for rollout in group}) > 1
    for row, rollout in enumerate(group):
        count = len(rollout.token_ids)
        pad = longest - count
        assert {name: tensor[row].tolist() for name, tensor in tensors.items()} == {
            "input_ids": context + rollout.token_ids + [EOS] * pad,
            "attention_mask": [1] * (len(context) + count) + [0] * pad,
            "completion_ids": rollout.token_ids + [EOS] * pad,
            "completion_mask": [1] * count + [0] * pad,
            "logprobs": rollout.logprobs + [0] * pad,
            "raw_logprobs": rollout.raw_logprobs + [0] * pad,
            "tempered_logprobs": rollout.tempered_logprobs + [0] * pad,
            "versions": [0] * count + [-1] * pad,
        }


def test_progress_counts_this_call(engine):
    engine.generate_group(PROMPT, **SHORT)
    seen = []
    engine.generate_groups(
        [[1], [2]], n=2, max_new_tokens=[1, 3], ignore_eos=True, progress=seen.append
    )
    assert [(p.finished_rollouts, p.total_rollouts, p.generated_tokens) for p in seen] == [
        (2, 4, 4),
        (2, 4, 6),
        (4, 4, 8),
    ]


def test_two_threads_share_one_engine(engine):
    def generate(seed):
        return engine.generate_group(f"prompt {seed % 3}", n=3, max_new_tokens=30, seed=seed)

    expected = [generate(seed) for seed in range(12)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(generate, range(12))) == expected


def test_a_callback_that_raises_or_reenters_leaks_nothing(engine):
    expected = engine.generate_group(PROMPT, n=3, **SHORT)
    for callback, error in (
        (lambda _: 1 / 0, ZeroDivisionError),
        (lambda _: engine.generate_group(PROMPT), EngineStateError),
        (lambda _: engine.close(), EngineStateError),
    ):
        with pytest.raises(error):
            engine.generate_group(PROMPT, n=3, progress=callback, **SHORT)
        assert engine.stats().kv_tokens_in_use == 0
        assert engine.generate_group(PROMPT, n=3, **SHORT) == expected


@pytest.mark.slow
def test_ctrl_c_at_any_line_leaks_nothing(model):
    engine = RolloutEngine.from_model(model, kv_cache_tokens=64, max_step_tokens=17)

    def generate():
        return engine.generate_group(PROMPT, n=2, max_new_tokens=3, seed=0)

    expected = generate()
    engine.clear_cache()
    lines = interrupted(generate)
    assert lines > 500
    for line in range(1, lines, 3):
        engine.clear_cache()
        with pytest.raises(KeyboardInterrupt):
            interrupted(generate, line)
        assert engine.stats().kv_tokens_in_use == 0
        assert generate() == expected


def test_closing_frees_the_model_at_once(model):
    with RolloutEngine.from_model(model) as engine:
        engine.generate_group(PROMPT, **SHORT)
        cache = weakref.ref(core_of(engine).model.executor.runner._cache.native)
    assert cache() is None
    engine.close()
    with pytest.raises(EngineStateError, match="closed"):
        engine.generate_group(PROMPT)


FORK = """
engine = RolloutEngine.from_pretrained(sys.argv[1], threads=2)
def generate(seed):
    return engine.generate_group("a", n=2, max_new_tokens=5, seed=seed)
expected = generate(0)
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    same, first, second = pool.map_async(generate, [0, None, None], chunksize=1).get(60)
assert same == expected and first.seed != second.seed
"""


def test_forked_workers_generate_and_get_their_own_seeds(tiny_folder):
    script = f"import multiprocessing, sys\nfrom rollout_engine import RolloutEngine\n{FORK}"
    subprocess.run([sys.executable, "-c", script, tiny_folder], check=True, cwd=tiny_folder)


def test_results_and_errors_cross_processes(engine):
    group = engine.generate_group(PROMPT, n=2, **SHORT)
    assert pickle.loads(pickle.dumps(group)) == group
    assert str(pickle.loads(pickle.dumps(PromptError(3, "empty")))) == "prompt 3: empty"
