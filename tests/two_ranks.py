"""One rank of test_wrappers.py's distributed test. Arguments: the store's path, and the rank."""

import copy
import sys
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import make_model, random_ids, without_versions
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

from rollout_engine import RolloutEngine
from rollout_engine.training import convert_to_fp8, exact_logprobs
from rollout_engine.weights import tensors


def sample(engine):
    return without_versions(engine.generate_group(random_ids(20), max_new_tokens=8, seed=0))


def fsdp1(model):
    policy = ModuleWrapPolicy({type(model.get_decoder().layers[0])})
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*model.get_decoder().layers, model]:
        distributed.fsdp.fully_shard(module, mesh=mesh)
    assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters())
    return model


def check(wrap, model):
    expected = sample(RolloutEngine.from_model(model, threads=1))
    wrapped, config = wrap(copy.deepcopy(model)), getattr(model, "peft_config", None)
    assert sample(RolloutEngine.from_model(wrapped, threads=1)) == expected
    sources = [wrapped, wrapped.state_dict(), iter(wrapped.state_dict().items())]
    if wrap is not fsdp1:  # whose parameters are flat shards
        sources.append(wrapped.named_parameters())
    for source in sources:
        engine = RolloutEngine.from_model(make_model(seed=9, tie_word_embeddings=True), threads=1)
        engine.update_weights(source, peft_config=config, lora_merged=False)
        assert sample(engine) == expected


def converted_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def exact_loss(model, ids):
    return -exact_logprobs(model, ids, dtype="fp8").mean()


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def check_training(wrap, loss_of, model):
    """Each rank has its own batch. Their gradients are averaged, for two steps.

    The first batch is so short that it leaves some of a mixture's experts idle.
    """
    batches = [torch.tensor([random_ids(2 + 9 * rank, rank)]) for rank in range(2)]
    wrapped, rank = wrap(copy.deepcopy(model)), distributed.get_rank()
    losses = [loss_of(model, ids) for ids in batches]
    expected = torch.autograd.grad(sum(losses) / 2, trained(model))
    for _ in range(2):
        wrapped.zero_grad()
        loss = loss_of(wrapped, batches[rank])
        assert loss == losses[rank]
        loss.backward()
        for parameter, gradient in zip(trained(wrapped), expected, strict=True):
            got = parameter.grad.full_tensor() if wrap is fsdp2 else parameter.grad
            torch.testing.assert_close(got, gradient)


def check_one_layer_is_whole_at_a_time(checkpoints):
    model, gathered, most = fsdp2(make_model(num_hidden_layers=4)), [], 0
    if checkpoints:
        model.gradient_checkpointing_enable()

    def watched(tensor, gather=tensors._whole):
        nonlocal most
        whole = gather(tensor)
        if whole.ndim == 2:
            gathered.append(StorageWeakRef(whole.untyped_storage()))
            most = max(most, sum(not storage.expired() for storage in gathered))
        return whole

    with mock.patch.object(tensors, "_whole", watched):
        loss = exact_logprobs(model, torch.tensor([random_ids(9)])).sum()
        loss.backward()
    assert all(storage.expired() for storage in gathered)  # although the loss is still held
    assert len(gathered) >= 2 + 4 * 7 and most == 2 + 7  # the embedding and the head stay


def check_a_rank_that_does_less(checkpoints):
    """Rank 0 has nothing to score. Only the last layer's experts learn."""
    model, ids = make_model("qwen3_moe"), torch.tensor([random_ids(9)])
    if checkpoints:
        model.gradient_checkpointing_enable()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("layers.1.mlp.experts" in name)
    expected = torch.autograd.grad(exact_logprobs(model, ids).sum() / 2, trained(model))
    exact_logprobs(fsdp2(model), ids[: distributed.get_rank()]).sum().backward()
    torch.testing.assert_close([p.grad.full_tensor() for p in trained(model)], list(expected))


def main(store, rank):
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=int(rank))
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = get_peft_model(make_model(tie_word_embeddings=True), lora)
    newer = [fsdp2] if hasattr(distributed.fsdp, "fully_shard") else []  # from torch 2.6 on
    for wrap in (DistributedDataParallel, fsdp1, *newer):
        check(wrap, make_model(tie_word_embeddings=True))
        check(wrap, adapted)
    for wrap in (DistributedDataParallel, *newer):
        model = make_model("qwen2", tie_word_embeddings=True).train()
        for each in (model, adapted, make_model("qwen3_moe")):
            check_training(wrap, exact_loss, each)
            each.gradient_checkpointing_enable({"use_reentrant": False})
            check_training(wrap, exact_loss, each)
            each.gradient_checkpointing_disable()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        check_training(wrap, converted_loss, convert_to_fp8(model))
    for checkpoints in (False, True) if newer else ():
        check_one_layer_is_whole_at_a_time(checkpoints)
        check_a_rank_that_does_less(checkpoints)
    with pytest.raises(ValueError, match="FSDP1"):
        exact_loss(fsdp1(make_model()), torch.tensor([[1, 2]]))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
