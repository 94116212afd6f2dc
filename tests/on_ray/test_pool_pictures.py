"""Replicas encode pictures, follow the tower's updates and agree on adapters."""

import pytest
from isolation import require_isolation, start_ray
from lora_models import with_adapter
from pictures import chat, clip, make_picture_model, open_engine, picture
from tiny import core_of

from rollout_engine import EngineStateError, ReplicaPool
from rollout_engine.worker.memory import AdapterRefusedError

require_isolation()

PROMPTS = [chat(picture(seed), "What is it?") for seed in range(4)] + [chat(clip()), "Text alone"]
SAMPLING = {"n": 3, "max_new_tokens": 30, "seed": 0}


@pytest.fixture(scope="module")
def pool_and_engine():
    cluster = start_ray(num_cpus=8)
    engine, model, processor = open_engine("qwen3_vl")
    with ReplicaPool.from_model(model, processor, replicas=2, threads=1, max_running=4) as pool:
        yield pool, engine
    cluster.shutdown()


def test_two_replicas_give_one_engines_groups(pool_and_engine):
    pool, engine = pool_and_engine
    for policy in (make_picture_model("qwen3_vl", 1), with_adapter(make_picture_model("qwen3_vl"))):
        for each in (pool, engine):
            each.update_weights(policy)
        groups = pool.generate_groups(PROMPTS, **SAMPLING)
        assert groups == engine.generate_groups(PROMPTS, **SAMPLING)
        assert pool.score(PROMPTS[4], groups[4][0].token_ids) == groups[4][0].tempered_logprobs
    assert pool.stats().encoded_media >= 10


def test_an_adapter_that_replicas_have_no_room_for(pool_and_engine):
    def refuse_adapters(replica):
        def write_adapter(slot, factors):
            raise AdapterRefusedError("no room")

        replica._worker.write_adapter = write_adapter

    def accept_adapters(replica):
        del replica._worker.write_adapter

    pool, policy = pool_and_engine[0], with_adapter(make_picture_model("qwen3_vl"))
    executor = core_of(pool).model.executor
    executor.all("__ray_call__", refuse_adapters)
    with pytest.raises(EngineStateError, match="no room"):
        pool.load_adapter("new", policy)
    assert len(executor.living) == 2 and "new" not in pool.adapters

    executor.living[0].actor.__ray_call__.remote(accept_adapters)
    with pytest.warns(RuntimeWarning, match="1 of 2 go on: no room"):
        pool.load_adapter("new", policy)
    assert pool.generate_group(PROMPTS[0], adapter="new", **SAMPLING).adapter == "new"
