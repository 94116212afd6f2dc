"""A pool's conversations against one engine's, bit for bit."""

import pytest
from isolation import require_isolation, start_ray
from lockstep import PROMPTS, SAMPLING, as_lockstep, delayed, least_prefill, lockstep, respond
from tiny import core_of

from rollout_engine import ReplicaPool

require_isolation()

DISTINCT = PROMPTS[:2]  # a group for each replica


@pytest.fixture(scope="module")
def pool(model, tokenizer):
    cluster = start_ray(num_cpus=4)
    options = {"replicas": 2, "threads": 1, "prefix_cache_tokens": 0}
    with ReplicaPool.from_model(model, tokenizer, **options) as pool:
        yield pool
    cluster.shutdown()


def pages_held(pool):
    """By each replica, once a call has brought it the pool's last orders."""
    pool.generate_groups([[1], [2]], max_new_tokens=1)
    return pool._executor.all("__ray_call__", lambda replica: replica._scheduler.pool.held)


def test_each_turn_returns_to_the_replica_that_has_its_pages(pool, engine):
    groups = pool.generate_conversations(DISTINCT, delayed, **SAMPLING)
    assert as_lockstep(groups) == lockstep(engine, DISTINCT, **SAMPLING)
    assert pool.stats().prefill_tokens == least_prefill(groups)
    assert all(load.stats.forward_steps for load in core_of(pool).scheduler._loads.values())
    assert pages_held(pool) == [0, 0]


def test_an_abort_leaves_no_page_on_a_replica(pool):
    def abort(chat):
        if len(chat.turns) == 2:
            pool.abort_all()
        return respond(chat)

    groups = pool.generate_conversations(DISTINCT, abort, **SAMPLING)
    assert "aborted" in {each.finish_reason for group in groups for each in group}
    assert pages_held(pool) == [0, 0]


def test_they_outlast_an_update_and_the_replica_that_had_their_pages(pool, engine, model):
    import ray

    def upset(chat):
        if (chat.prompt_index, chat.rollout_index, len(chat.turns)) == (0, 2, 1):
            pool.update_weights(model)
        if (chat.prompt_index, chat.rollout_index, len(chat.turns)) == (0, 2, 2):
            ray.kill(pool._executor.replicas[0].actor)
        return delayed(chat)

    with pytest.warns(RuntimeWarning, match="a replica has died"):
        groups = pool.generate_conversations(DISTINCT, upset, **SAMPLING)
        assert pages_held(pool) == [0]
    assert as_lockstep(groups) == lockstep(engine, DISTINCT, **SAMPLING)
    assert set(groups[0][2].versions) == {-1, 0, 1}
