"""A replica whose ranks Ray places on two nodes, against one engine, bit for bit."""

import time

import pytest
from nodes import several_nodes
from tiny import make_model, random_ids, without_versions

from rollout_engine import EngineStateError, ReplicaPool, RolloutEngine

PROMPTS = [random_ids(length, length) for length in (3, 37, 20)]
SAMPLING = {"n": 3, "max_new_tokens": 12, "seed": 5}
WIDER_THAN_A_NODE = {"replicas": 1, "tensor_parallel_size": 2, "threads": 2}


@pytest.fixture(scope="module")
def cluster():
    with several_nodes(2, num_cpus=1) as started:
        yield started


def rank_actors():
    """The node of each that lives."""
    from ray._private import state

    living = [actor for actor in state.actors().values() if actor["State"] == "ALIVE"]
    return {actor["ActorClassName"]: actor["Address"]["NodeID"] for actor in living}


def sample(engine):
    return [without_versions(group) for group in engine.generate_groups(PROMPTS, **SAMPLING)]


def test_ranks_on_two_nodes_have_the_bits_of_one_and_leave_nothing_behind(cluster):
    import ray

    model, trained = (make_model("qwen3_5_moe_text", seed) for seed in (0, 1))
    with ReplicaPool.from_model(model, **WIDER_THAN_A_NODE) as pool:
        assert len(set(rank_actors().values())) == 2
        assert sample(pool) == sample(RolloutEngine.from_model(model))
        pool.sleep(level=2)
        pool.update_weights(trained)
        pool.wake()
        assert sample(pool) == sample(RolloutEngine.from_model(trained))
    deadline = time.monotonic() + 60
    while rank_actors() or ray.available_resources().get("CPU") != 2:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_rank_that_dies_on_another_node_is_reported(cluster, model):
    import psutil
    from ray._private import state

    with ReplicaPool.from_model(model, **WIDER_THAN_A_NODE) as pool:
        sample(pool)
        for actor in state.actors().values():
            if (actor["ActorClassName"], actor["State"]) == ("_RankActor", "ALIVE"):
                psutil.Process(actor["Pid"]).kill()
        with pytest.raises(EngineStateError, match=r"rank failed \(rank 1: .*died"):
            sample(pool)


def test_each_rank_sees_its_nodes_gpus_and_takes_its_own(monkeypatch):
    from rollout_engine.distributed import ray_ranks

    monkeypatch.setattr(ray_ranks, "choose_backend", lambda config: ("cuda", "cuda:0"))
    places = [ray_ranks.Place(node * 56, gpu) for node, gpu in ("16", "17", "22", "25")]
    devices = ray_ranks.placement_at(places).devices(None)
    assert devices == ["cuda:0", "cuda:1"] * 2
    for rank, visible in enumerate(["6,7", "6,7", "2,5", "2,5"]):
        variables = ray_ranks.options_at(places, rank)["runtime_env"]["env_vars"]
        assert variables["CUDA_VISIBLE_DEVICES"] == visible
    assert not ray_ranks.placement_at(places[:2]).spans_nodes
