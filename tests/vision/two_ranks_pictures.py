"""One rank of test_vision_exact.py's distributed test. Arguments: the store's path, the rank."""

import copy
import sys
from functools import partial

import torch
from lora_models import with_adapter
from pictures import chat, make_picture_model, open_engine, picture
from test_vision_exact import SAMPLING, by_transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from two_ranks import trained

from rollout_engine.training import cache_features, exact_logprobs


def blocks(model):
    endings = "DecoderLayer", "EncoderLayer", "VisionBlock"
    return [module for module in model.modules() if type(module).__name__.endswith(endings)]


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in blocks(model):
        fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def frozen_tower(kind):
    model = make_picture_model(kind)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(n in name for n in ("visual", "vision", "connector")))
    return model


def batches_of(kind, model, *prompts):
    engine = open_engine(kind, model, threads=1)[0]
    return engine, [engine.generate_group(prompt, **SAMPLING).to_tensors() for prompt in prompts]


def assert_gradients(wrapped, expected):
    for parameter, gradient in zip(trained(wrapped), expected, strict=True):
        got = parameter.grad
        got = got.full_tensor() if hasattr(got, "full_tensor") else got
        torch.testing.assert_close(got, gradient, atol=1e-4, rtol=1e-4)
    wrapped.zero_grad()


def check_exact_mode(kind, wrap, model):
    """One rank has a picture and the other has text, and then they change places."""
    _, batches = batches_of(kind, model, chat(picture(), "What?"), chat("Text."))
    loss = sum(exact_logprobs(model, batch).sum() for batch in batches) / 2
    expected, wrapped = torch.autograd.grad(loss, trained(model)), wrap(copy.deepcopy(model))
    for step in range(2):
        batch = batches[(distributed.get_rank() + step) % 2]
        logprobs = exact_logprobs(wrapped, batch)
        assert logprobs.equal(batch.tempered_logprobs)
        logprobs.sum().backward()
        assert_gradients(wrapped, expected)


def check_the_cache(kind, wrap):
    """Only the first rank finds its picture in the engine's cache."""
    model, rank = frozen_tower(kind), distributed.get_rank()
    engine, [first] = batches_of(kind, model, chat(picture(0)))
    batches = [first, *batches_of(kind, model, chat(picture(1)))[1]]
    loss = sum(by_transformers(model, batch).sum() for batch in batches) / 2
    expected, wrapped = torch.autograd.grad(loss, trained(model)), wrap(copy.deepcopy(model))
    caching, counts = cache_features(wrapped, engine), []
    for _ in range(2):
        by_transformers(wrapped, batches[rank]).sum().backward()
        assert_gradients(wrapped, expected)
        counts.append(caching.encoded)
    assert counts[0] == counts[1] and bool(counts[0]) == bool(rank) and caching.hits


def check_that_fsdp1_runs_its_own_tower(kind):
    model = frozen_tower(kind)
    engine, [batch] = batches_of(kind, model, chat(picture()))
    expected, policy = (
        by_transformers(model, batch),
        ModuleWrapPolicy(set(map(type, blocks(model)))),
    )
    wrapped = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )
    caching = cache_features(wrapped, engine)
    torch.testing.assert_close(by_transformers(wrapped, batch), expected, atol=1e-4, rtol=0)
    assert caching.encoded == caching.hits == 0


def main(store, rank):
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=int(rank))
    searching = partial(DistributedDataParallel, find_unused_parameters=True)
    for kind in ("smolvlm", "qwen3_vl"):
        only_tower = r".*(visual|vision_model).*\.(qkv|q_proj)"
        adapted = with_adapter(make_picture_model(kind), target_modules=only_tower)
        adapted.gradient_checkpointing_enable()
        for wrap in (DistributedDataParallel, fsdp2):
            for model in (make_picture_model(kind), frozen_tower(kind), adapted):
                check_exact_mode(kind, wrap, model)
            check_the_cache(kind, wrap)
        check_exact_mode(kind, searching, make_picture_model(kind))
        check_that_fsdp1_runs_its_own_tower(kind)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
