"""Weights reach other ranks in buckets, each rank only its own, and stay off the host."""

import asyncio
import math
from collections import Counter

import pytest
import torch
from tiny import core_of, make_model, random_ids, without_versions
from torch._subclasses.fake_tensor import FakeTensorMode

from rollout_engine import EngineStateError, RolloutEngine
from rollout_engine.adapters.samples import Sample
from rollout_engine.adapters.server import Server
from rollout_engine.distributed import weight_transfer
from rollout_engine.distributed.collectives import Collectives
from rollout_engine.distributed.rank_process import Channel
from rollout_engine.distributed.weight_transfer import BucketReceiver, BucketSender, total_bytes
from rollout_engine.kernels.fp8 import quantise
from rollout_engine.kernels.quantised import BLOCKS, FP8
from rollout_engine.layers.parameters import Parameter
from rollout_engine.weights import incoming as incoming_module
from rollout_engine.weights.incoming import IncomingWeights
from rollout_engine.weights.names import EMBEDDING, HEAD
from rollout_engine.weights.tensors import same_values

CPU = torch.device("cpu")
PROMPT = random_ids(20)
SAMPLE = Sample(seed=1, epoch=0, index=0, refresh=0, lenience=None)
SMALL_BUCKET = 8192  # less than an embedding


def sample(engine):
    return without_versions(engine.generate_group(PROMPT, n=2, max_new_tokens=6, seed=0))


def transfer(dtype, weights):
    """Returns what each of two receivers was given to write, and the buckets' sizes."""
    sender, receivers = BucketSender(2, CPU, dtype), [BucketReceiver(), BucketReceiver()]
    written, sizes = [{}, {}], []

    def send(metas, bucket):
        sizes.append(len(bucket))
        for index, data in enumerate(bucket.split([total_bytes(own) for own in metas])):
            write = lambda name, stored, _, own=written[index]: own.update({name: stored})  # noqa: E731
            receivers[index].unpack(metas[index], data.clone(), write)

    for receiver, name, weight in weights:
        sender.add(receiver, name, weight, False, send)
    sender.flush(send)
    return written, sizes


def test_tensors_larger_than_a_bucket_arrive_whole_and_matrices_in_the_engines_type(monkeypatch):
    monkeypatch.setattr(weight_transfer, "BUCKET_BYTES", 1024)
    large, strided, norm = torch.randn(101, 33), torch.randn(9, 40)[:, 3:10], torch.randn(7)
    weights = [(0, "a", norm), (1, "b", large), (0, "c", large), (1, "d", strided)]
    (first, second), sizes = transfer(torch.bfloat16, weights)
    assert (list(first), list(second), max(sizes)) == (["a", "c"], ["b", "d"], 1024)
    assert first["a"].read().equal(norm)
    for stored, sent in ((first["c"], large), (second["b"], large), (second["d"], strided)):
        assert stored.dtype == "bfloat16" and stored.read().equal(sent.bfloat16())


def test_fp8_codes_keep_their_scales_across_buckets(monkeypatch):
    monkeypatch.setattr(weight_transfer, "BUCKET_BYTES", 4096)
    weights = [(i % 2, f"w{i}", quantise(torch.randn(130, 140) * i, BLOCKS)) for i in range(1, 5)]
    written, _ = transfer(FP8, weights)
    for receiver, name, sent in weights:
        received = written[receiver][name].read_quantised()
        assert received.scales.equal(sent.scales)
        assert received.codes.float().equal(sent.codes.float())


def test_fp8_weights_are_widened_before_a_wider_model_is_cut():
    """Its cuts need not fall on the edges of FP8's blocks."""
    name, weight = "mlp.up_proj.weight", quantise(torch.randn(4, 4), BLOCKS)
    stored = weight_transfer.as_stored(name, weight)
    parameter = Parameter(stored.shape, quantisable=True)
    assert parameter.read(stored, FP8) is weight
    assert parameter.read(stored, torch.bfloat16).equal(weight.dequantise())


@pytest.fixture(scope="module")
def models():
    return [make_model("qwen2", seed, tie_word_embeddings=True) for seed in (0, 1)]


@pytest.fixture(scope="module")
def opened(models):
    with RolloutEngine.from_model(models[1], tensor_parallel_size=2) as engine:
        yield engine, sample(engine)


@pytest.fixture
def two_ranks(opened, models):
    """An engine with the first model's weights, and what it sampled when it loaded the second."""
    opened[0].update_weights(models[0])
    assert sample(opened[0]) != opened[1]
    return opened


@pytest.fixture
def traffic(monkeypatch):
    counts, send, call = Counter(), Channel.send, Collectives._call

    def counted_send(self, message):
        counts["messages"] += 1
        send(self, message)

    def counted_call(self, collective, received, sent, *more):
        counts.update(collectives=1, bytes=sent.nbytes)
        call(self, collective, received, sent, *more)

    monkeypatch.setattr(Channel, "send", counted_send)
    monkeypatch.setattr(Collectives, "_call", counted_call)
    return counts


@pytest.mark.parametrize("staged", [True, False])
def test_an_update_of_26_tensors_is_two_messages_and_one_collective(
    two_ranks, models, traffic, staged
):
    (engine, expected), tensors = two_ranks, list(models[1].named_parameters())
    traffic.clear()
    engine.update_weights(iter(tensors), staged=staged)
    assert (len(tensors), traffic["messages"], traffic["collectives"]) == (26, 2, 1)
    shapes = core_of(engine).model.executor._shards[1].model_config.shapes.values()
    own = sum(4 * math.prod(shape) for shape in shapes)
    assert own <= traffic["bytes"] < own + 256 * len(shapes)
    assert sample(engine) == expected


@pytest.mark.parametrize("staged", [True, False])
def test_small_buckets_from_one_buffer_that_is_overwritten(two_ranks, models, monkeypatch, staged):
    monkeypatch.setattr(weight_transfer, "BUCKET_BYTES", SMALL_BUCKET)
    engine, expected = two_ranks
    with engine.begin_update(staged=staged) as update:
        for name, tensor in models[1].state_dict().items():
            update.add(name, buffer := tensor.clone())
            buffer.fill_(torch.nan)
    assert sample(engine) == expected


def test_a_sleep_in_the_middle_of_an_update_loses_no_bucket(two_ranks, models):
    engine, expected = two_ranks
    with engine.begin_update(staged=False) as update:
        for pair in models[1].named_parameters():
            update.add(*pair)
        engine.sleep()
    engine.wake()
    assert sample(engine) == expected


def test_an_abandoned_update_leaves_nothing_behind(two_ranks, models, monkeypatch):
    monkeypatch.setattr(weight_transfer, "BUCKET_BYTES", SMALL_BUCKET)
    engine, expected = two_ranks
    update = engine.begin_update(staged=False)
    for name, tensor in list(models[0].named_parameters())[:9]:
        update.add(name, tensor * torch.nan)
    update.abort()
    with pytest.raises(EngineStateError, match="did not complete"):
        sample(engine)
    engine.update_weights(models[1])
    assert sample(engine) == expected


def test_an_update_in_place_keeps_norms_and_one_tied_embedding_on_the_gpu(models, monkeypatch):
    """With tensors that have a device but no values."""
    waits = []
    monkeypatch.setattr(incoming_module, "wait_for", waits.append)
    monkeypatch.setattr(incoming_module, "same_values", lambda a, b: True)
    with RolloutEngine.from_model(models[0], dtype="bfloat16") as engine:
        incoming = IncomingWeights(core_of(engine).model.config, None)
    shapes = {name: tensor.shape for name, tensor in models[1].state_dict().items()}
    gpu, written = torch.device("cuda:0"), []
    with FakeTensorMode():
        for name, shape in shapes.items():
            tensor = torch.empty(shape, device=gpu)
            incoming.write(name, tensor, lambda _, stored, __: written.append(stored.read()), gpu)
        kept = {name: stored.read() for name, stored, _ in incoming.remaining_writes(False)}
    assert len(kept) + len(written) == len(shapes) and waits == [gpu] * len(kept)
    assert {tensor.device for tensor in [*kept.values(), *written]} == {gpu}
    assert kept[EMBEDDING].dtype == torch.bfloat16
    assert kept[EMBEDDING].untyped_storage() is kept[HEAD].untyped_storage()


def test_a_tied_pair_is_compared_to_its_last_row():
    embedding = torch.randn(9000, 3)
    embedding[5, 0] = torch.nan
    head = embedding.clone()
    assert same_values(embedding.bfloat16(), head)
    head[-1, -1] += 1
    assert not same_values(embedding.bfloat16(), head)


@pytest.mark.parametrize("situation", ["idle", "paused", "generating"])
def test_a_server_stages_weights_only_while_requests_are_meant_to_go_on(models, situation):
    first, *rest = models[1].named_parameters()

    async def main():
        engine = RolloutEngine.from_model(models[0], speculation="off")
        server = Server(engine)

        def ask(new):
            return asyncio.create_task(server.sample(PROMPT, {"max_new_tokens": new}, SAMPLE))

        running = [] if situation == "idle" else [ask(200)]
        await asyncio.sleep(0)
        if situation == "paused":
            await server.pause()
        await server.add_weights([first], last=False)
        in_place = core_of(engine).model.writer is not None
        await server.resume()
        late = ask(2)
        await asyncio.wait([late], timeout=0.1 if in_place else None)
        await server.add_weights(rest, last=True)
        await asyncio.gather(*running)
        return in_place, (await late).versions

    assert asyncio.run(main()) == ((False, [0, 0]) if situation == "generating" else (True, [1, 1]))


def test_requests_do_not_wait_for_a_servers_update_that_has_failed(models):
    async def main():
        server = Server(RolloutEngine.from_model(models[0]))
        with pytest.raises(ValueError, match="unknown"):
            await server.add_weights([("extra", torch.ones(1))], last=False)
        with pytest.raises(EngineStateError, match="did not complete"):
            await asyncio.wait_for(server.sample(PROMPT, {"max_new_tokens": 1}, SAMPLE), 60)

    asyncio.run(main())
