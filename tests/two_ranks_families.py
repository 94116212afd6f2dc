"""One rank of test_exact_families.py's distributed test. Arguments: the store's path, the rank."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from published import make_vision_model
from tiny import make_model, random_ids
from torch import distributed
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from two_ranks import check_training, converted_loss, exact_loss, fsdp2

from rollout_engine import ArgumentError
from rollout_engine.training import convert_to_fp8
from rollout_engine.weights import tensors

IDS = torch.tensor([random_ids(9)])


def adapted(kind, *modules):
    config = LoraConfig(target_modules=list(modules), init_lora_weights=False)
    return get_peft_model(make_model(kind), config)


def check_that_the_graph_keeps_no_absorbed_weight():
    model, gathered = fsdp2(make_model("deepseek_v3", num_hidden_layers=3)), []
    shape = model.model.layers[0].self_attn.kv_b_proj.weight.shape

    def watched(tensor, gather=tensors._whole):
        whole = gather(tensor)
        if whole.shape == shape:
            assert all(storage.expired() for storage in gathered)
            gathered.append(StorageWeakRef(whole.untyped_storage()))
        return whole

    with mock.patch.object(tensors, "_whole", watched):
        exact_loss(model, IDS).backward()
    assert len(gathered) == 3 + 2  # the last layer is still there when the backward pass begins


def check_a_vision_tower():
    model = make_vision_model("qwen3_5")
    with pytest.raises(ArgumentError, match=r"vision_tower.* freeze the vision tower"):
        exact_loss(DistributedDataParallel(make_vision_model("gemma3")), IDS)
    expected = torch.autograd.grad(exact_loss(model, IDS), model.lm_head.weight)[0]
    for wrap in (partial(DistributedDataParallel, find_unused_parameters=True), fsdp2):
        inner = make_vision_model("qwen3_5")
        wrapped = wrap(inner)
        for _ in range(2):
            exact_loss(wrapped, IDS).backward()
        got = inner.lm_head.weight.grad
        torch.testing.assert_close(got.full_tensor() if wrap is fsdp2 else got, 2 * expected)
        assert all(parameter.grad is None for parameter in inner.model.visual.parameters())
    model.model.visual.requires_grad_(False)
    check_training(DistributedDataParallel, exact_loss, model)


def main(store, rank):
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=int(rank))
    torch.manual_seed(0)
    for wrap in (DistributedDataParallel, fsdp2):
        for kind in ("qwen3_next", "deepseek_v3", "gemma3_text"):
            check_training(wrap, exact_loss, make_model(kind))
        for model in (
            adapted("qwen3_5_text", "in_proj_qkv", "in_proj_a", "out_proj"),
            adapted("deepseek_v3", "kv_b_proj"),
        ):
            model.gradient_checkpointing_enable({"use_reentrant": False})
            check_training(wrap, exact_loss, model)
        check_training(wrap, converted_loss, convert_to_fp8(make_model("qwen3_5_text")))
    check_that_the_graph_keeps_no_absorbed_weight()
    check_a_vision_tower()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
