"""Exact mode computes each shared token once, and gives a trainer what else it needs."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from tiny import make_model, random_ids
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.rnn import pad_sequence
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from rollout_engine import ArgumentError, RolloutEngine
from rollout_engine.kernels.cpu.training import CpuTrainingKernels
from rollout_engine.training import exact_forward, exact_logprobs, head
from rollout_engine.training.linear_products import PlainProducts
from rollout_engine.training.prefix_tree import PrefixTree

MODELS = {
    "llama": {"tie_word_embeddings": True, "mlp_bias": True},
    "mistral": {"sliding_window": 21},
    "qwen3_moe": {},
}
SYSTEM, TURN = random_ids(21, 1), random_ids(14, 2)
# A system prompt, a turn below it, a duplicate, a sequence inside another, and one on its own.
TREE = [
    SYSTEM + TURN + random_ids(9, 3),
    random_ids(7, 4),
    SYSTEM + random_ids(30, 5),
    SYSTEM + TURN + random_ids(20, 6),
    SYSTEM + TURN,
    SYSTEM + random_ids(30, 5),
    SYSTEM[:16] + random_ids(3, 7),
]
IDS = pad_sequence([torch.tensor(ids) for ids in TREE], batch_first=True, padding_value=-1)
MASK, IDS = (IDS >= 0).long(), IDS.clamp(min=0)
WEIGHTS = torch.randn(len(IDS), IDS.shape[1] - 1, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def products(monkeypatch):
    """The shape of each forward product's result."""
    shapes, linear = [], CpuTrainingKernels.linear

    def counted(kernels, x, matrix):
        y = linear(kernels, x, matrix)
        shapes.append(tuple(y.shape))
        return y

    monkeypatch.setattr(CpuTrainingKernels, "linear", counted)
    return shapes


def by_transformers(model, temperature=1.0):
    logprobs = (model(IDS, use_cache=False).logits[:, :-1] / temperature).log_softmax(-1)
    entropies = -(logprobs.exp() * logprobs).sum(-1)
    return logprobs.gather(2, IDS[:, 1:, None])[..., 0] * MASK[:, 1:], entropies * MASK[:, 1:]


def gradient(model, loss):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = (loss * WEIGHTS).sum() if loss.ndim else loss
    return torch.autograd.grad(loss, trained, retain_graph=True, materialize_grads=True)


def assert_same_gradient(model, ours, theirs):
    for got, expected in zip(gradient(model, ours), gradient(model, theirs), strict=True):
        assert (got - expected).norm() <= 1e-4 * expected.norm() + 1e-7


def prefixes(sequences):
    return {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7), min_size=1))
def test_a_tree_has_one_row_for_each_distinct_prefix(sequences):
    tokens = np.concatenate(sequences).astype(np.int32)
    tree = PrefixTree.of(tokens[:, None], [len(ids) for ids in sequences])
    rows, ends = np.arange(len(tree.token_of)), tree.mask.subtree_ends
    seen = [tuple(tokens[tree.token_of[(rows <= row) & (row < ends)]]) for row in rows]
    assert sorted(seen) == sorted(prefixes(sequences))
    assert [seen[row] for row in tree.row_of] == [
        tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))
    ]
    assert tree.mask.positions.tolist() == [len(path) - 1 for path in seen]


@pytest.mark.parametrize("dtype", ["float32", "fp8"])
@pytest.mark.parametrize("kind", MODELS)
def test_conversations_have_the_rollouts_bits_in_any_order_and_padding(
    instruction_set, kind, dtype
):
    """The prompts end on both sides of a page's edge, and of an edge between attention's splits."""
    model = make_model(kind, **MODELS[kind], max_position_embeddings=512)
    engine, text = RolloutEngine.from_model(model, dtype=dtype, kv_dtype=dtype), random_ids(300)
    prompts = [text[:length] + random_ids(3, length) for length in (0, 13, 14, 250, 253, 280)]
    groups = engine.generate_groups(prompts, n=3, max_new_tokens=9, temperature=0.3, seed=0)
    batch, order = groups.to_tensors(), torch.randperm(18, generator=torch.manual_seed(0))
    assert exact_logprobs(model, batch).equal(batch.tempered_logprobs)
    ids, mask = (
        tensor[order].repeat_interleave(2, dim=1)
        for tensor in (batch.input_ids, batch.attention_mask)
    )
    mask[:, ::2] = 0
    spread = exact_logprobs(model, ids, mask, 0.3, dtype, kv_dtype=dtype)
    assert spread[:, -17::2].equal(batch.tempered_logprobs[order])


@pytest.mark.parametrize("kind", MODELS)
def test_a_tree_has_the_values_and_gradients_of_transformers(kind):
    model = make_model(kind, **MODELS[kind])
    ours = exact_forward(model, IDS, MASK, 0.7, entropy=True)
    logprobs, entropies = by_transformers(model, 0.7)
    torch.testing.assert_close(
        (ours.logprobs, ours.entropies), (logprobs, entropies), atol=2e-4, rtol=0
    )
    assert_same_gradient(model, ours.logprobs, logprobs)
    assert_same_gradient(model, ours.entropies, entropies)
    assert_same_gradient(model, ours.logprobs - 2 * ours.entropies, logprobs - 2 * entropies)


def test_no_row_is_computed_twice_or_without_need(model, products):
    whole = exact_logprobs(model, IDS, MASK)
    whole.sum().backward()
    *layers, logits = products
    assert [rows for rows, _ in layers] == [len(prefixes(ids[:-1] for ids in TREE))] * 8
    assert logits == (len(prefixes(TREE)) - 2, 258)  # the first token of a root is no target

    products.clear()
    wanted = torch.zeros_like(whole)
    wanted[[0, 3], 36] = 1
    assert exact_logprobs(model, IDS, MASK, loss_mask=wanted).equal(whole * wanted)
    assert [rows for rows, _ in products] == [35 + 2 * 2] * 8 + [2]
    model.zero_grad()


def test_only_one_run_of_logits_exists_at_a_time(model, products, monkeypatch):
    whole = exact_forward(model, IDS, MASK, entropy=True)
    monkeypatch.setitem(head.LOGITS_AT_ONCE, "cpu", 258 * 10)
    products.clear()
    in_runs = exact_forward(model, IDS, MASK, entropy=True)
    assert in_runs.logprobs.equal(whole.logprobs) and in_runs.entropies.equal(whole.entropies)
    assert_same_gradient(
        model, in_runs.logprobs + in_runs.entropies, whole.logprobs + whole.entropies
    )
    products.clear()
    exact_logprobs(model, IDS, MASK)
    assert max(rows for rows, columns in products if columns == 258) == 10


def test_packed_sequences_are_the_padded_ones(model):
    padded = exact_logprobs(model, IDS, MASK)
    positions = (MASK.cumsum(1) - 1)[MASK == 1]
    packed = exact_logprobs(model, IDS[MASK == 1][None], position_ids=positions[None])[0]
    assert packed[positions[1:] > 0].equal(padded[MASK[:, 1:] == 1])
    assert not packed[positions[1:] == 0].any()


@pytest.mark.parametrize("dtype", ["float32", "fp8"])
@pytest.mark.parametrize("kind", MODELS)
def test_checkpointing_changes_no_bit(kind, dtype):
    model, results = make_model(kind, **MODELS[kind]), []
    for _ in range(2):
        output = exact_forward(model, IDS, MASK, dtype=dtype, router_loss=True)
        loss = (
            output.logprobs if output.router_loss is None else output.logprobs + output.router_loss
        )
        results.append([loss, *gradient(model, loss)])
        model.gradient_checkpointing_enable()
    assert all(map(torch.equal, *results))


def test_with_checkpointing_a_layer_keeps_only_its_input(products):
    def kept_bytes(layers):
        model = make_model(num_hidden_layers=layers)
        model.gradient_checkpointing_enable()
        before = {id(tensor) for tensor in tensors()}
        logprobs = exact_logprobs(model, IDS, MASK)
        storages = (t.untyped_storage() for t in tensors() if id(t) not in before)
        own = {parameter.data_ptr() for parameter in model.parameters()}
        kept = {s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in own}
        products.clear()
        logprobs.sum().backward()
        assert len(products) == 3 * layers  # no gradient needs the result of the last product
        return sum(kept.values())

    def tensors():
        gc.collect()
        return [thing for thing in gc.get_objects() if type(thing) is torch.Tensor]

    one_input = len(prefixes(ids[:-1] for ids in TREE)) * 60 * 4
    assert kept_bytes(5) - kept_bytes(2) == 3 * one_input


def test_only_the_layers_that_ask_for_it_run_again(products):
    model = make_model(num_hidden_layers=3)
    model.model.layers[0].gradient_checkpointing = True
    model.model.layers[2].mlp = checkpoint_wrapper(model.model.layers[2].mlp)
    logprobs = exact_logprobs(model, IDS, MASK)
    products.clear()
    logprobs.sum().backward()
    assert len(products) == 2 * 3


def test_nothing_outlives_a_pass_that_is_dropped():
    model = make_model("qwen3_moe")
    model.gradient_checkpointing_enable()
    output = exact_forward(model, IDS, MASK, entropy=True, router_loss=True)
    weight = weakref.ref(model.lm_head.weight)
    del model, output
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("base_learns", [False, True])
def test_lora_needs_no_gradient_of_a_whole_weight(base_learns, monkeypatch):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["k_proj", "up_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(make_model(), config)
    model.add_adapter(
        "second", LoraConfig(r=3, target_modules=["up_proj"], init_lora_weights=False)
    )
    model.base_model.set_adapter(["default", "second"])
    model.gradient_checkpointing_enable()
    if base_learns:
        model.requires_grad_()
    else:
        monkeypatch.delattr(PlainProducts, "weight_gradient")
    assert_same_gradient(model, exact_logprobs(model, IDS, MASK), by_transformers(model)[0])


def test_the_router_s_loss_is_transformers():
    model = make_model("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1])
    scores = model.model(IDS, use_cache=False, output_router_logits=True).router_logits
    theirs = load_balancing_loss_func(tuple(s for s in scores if s is not None), 7, 3, MASK)
    ours = exact_forward(model, IDS, MASK, loss_mask=WEIGHTS > 1, router_loss=True)
    torch.testing.assert_close(ours.router_loss, theirs)
    assert_same_gradient(model, ours.router_loss, theirs)
    assert ours.logprobs.equal(exact_logprobs(model, IDS, MASK) * (WEIGHTS > 1))
    assert exact_forward(model, IDS, 0 * MASK, router_loss=True).router_loss == 0
    assert exact_forward(make_model(), IDS, router_loss=True).router_loss is None


def test_only_a_change_to_a_weight_that_was_read_stops_the_backward_pass():
    model = get_peft_model(make_model("qwen3_moe"), LoraConfig(target_modules=["q_proj"]))
    model.add_adapter("idle", LoraConfig(target_modules=["q_proj"]))
    output = exact_forward(model, IDS, MASK, router_loss=True)
    factors = model.get_decoder().layers[1].self_attn.q_proj.lora_A
    factors["idle"].weight.detach().add_(1)
    output.router_loss.backward(retain_graph=True)
    factors["default"].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        output.router_loss.backward()


@pytest.mark.parametrize("temperature", [0, 1e-30])
def test_entropies_at_the_lowest_temperatures_are_finite(model, temperature):
    entropies = exact_forward(model, IDS, MASK, temperature, entropy=True).entropies
    assert all(part.isfinite().all() for part in (entropies, *gradient(model, entropies)))


def test_replaying_the_rollouts_own_routes_keeps_their_bits():
    model = make_model("qwen3_moe")
    engine = RolloutEngine.from_model(model, routed_experts=True)
    group = engine.generate_group(SYSTEM, n=4, max_new_tokens=9, stop_token_ids=range(30), seed=0)
    batch, routes = group.to_tensors(), [rollout.routed_experts for rollout in group]
    assert exact_logprobs(model, batch, routed_experts=routes).equal(batch.tempered_logprobs)


@pytest.mark.parametrize("normalise", [False, True])
def test_other_routes_are_obeyed(normalise, monkeypatch):
    """The oracle is transformers, whose `topk` is made to return them. Prefixes now differ."""
    model, rng = make_model("qwen3_moe", norm_topk_prob=normalise), np.random.default_rng(0)
    routes = rng.random((*IDS.shape, 2, 7)).argsort(-1)[..., :3]
    routes[:, :10] = routes[0, :10]
    records = [record[: len(ids) - 1] for record, ids in zip(routes, TREE, strict=True)]
    ours = exact_logprobs(model, IDS, MASK, routed_experts=records)
    layers = iter(torch.from_numpy(routes).flatten(0, 1).unbind(1))
    monkeypatch.setattr(torch, "topk", lambda p, *_, **__: (p.gather(1, c := next(layers)), c))
    theirs = by_transformers(model)[0]
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    assert_same_gradient(model, ours, theirs)


ROUTE = np.tile(np.arange(3), (4, 2, 1))


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"loss_mask": torch.ones(1, 5)}, r"loss_mask has shape \(1, 5\), but the result"),
        ({"loss_mask": torch.full((1, 4), 0.5)}, "loss_mask must hold only 0 and 1"),
        ({"position_ids": torch.tensor([[0, 1, 3, 4, 5]])}, "count each sequence's tokens"),
        ({"position_ids": torch.tensor([[1, 2, 3, 4, 0]])}, "count each sequence's tokens"),
        ({"position_ids": [0, 1, 2, 3, 4]}, "position_ids must be a tensor"),
        ({"routed_experts": ROUTE[None]}, "a list with an array for each sequence"),
        ({"routed_experts": [ROUTE, ROUTE]}, "2 values for 1 sequences"),
        ({"routed_experts": [None]}, "routed_experts=True"),
        ({"routed_experts": [ROUTE[:, :1]]}, "has shape"),
        ({"routed_experts": [np.tile(ROUTE, (2, 1, 1))]}, "has 5 tokens"),
        ({"routed_experts": [ROUTE + 5]}, "from 0 to 6"),
        ({"routed_experts": [ROUTE * 0]}, "different experts"),
        ({"routed_experts": [ROUTE], "model": make_model()}, "has no experts"),
        ({"entropy": "yes"}, "entropy"),
    ],
)
def test_bad_keywords(keywords, named):
    arguments = {"model": make_model("qwen3_moe"), "input_ids": IDS[:1, :5]}
    with pytest.raises((ArgumentError, TypeError), match=named):
        exact_forward(**arguments | keywords)
