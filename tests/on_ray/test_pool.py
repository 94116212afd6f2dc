"""A pool of replicas against one engine, bit for bit."""

import asyncio
import os
import signal
import threading
from dataclasses import replace

import pytest
import torch
from isolation import require_isolation, start_ray
from manual import run_samples
from tiny import TOLERANCE, core_of, drain, largest_error, make_model, random_ids, without_versions

from rollout_engine import (
    ArgumentError,
    AsyncRolloutEngine,
    EngineStateError,
    NumericalError,
    Pruner,
    ReplicaPool,
    RolloutEngine,
)

require_isolation()

PROMPTS = [random_ids(5 + 7 * i, i) for i in range(6)]
SAMPLING = {"n": 5, "max_new_tokens": 90, "seed": 3}
OPTIONS = {"chunk_tokens": 8, "max_running": 6, "threads": 1}


@pytest.fixture(scope="module")
def ray():
    cluster = start_ray(num_cpus=8)
    yield cluster
    cluster.shutdown()


@pytest.fixture(scope="module")
def shared_pool(ray, model, tokenizer):
    with ReplicaPool.from_model(model, tokenizer, replicas=2, **OPTIONS) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool, model, monkeypatch):
    """Reports after every step, so that even these short rollouts span many turns."""
    monkeypatch.setattr("rollout_engine.distributed.dispatcher._TURN_SECONDS", 0)
    shared_pool.update_weights(model, 0)
    shared_pool.clear_cache()
    return shared_pool


def steps_of_each(pool):
    return [a.stats.forward_steps for a in core_of(pool).scheduler._loads.values()]


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"top_logprobs": 3, "top_p": 0.9, "repetition_penalty": 1.2, "stop": ["e", "ab"]},
        {"sampling_mask": True, "top_p": 0.9},
        {"prefix": [1, 2, 3], "min_new_tokens": 20},
    ],
)
def test_two_replicas_give_one_engines_groups(pool, engine, more):
    before, reports = steps_of_each(pool), []
    groups = pool.generate_groups(PROMPTS * 2, progress=reports.append, **SAMPLING | more)
    assert groups == engine.generate_groups(PROMPTS * 2, **SAMPLING | more)
    assert all(now > then for now, then in zip(steps_of_each(pool), before, strict=True))
    assert reports[-1].generated_tokens == sum(len(r.token_ids) for g in groups for r in g)
    assert pool.stats().kv_tokens_in_use == pool.stats().waiting_sequences == 0


@pytest.mark.parametrize("staged", [True, False])
def test_replicas_widen_together_or_not_at_all(ray, staged, monkeypatch):
    old, trained = make_model(dtype=torch.bfloat16), make_model(seed=1).bfloat16().float()
    trained.lm_head.weight.data *= 1 + 2**-10  # the last tensor, and too small a step for bf16

    def sample(engine):
        return list(map(without_versions, engine.generate_groups(PROMPTS, **SAMPLING)))

    with ReplicaPool.from_model(old, replicas=2, **OPTIONS) as pool:
        growth, enough_for_one = core_of(pool).model.executor.growth, 3 * old.num_parameters()
        with monkeypatch.context() as patch, pytest.raises(EngineStateError, match="more memory"):
            patch.setattr(
                core_of(pool).model.executor,
                "growth",
                lambda dtype: [replace(g, available_bytes=enough_for_one) for g in growth(dtype)],
            )
            pool.update_weights(trained.named_parameters(), staged=staged)
        assert sample(pool) == sample(RolloutEngine.from_model(old))
        pool.update_weights(trained.named_parameters(), staged=staged)
        assert sample(pool) == sample(RolloutEngine.from_model(trained))
        assert pool.config.dtype == "float32" and all(steps_of_each(pool))


def test_one_large_group_is_cut_into_chunks(pool, engine):
    before, sampling = steps_of_each(pool), SAMPLING | {"n": 40}
    assert pool.generate_group("hello", **sampling) == engine.generate_group("hello", **sampling)
    assert all(now > then for now, then in zip(steps_of_each(pool), before, strict=True))


def test_stragglers_move_to_the_idle_replica(pool, engine):
    sampling = {"n": 4, "max_new_tokens": [200, 2], "seed": 1, "ignore_eos": True}
    before = pool.stats().moved_rollouts
    groups = pool.generate_groups(PROMPTS[:2], **sampling)
    assert pool.stats().moved_rollouts >= before + 2
    assert groups == engine.generate_groups(PROMPTS[:2], **sampling)


def test_scores_and_episodes(pool, engine):
    completions = [random_ids(30, 9)] * len(PROMPTS)
    assert pool.score_batch(PROMPTS, completions) == engine.score_batch(PROMPTS, completions)
    words = {"preamble": "", "others_header": "o", "own_header": "m", "label": "{worker}:"}
    episodes = {
        "n": 2,
        "workers": 2,
        "max_new_tokens": 30,
        "seed": 2,
        "answer_suffix": "=",
        **words,
    }
    assert pool.generate_episodes(PROMPTS[:2], **episodes) == engine.generate_episodes(
        PROMPTS[:2], **episodes
    )


def test_reuse_and_pruning_follow_one_engine_through_an_update(pool, engine, trained):
    def two_epochs(generator):
        pruner = Pruner(detect_at=10, warmup_steps=1)
        sampling = SAMPLING | {"refresh": 0.25, "lenience": 2.0, "pruner": pruner}
        first = generator.generate_groups(PROMPTS, **sampling)
        pruner.observe(first, [[r.token_ids[0] % 2 for r in group] for group in first])
        assert generator.update_weights(trained, 7) == 7
        return first + generator.generate_groups(PROMPTS, epoch=1, **sampling)

    groups = two_epochs(pool)
    assert groups == two_epochs(engine)
    assert any(r.finish_reason == "pruned" for group in groups for r in group)
    assert any(r.reused_tokens for group in groups for r in group)


def test_replicas_draft_from_the_pools_history(pool):
    first, before = pool.generate_groups(PROMPTS, **SAMPLING), pool.stats()
    assert pool.generate_groups(PROMPTS[::-1], **SAMPLING) == first[::-1]
    after = pool.stats()
    accepted = after.accepted_tokens - before.accepted_tokens
    assert accepted > 0.8 * (after.generated_tokens - before.generated_tokens)


@pytest.mark.parametrize("staged", [True, False])
def test_an_update_travels_in_buckets(pool, engine, trained, monkeypatch, staged):
    calls, call_all = [], pool._executor.all
    monkeypatch.setattr(pool._executor, "all", lambda *a: calls.append(a[0]) or call_all(*a))
    pool.update_weights(trained.named_parameters(), staged=staged)
    assert calls == ["tell_worker", "receive_bucket"]  # for 21 tensors

    broken = {name: tensor * 0 for name, tensor in trained.named_parameters()}
    pool.update_weights(broken)
    monkeypatch.setattr("rollout_engine.distributed.weight_transfer.BUCKET_BYTES", 40_000)
    pool.update_weights(trained.named_parameters(), staged=staged)  # the embedding needs two
    engine.update_weights(trained)
    groups = (each.generate_group(PROMPTS[0], **SAMPLING) for each in (pool, engine))
    assert without_versions(next(groups)) == without_versions(next(groups))


def test_no_token_of_the_old_weights_comes_after_an_update(pool, engine, trained):
    sampling = SAMPLING | {"ignore_eos": True}
    for prompt in PROMPTS[:2]:
        pool.submit(prompt, **sampling)
    for _ in range(20):
        pool.step()
    pool.sleep(level=2)
    pool.update_weights(iter(trained.state_dict().items()), staged=False)
    pool.wake()
    engine.update_weights(trained)
    for group in drain(pool).values():
        for rollout in group:
            old = rollout.versions.count(0)
            assert 0 < old < 90 and rollout.versions[old:] == [1] * (90 - old)
            rest = {"n": 1, "first_index": rollout.index, "prefix": rollout.token_ids[:old]}
            [expected] = engine.generate_group(group.prompt_ids, **sampling | rest)
            assert (rollout.token_ids[old:], rollout.logprobs[old:]) == (
                expected.token_ids,
                expected.logprobs,
            )


def test_partial_rollouts_are_saved_by_a_pool_and_finished_by_an_engine(pool, engine, tmp_path):
    expected = engine.generate_groups(PROMPTS, **SAMPLING)
    groups = pool.collect(PROMPTS, groups=2, data=range(6), segment_tokens=50, **SAMPLING)
    pool.save_state(tmp_path / "state")
    engine.load_state(tmp_path / "state")
    for rest in (pool.drain(), engine.drain()):
        assert sorted([*groups, *rest], key=lambda group: group.data) == expected


def test_aborts_and_ctrl_c_leave_the_pool_usable(pool, engine):
    ticket = pool.submit(PROMPTS[0], **SAMPLING)
    for _ in range(8):
        pool.step()
    pool.abort(ticket)
    whole = engine.generate_group(PROMPTS[0], **SAMPLING)
    for cut, rollout in zip(drain(pool)[ticket], whole, strict=True):
        assert cut.token_ids == rollout.token_ids[: len(cut.token_ids)]
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        while True:
            pool.generate_groups(PROMPTS, n=4, max_new_tokens=100)
    assert pool.generate_group(PROMPTS[0], **SAMPLING) == whole


def test_nan_fails_the_call_and_not_the_pool(pool, model, engine):
    broken = model.state_dict() | {"model.norm.weight": torch.full((60,), torch.nan)}
    pool.update_weights(broken)
    with pytest.raises(NumericalError):
        pool.generate_groups(PROMPTS, **SAMPLING)
    pool.update_weights(model)
    groups = (each.generate_group(PROMPTS[0], **SAMPLING) for each in (pool, engine))
    assert without_versions(next(groups)) == without_versions(next(groups))


def test_under_asyncio(pool, engine):
    async def concurrently():
        served = AsyncRolloutEngine(pool)
        return await asyncio.gather(*(served.generate_group(p, **SAMPLING) for p in PROMPTS))

    assert asyncio.run(concurrently()) == engine.generate_groups(PROMPTS, **SAMPLING)


def test_a_killed_replicas_work_goes_on_elsewhere(ray, pool, tiny_folder, engine, trained):
    def kill(replica):
        os.kill(ray.get(replica.actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)

    def kill_one_in_mid_run(progress):
        if victims and progress.generated_tokens > 300:
            kill(victims.pop())

    with ReplicaPool.from_pretrained(tiny_folder, replicas=2, **OPTIONS) as mortal:
        victims = mortal._executor.replicas[:1]
        with pytest.warns(RuntimeWarning, match="1 of 2 go on"):
            groups = mortal.generate_groups(PROMPTS, progress=kill_one_in_mid_run, **SAMPLING)
        assert groups == engine.generate_groups(PROMPTS, **SAMPLING) and mortal.replicas == 1
        assert mortal.update_weights(trained) == engine.update_weights(trained)
        assert mortal.generate_group("a", n=2, seed=8) == engine.generate_group("a", n=2, seed=8)
        kill(mortal._executor.replicas[1])
        with pytest.warns(RuntimeWarning), pytest.raises(EngineStateError, match="every replica"):
            mortal.generate_group("a")


def test_a_replica_may_be_tensor_parallel(ray):
    model = make_model()
    with ReplicaPool.from_model(model, replicas=1, tensor_parallel_size=2, threads=2) as pool:
        group = pool.generate_group(PROMPTS[1], **SAMPLING)
    assert largest_error(model, group) < TOLERANCE
    with RolloutEngine.from_model(model, tensor_parallel_size=2) as engine:
        assert engine.generate_group(PROMPTS[1], **SAMPLING) == group


def test_the_samples_in_the_docs_run(ray):
    run_samples("models.md", on_ray=True)


def test_replicas_share_the_cpus_that_others_leave(ray, shared_pool, model, monkeypatch):
    monkeypatch.setattr("rollout_engine.distributed.ray_executor._PLACEMENT_SECONDS", 60)
    for replicas in (2, 1):  # the second takes what the first has just given back
        with ReplicaPool.from_model(model, replicas=replicas):
            assert "CPU" not in ray.available_resources()


def test_more_replicas_than_the_cluster_holds_are_refused(ray, model):
    with pytest.raises(ArgumentError, match="replicas=9 need 9 CPUs, but the Ray cluster has 8"):
        ReplicaPool.from_model(model, replicas=9)


def test_without_a_cluster_it_starts_one(ray, model, engine):
    ray.shutdown()  # so this test comes last
    with ReplicaPool.from_model(model, replicas=1) as pool:
        assert ray.is_initialized()
        assert pool.score([1], [2, 3]) == engine.score([1], [2, 3])


def test_replicas_on_different_kinds_of_processor_are_refused(ray, model, monkeypatch, tmp_path):
    from rollout_engine import _native
    from rollout_engine.distributed import ray_executor

    first, *_, last = _native.instruction_sets()

    class OnMixedNodes(ray_executor.Replica):
        def open(self, *arguments):
            try:
                (tmp_path / "taken").mkdir()
                os.environ["ROLLOUT_ENGINE_ISA"] = first
            except FileExistsError:
                os.environ["ROLLOUT_ENGINE_ISA"] = last
            return super().open(*arguments)

    monkeypatch.setattr(ray_executor, "Replica", OnMixedNodes)
    with pytest.raises(ArgumentError, match=f"kinds of processor .*{last}.*ROLLOUT_ENGINE_ISA"):
        ReplicaPool.from_model(model, replicas=2, **OPTIONS).close()
