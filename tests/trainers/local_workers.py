"""verl's FSDP2 training worker in this process, beside the servers of local_verl.py."""

import asyncio
import os
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from local_verl import PROMPTS
from tiny import EOS, make_model, make_tokenizer
from verl.trainer.ppo.padding_utils import construct_minimal_padding_template
from verl.utils import tensordict_utils
from verl.utils.metric import reduce_metrics
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.utils.padding import response_from_nested

from rollout_engine.adapters.verl.exact.config import configure

WORKER = """
    /trainer.device=cpu actor.strategy=fsdp2 actor.optim.lr=1e-2
    actor.fsdp_config.use_torch_compile=False ref.fsdp_config.use_torch_compile=False
    actor.ppo_micro_batch_size_per_gpu=4 rollout.log_prob_micro_batch_size_per_gpu=4
    ref.log_prob_micro_batch_size_per_gpu=4 rollout.temperature=0.8 rollout.top_p=0.9
"""
STOCK = f"""
    {WORKER} +actor.fsdp_config.mixed_precision.param_dtype=fp32 model.use_remove_padding=False
"""
LIBRARY = "model.external_lib=rollout_engine.adapters.verl.exact"
EXACT = f"{LIBRARY} {WORKER}"


def saved(folder, kind="llama", **overrides):
    ids = {"vocab_size": 259, "eos_token_id": EOS, "pad_token_id": EOS}
    make_model(kind, **ids, **overrides).save_pretrained(folder)
    tokenizer = make_tokenizer()
    deepseeks = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    tokenizer.add_tokens(deepseeks if kind == "deepseek_v3" else "<|im_end|>")  # verl asks for it
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    store = tmp_path_factory.mktemp("rank") / "store"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@contextmanager
def undoing_the_fp8_library():
    """Its import replaces verl's training engine, for every later test too."""
    with patch.dict(EngineRegistry._engines["language_model"]["fsdp2"]):
        yield
    sys.modules.pop("rollout_engine.adapters.verl.fp8")


def new_worker(config, role="actor_rollout", exact=True):
    config = config.copy()
    if exact:
        configure(config)
    config.actor_rollout_ref.rollout.tensor_model_parallel_size = 1  # it is the only rank
    place = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with patch.dict(os.environ, place):
        worker = ActorRolloutRefWorker(config.actor_rollout_ref, role)
        if not exact:
            worker.actor_worker_cls = TrainingWorker
        worker.init_model()
    return worker


def sync(run, worker, step):
    """As verl's trainer ends a step. The one worker serves each replica in turn."""
    run.call("sleep")
    base_sync_done = worker.base_sync_done
    for server in run.servers:
        worker.rollout._server, worker.base_sync_done = server, base_sync_done
        asyncio.run(worker.update_weights(global_steps=step))


def batch_of(outputs, minibatch=16, shuffle=False, epochs=1, padding=0, run=None):
    """As verl's trainer hands it to a worker. The third token of a response is a tool's.

    With `run`, its agent loop worker adds the pixel values and M-RoPE's positions.
    """
    rows, pixels = [], []
    for index, output in enumerate(outputs):
        row = output.as_dict()
        row["response_mask"][2:3] = 0
        ids = torch.cat([row["prompts"], row["responses"]])
        row |= {"input_ids": ids, "position_ids": torch.arange(len(ids))}
        if run:
            loop = run.manager.agent_loop_workers[0].instance
            pixels.append(loop._compute_multi_modal_inputs(output, ids))
            mask = torch.ones_like(ids)[None]
            row["position_ids"] = loop._compute_position_ids(ids[None], mask, pixels[-1])[0]
        if index >= len(outputs) - padding:
            row = construct_minimal_padding_template(row, {}, EOS)[0]
            del row["attention_mask"], row["rm_scores"]
        row |= {"loss_mask": row["response_mask"], "old_log_probs": row["rollout_log_probs"]}
        rows.append(row | {"advantages": row["response_mask"] * (index % 3 - 1.0)})
    columns = {
        name: tensordict_utils.nested_tensor_from_tensor_list(
            [row[name] for row in rows], ragged_idx=value.ndim if name == "position_ids" else 1
        )
        for name, value in rows[0].items()
        if isinstance(value, torch.Tensor)
    }
    settings = {"temperature": 0.8, "calculate_entropy": True, "compute_loss": False, "seed": 0}
    settings |= {"global_batch_size": minibatch, "mini_batch_size": minibatch, "epochs": epochs}
    settings |= {"dataloader_kwargs": {"shuffle": shuffle}}
    uids = [str(index // 4) for index in range(len(rows))]
    columns |= {"uid": uids} | ({"multi_modal_inputs": pixels} if run else {})
    return tensordict_utils.get_tensordict(columns, settings)


def update(worker, batch):
    return reduce_metrics(tensordict_utils.get(worker.update_actor(batch), "metrics"))


def scored(batch, values):
    return values.values()[batch["response_mask"].values().bool()]


def logprobs(infer, batch):
    return scored(batch, response_from_nested(infer(batch)["log_probs"], batch["response_mask"]))


def differences(run, prompts=PROMPTS, steps=3):
    """From the rollouts' log-probabilities to the actor's, before and after each of its steps.

    Then the last step's rollouts.
    """
    run.worker = worker = new_worker(run.config, exact=False)
    before, after = [], []
    for step in range(steps):
        sync(run, worker, step)
        outputs = run.step(step + 1, prompts)
        assert len(outputs) == 4 * len(prompts)
        assert {output.extra_fields["global_steps"] for output in outputs} == {step}
        batch = batch_of(outputs, run=run)
        sampled = scored(batch, batch["rollout_log_probs"])
        before.append((logprobs(worker.compute_log_prob, batch) - sampled).abs())
        update(worker, batch.copy())
        after.append((logprobs(worker.compute_log_prob, batch) - sampled).abs())
    return torch.cat(before), torch.cat(after), outputs


def assert_follows_the_actor(run, prompts=PROMPTS):
    before, after, outputs = differences(run, prompts)
    assert before.max() < 1e-4 and after.max() > 1e-2
    return outputs
