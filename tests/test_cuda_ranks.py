"""Tensor parallelism on the Triton kernels: every number of ranks gives the bits of one."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import make_model, random_ids

from bench.shapes import SHAPES
from bench.tree_cost import traffic
from rollout_engine import RolloutEngine
from rollout_engine.distributed.sharding import Shard
from rollout_engine.kernels.cuda import all_reduce
from rollout_engine.kernels.cuda.partial_sums import add_up
from rollout_engine.kernels.cuda.target import Interpreter
from rollout_engine.kernels.quantised import FP8
from rollout_engine.kernels.sum_tree import PartialSums, SumTree
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.sum_trees import tensor_parallel_sizes
from rollout_engine.selftest.subject import randn
from rollout_engine.training import exact_logprobs

SMALL = {"num_hidden_layers": 1, "hidden_size": 24, "vocab_size": 50}
CASES = {
    # Three ranks do not nest in the six leaves, and each has a copy of the only key head.
    "dense": (
        {"num_attention_heads": 6, "num_key_value_heads": 1, "tie_word_embeddings": True}
        | {"kind": "llama", "attention_bias": True, "mlp_bias": True},
        "bfloat16",
        (2, 3),
    ),
    "experts": ({"kind": "qwen3_moe", "num_attention_heads": 4}, "float16", (2,)),
    "fp8": (
        {"kind": "qwen3", "num_attention_heads": 2, "head_dim": 128, "intermediate_size": 300},
        "fp8",
        (2,),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_ranks_have_the_bits_of_one_device_and_of_exact_mode(case):
    overrides, dtype, sizes = CASES[case]
    model, groups = make_model(**SMALL | overrides), []
    for ranks in (1, *sizes):
        options = {"dtype": dtype, "tensor_parallel_size": ranks, "speculation": "off"}
        with RolloutEngine.from_model(model, backend="cuda", device="cpu", **options) as engine:
            prompt = random_ids(5, vocab_size=50)
            groups.append(engine.generate_group(prompt, n=2, max_new_tokens=2, seed=0))
    assert all(group == groups[0] for group in groups)
    batch = groups[-1].to_tensors()
    exact = exact_logprobs(model, batch.input_ids, dtype=dtype, backend="cuda")
    assert exact[:, -2:].equal(batch.tempered_logprobs)


class ThreadRank(Interpreter):
    """One rank as a thread, which waits for the others outside the interpreter's lock."""

    def __init__(self, rank, posted, barrier):
        super().__init__()
        self.rank, self.ranks, self._posted, self._barrier = rank, len(posted), posted, barrier
        self.calls = []

    def submit(self, work):
        if getattr(work.func, "__self__", None) is self:
            self.calls.append(work.func.__name__)
            work()
        else:
            super().submit(work)

    def all_gather(self, gathered, x):
        self._exchange(gathered, x.view(1, -1).expand(self.ranks, -1))

    def all_to_all(self, received, sent):
        self._exchange(received, sent.view(self.ranks, -1))

    def _exchange(self, received, parts):
        self._posted[self.rank] = parts
        self._barrier.wait()
        received.view(-1).copy_(torch.cat([sent[self.rank] for sent in self._posted]))
        self._barrier.wait()


@pytest.mark.parametrize(
    ("ranks", "size", "small_bytes", "calls"),
    [
        (6, 12, 1 << 20, ["all_gather"]),
        (2, 12, 0, ["all_gather"]),
        (4, 12, 0, ["all_to_all", "all_gather"]),
        (6, 12, 0, ["all_to_all", "all_gather"]),  # its cuts do not nest, so leaves travel
        (4, 7, 0, ["all_gather"]),
    ],
)
def test_every_way_to_exchange_nodes_gives_the_trees_sum(
    monkeypatch, ranks, size, small_bytes, calls
):
    monkeypatch.setattr(all_reduce, "SMALL_BYTES", small_bytes)
    leaves, fanouts = randn(12, 5, size), (2, 2, 3)
    posted, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
    threads = [ThreadRank(rank, posted, barrier) for rank in range(ranks)]

    def run(rank, own):
        return add_up(rank, all_reduce.all_reduce(rank, PartialSums(own, fanouts), rank))

    with ThreadPoolExecutor(ranks) as pool:
        totals = list(pool.map(run, threads, leaves.chunk(ranks)))
    a, b, c, d = (leaves[i] + leaves[i + 1] + leaves[i + 2] for i in (0, 3, 6, 9))
    assert all(total.equal((a + b) + (c + d)) for total in totals)
    assert all(rank.calls == calls for rank in threads)


@pytest.mark.parametrize(("ranks", "collectives"), [(2, 1), (4, 2), (8, 2)])
def test_a_large_step_sends_what_an_all_reduce_in_fp32_would(ranks, collectives):
    tree = SumTree.with_leaves(8, 4096, 128).shard(0, ranks)
    assert traffic(tree, rows=8192, outputs=4096) == (2, collectives)


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        ("qwen3-8b", [1, 2, 4, 8], torch.bfloat16),
        ("qwen2.5-1.5b", [1, 2, 4, 6, 12], torch.bfloat16),
        ("smollm2-135m", [1, 3, 9], torch.bfloat16),
        ("llama-3-70b", [1, 2, 4, 8, 16], FP8),
        ("qwen3-30b-a3b", [1, 2, 4, 8], FP8),
    ],
)
def test_real_models_give_their_ranks_equal_bytes(name, sizes, dtype):
    whole = ModelConfig(SHAPES[name], dtype, tied=False)
    assert tensor_parallel_sizes(whole.spec, dtype) == sizes
    for ranks in sizes[1:]:
        shards = [Shard(whole, rank, ranks).model_config for rank in range(ranks)]
        in_layer = [
            sum(math.prod(shape) for key, shape in shard.shapes.items() if ".layers." in key)
            for shard in shards
        ]
        # A rank may have one block of 64 features more, each in three matrices.
        assert max(in_layer) - min(in_layer) in (0, 3 * 64 * whole.spec.hidden_size)
        [(rows, _)] = {shard.shapes["lm_head.weight"] for shard in shards}
        assert 0 <= rows * ranks - whole.spec.vocab_size < 16 * ranks
