"""What goes wrong only over many steps: resuming, staleness, and costs that grow too fast."""

import copy

import pytest
import torch
from tiny import drain, lines_run, make_model, random_ids

from rollout_engine import RolloutEngine

pytestmark = pytest.mark.slow

PROMPTS = [random_ids(20 + 7 * i, seed=i) for i in range(4)]


def test_a_resumed_engine_returns_queued_groups_in_the_same_order(model, tmp_path):
    old, new = (
        RolloutEngine.from_model(model, seed=1, max_running=2, speculation="off") for _ in range(2)
    )
    old.collect(PROMPTS, groups=1, n=2, max_new_tokens=100, data=range(4))
    old.save_state(tmp_path / "state")
    new.load_state(tmp_path / "state")
    ours, theirs = new.drain(), old.drain()
    assert [group.data for group in ours] == [group.data for group in theirs] and ours == theirs


def train(model, engine, steps, keywords):
    """Steps of REINFORCE over four prompts, so that each is met again."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in steps:
        prompts = [PROMPTS[(2 * step + i) % 4] for i in range(2 if step else 5)]
        call = {"n": 3, "max_new_tokens": 40, "stop_token_ids": range(16)}
        for group in engine.collect(prompts, groups=2, **call, **keywords):
            batch, start = group.to_tensors(), len(group.prompt_ids) - 1
            logits = model(batch.input_ids, batch.attention_mask).logits[:, start:-1]
            logprobs = logits.log_softmax(-1).gather(-1, batch.completion_ids[..., None])[..., 0]
            rewards = torch.tensor([float(sum(rollout.token_ids) % 3 - 1) for rollout in group])
            (-rewards[:, None] * logprobs * batch.completion_mask).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights(model)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"lenience": 1.5}, {"max_staleness": 1, "lenience": 1.5}, {"segment_tokens": 7}],
    ids=str,
)
@pytest.mark.parametrize("limit", [{"max_running": 4}, {"kv_cache_tokens": 192}], ids=str)
def test_a_resumed_run_ends_with_the_weights_of_one_that_went_on(model, tmp_path, keywords, limit):
    options = {"seed": 1, "speculation": "off", **limit}
    whole = copy.deepcopy(model)
    train(whole, RolloutEngine.from_model(whole, **options), range(7), keywords)

    resumed = copy.deepcopy(model)
    for steps in (range(2), range(2, 3), range(3, 5), range(5, 7)):
        engine = RolloutEngine.from_model(resumed, **options)
        if steps.start:
            engine.load_state(tmp_path / "state")
        train(resumed, engine, steps, keywords)
        engine.save_state(tmp_path / "state")
    assert not torch.equal(whole.lm_head.weight, model.lm_head.weight)
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


def test_a_group_that_is_sure_to_go_stale_is_not_begun(model):
    engine = RolloutEngine.from_model(model, speculation="off")
    bounds = {"groups": 1, "max_staleness": 1, "segment_tokens": 2}
    done = engine.collect(PROMPTS[:2], max_new_tokens=50, ignore_eos=True, **bounds)
    engine.update_weights(model)
    done += engine.collect(**bounds)
    engine.update_weights(model)
    done += engine.drain()
    assert (len(done), engine.stats().generated_tokens) == (2, 100)


@pytest.mark.parametrize("segment_tokens", [None, 3])
@pytest.mark.parametrize("updates_per_step", [1, 2])
@pytest.mark.parametrize("max_staleness", [1, 2, 4])
def test_a_steady_loop_throws_no_token_away(model, max_staleness, updates_per_step, segment_tokens):
    engine = RolloutEngine.from_model(model, speculation="off")
    bounds = {"groups": 2, "max_staleness": max_staleness, "segment_tokens": segment_tokens}

    def step(prompts):
        version = engine.version
        groups = engine.collect(prompts, n=2, max_new_tokens=30, stop_token_ids=range(8), **bounds)
        assert all(version - min(r.versions) <= max_staleness for g in groups for r in g)
        engine.update_weights(model, version + updates_per_step)
        return groups

    for _ in range(2):  # from which it learns how far the version moves in a step
        step([])
    done = step([[prompt] for prompt in range(8, 32)])
    for _ in range(100):
        done += step([]) if engine.pending else []
    kept = sum(len(rollout.token_ids) for group in done for rollout in group)
    assert (len(done), kept) == (24, engine.stats().generated_tokens)


@pytest.mark.parametrize("keep_kv", [False, True])
def test_one_version_never_stands_for_two_policies(model, trained, keep_kv):
    engine = RolloutEngine.from_model(model, speculation="off")
    call = {"n": 2, "max_new_tokens": 12, "ignore_eos": True, "seed": 0}
    ticket = engine.submit(PROMPTS[2], **call)
    engine.collect(PROMPTS[:2], groups=1, segment_tokens=4, **call)
    engine.update_weights(trained, version=0, keep_kv=keep_kv)
    groups = [*engine.drain(max_staleness=0), drain(engine)[ticket]]
    assert len(groups) == 3 == engine.stats().restarted_groups
    for group in groups:
        for rollout in group:
            assert rollout.versions == [0] * 12
            assert rollout.logprobs == engine.score(group.prompt_ids, rollout.token_ids)


def test_an_episode_starts_over_under_a_repeated_version(model, trained, tokenizer):
    call = {"workers": 2, "max_new_tokens": 9, "ignore_eos": True, "seed": 0, "preamble": ""}
    engine = RolloutEngine.from_model(model, tokenizer)
    ticket = engine.submit_hogwild([1, 2], **call)
    for _ in range(5):
        engine.step()
    engine.update_weights(trained, version=0)
    expected = RolloutEngine.from_model(trained, tokenizer).generate_hogwild([1, 2], **call)
    assert drain(engine)[ticket].rollouts == expected.rollouts


def test_the_work_on_a_queue_grows_in_step_with_its_length():
    model = make_model(num_hidden_layers=1)

    def work(count):
        engine = RolloutEngine.from_model(model, speculation="off", threads=1)
        prompts = [[1 + i % 250, 1 + i // 250] for i in range(count)]
        engine.collect(prompts, groups=4, max_staleness=1, max_new_tokens=2, seed=0)

        def steps():
            for _ in range(3):
                engine.update_weights(model)
                engine.collect(groups=4, max_staleness=1)

        return lines_run(steps)

    # An epoch has more steps as it has more prompts, so a step must not cost more.
    assert work(1000) < 1.1 * work(100)


def test_the_work_of_a_submit_does_not_grow_with_the_prompts_history(model):
    def work(count):
        engine = RolloutEngine.from_model(model, threads=1)
        engine.generate_group([1], n=count, max_new_tokens=1, seed=0)
        return lines_run(
            lambda: [engine.submit([1], first_index=i, max_new_tokens=1, seed=0) for i in range(20)]
        )

    assert work(2000) < 1.1 * work(200)
